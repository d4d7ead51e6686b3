"""Takes this node's reports to the service. Each is a file in the outbox until it has arrived."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from slurm_plugins import api
from slurm_plugins.chores import Chore
from slurm_plugins.node.agent import plugin_check
from slurm_plugins.node.spool import Spool

# With nothing to report, the service still hears this often that the node is well.
PULSE_S = 60
LOOK_EVERY_S, TIMEOUT_S = 2, 20
# So many fit in a question, and so many are kept through an outage: some 80 MB of disk blocks.
REPORTS_A_CALL, BYTES_A_CALL, MOST_UNSAVED, MOST_KEPT = 50, 20_000, 150, 20_000
# A slurmd that is restarting has no plugin for a moment.
TROUBLE_LASTS_S = 5


class Outbox:
    def __init__(
        self,
        spool: Spool,
        service: Callable[[], api.Endpoint],
        growth: Callable[[str], dict[str, Any]],
    ) -> None:
        """`growth` gives the state of a node's pool."""
        self._spool, self._service, self._growth = spool, service, growth
        self._chore = Chore("reports wait for the service", self._deliver, LOOK_EVERY_S, 0.2)
        spool.on_post = self._chore.wake
        self._strained: dict[int, dict[str, Any]] = {}
        self._told: dict[str, Any] = {}
        self._told_at = self._well_at = -float("inf")

    def start(self) -> None:
        self._chore.start()

    def tell_of_strain(self, report: dict[str, Any]) -> None:
        self._strained[report["job_id"]] = report
        self._chore.wake()

    def _deliver(self) -> None:
        (self._spool.folder / "pulse").touch()
        names = sorted(os.listdir(self._spool.outbox))
        for name in names[:-MOST_KEPT]:
            (self._spool.outbox / name).unlink()
        paths = [self._spool.outbox / name for name in names[-MOST_KEPT:][:REPORTS_A_CALL]]
        sizes = accumulate(path.stat().st_size for path in paths)
        paths = paths[: max(sum(size < BYTES_A_CALL for size in sizes), 1)]
        plugins, strained = self._plugins(), dict(self._strained)
        state: dict[str, Any] = {
            "plugins": plugins,
            "growth": {node: self._growth(node) for node in plugins},
        }
        unsaved = self._spool.unsaved()[:MOST_UNSAVED]
        state["unsaved"] = {
            n: [u for u in unsaved if u["run"].split(".", 2)[2] == n] for n in plugins
        }
        is_due = time.monotonic() > self._told_at + PULSE_S or state != self._told
        if not (paths or strained or is_due):
            return
        message: dict[str, Any] = state | {
            "reports": [report for path in paths if (report := _read(path))],
            "has_more": len(names) > len(paths),
            "strained": list(strained.values())[:REPORTS_A_CALL],
        }
        answer = api.ask(
            self._service(), lambda: {"node": message | {"sent": time.time()}}, TIMEOUT_S
        )
        for key in filter(str.isalnum, answer.get("ready", ())):
            (self._spool.ready / key).touch()
        self._told, self._told_at = state, time.monotonic()
        for job_id in strained:
            del self._strained[job_id]
        for path in paths:
            path.unlink()
        if message["has_more"]:
            self._chore.wake()

    def _plugins(self) -> dict[str, str]:
        troubles = plugin_check.troubles(self._spool.folder)
        if not any(troubles.values()):
            self._well_at = time.monotonic()
        is_fresh = time.monotonic() < self._well_at + TROUBLE_LASTS_S
        return dict.fromkeys(troubles, "") if is_fresh else troubles


def _read(path: Path) -> object:
    """None for a file that a power cut has left empty."""
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(path.read_bytes())["report"]
    return None
