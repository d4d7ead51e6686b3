"""Keeps what decisions rest on up to date: the configuration, the site and the overrides."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from predictor import Predictor
from slurm_plugins.chores import Chore
from slurm_plugins.config import Config
from slurm_plugins.controller import node_status
from slurm_plugins.controller.admin_requests import mode_in_force
from slurm_plugins.controller.learner import Learner
from slurm_plugins.controller.resize import Resizer
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.slurm.site import Site, read_site
from slurm_plugins.store.overrides import OverrideStore

log = logging.getLogger(__name__)

SITE_EVERY_S = 60
# An override is to take effect within a second.
OVERRIDES_EVERY_S = 0.25


class ContextUpdater:
    """The only writer of the submit handler's `context` and `predictor`."""

    def __init__(
        self,
        state_dir: Path,
        config: Config,
        read_config: Callable[[], Config],
        handler: SubmitHandler,
        learner: Learner,
        resizer: Resizer,
    ) -> None:
        self._state_dir, self.config, self._read_config = state_dir, config, read_config
        self._handler, self._learner, self._resizer = handler, learner, resizer
        self._lock = threading.Lock()
        self.overrides = OverrideStore(state_dir)
        self._overrides_stamp: object = None
        self.site_reader = Chore(
            "the cluster's settings are unread", self.read_site, SITE_EVERY_S, 2
        )

    def start(self) -> None:
        self.site_reader.start()
        Chore("the last overrides stay in use", self.reload_overrides, OVERRIDES_EVERY_S).start()
        Chore("the last good configuration stays in use", self._reconfigure, 1).start()

    def read_site(self) -> None:
        self.update_site(read_site())

    def update_site(self, just_read: Site | None) -> None:
        with self._lock:
            old = self._handler.context.site
            site, heard = just_read or old, self._learner.measured.nodes
            site = site.with_unguarded(node_status.unguarded(site, heard, self.config.trust_nodes))
            site = site.with_no_growth(node_status.no_growth(site, heard))
            if site != old:
                self._change_context(site=site)
        _warn_of("no cuts", site.unguarded, known=old.unguarded)
        if not site.polls_memory:  # which is the site's own choice
            _warn_of("no growth", site.no_growth, known={**old.no_growth, **site.unguarded})

    def reload_overrides(self) -> None:
        with self._lock:
            now, configured = int(time.time()), self.config.mode
            if (stamp := (self.overrides.stamp(now), configured)) == self._overrides_stamp:
                return
            mode = mode_in_force(self.overrides.mode(), configured)
            if self._overrides_stamp and mode is not self._handler.context.overrides.mode:
                log.info("the mode is now %s", mode)
            self._change_context(overrides=OverridesInForce(mode, self.overrides.in_force(now)))
            self._overrides_stamp = stamp

    def _reconfigure(self) -> None:
        if (config := self._read_config()) == self.config:
            return
        if config.sizing != self.config.sizing:
            old = self._handler.predictor
            self._handler.predictor = Predictor(self._state_dir, config.sizing)
            old.close()
        self.config, self._resizer.calls_per_minute = config, config.resize_calls_per_minute
        with self._lock:
            planner = StagingPlanner(config.staging, self._learner.staged.watched.states)
            self._change_context(planner=planner, gpus=config.gpus)
        self.update_site(None)
        self.reload_overrides()
        mode = self._handler.context.overrides.mode
        by_hand = "" if mode is config.mode else ", as set by sfit mode"
        log.info("took up a new configuration; serving in %s mode%s", mode, by_hand)

    def _change_context(self, **parts: Any) -> None:
        """Hold `_lock`. Pending jobs may now be due another size, or their own."""
        self._handler.context = replace(self._handler.context, **parts)
        self._resizer.chore.wake()


def _warn_of(consequence: str, nodes: Mapping[str, str], known: Mapping[str, str]) -> None:
    if new := nodes.keys() - known.keys():
        first, more = min(new), f" and {len(new) - 1} more" if len(new) > 1 else ""
        log.warning("%s in the partitions of %s%s: %s", consequence, first, more, nodes[first])
