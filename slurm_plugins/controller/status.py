"""What the service says of itself, for `sfit status`, `sfit doctor` and the metrics."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from predictor import Models
from slurm_plugins.api import Message
from slurm_plugins.chores import Complaints
from slurm_plugins.controller import node_status
from slurm_plugins.controller.auto_pause import Budgeting
from slurm_plugins.controller.context_updater import ContextUpdater
from slurm_plugins.controller.rerun_chores import Rerunner
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.policy import attempts
from slurm_plugins.store.damage import DISPENSABLE, NEEDED, damage_found
from slurm_plugins.store.peak_reports import GrowthStatus, PeakReports
from slurm_plugins.upkeep import last_run

# The latest so many fit in one answer. `sfit stopped` lists them all.
MOST_STOPPED_SHOWN = 100


@dataclass(kw_only=True)
class Status:
    """Gathers it from the service's parts."""

    state_dir: Path
    started: int
    updater: ContextUpdater
    handler: SubmitHandler
    measured: PeakReports
    budgeting: Budgeting
    rerunner: Rerunner

    def of(self, user: str | None = None) -> Message:
        """For an admin, or else the part that is for this user."""
        context = self.handler.context
        pauses = (override for override in context.overrides.ranked if override.paused)
        paused = [one.user for one in pauses if user is None or one.user in (None, user)]
        stopped = [
            one for one in self.handler.predictor.stopped_scripts if user in (None, one.user)
        ]
        common = {
            "mode": context.overrides.mode,
            "started": self.started,
            "paused": paused,
            "stopped_scripts": [one.as_json() for one in stopped[-MOST_STOPPED_SHOWN:]],
            "stopped_script_count": len(stopped),
        }
        return common if user else common | self._for_admins()

    def _for_admins(self) -> Message:
        context, config = self.handler.context, self.updater.config
        site, heard, counters = context.site, self.measured.nodes, self.handler.counters
        agents = [name for name, node in site.nodes.items() if node.is_in_use and name in heard]
        live = node_status.live(heard)
        silent = [name for name in agents if name not in live]
        pools = {n: pool for n in sorted({*agents} - {*silent}) if (pool := heard[n].growth)}
        steps = night.steps if (night := last_run(self.state_dir)) else ()
        return {
            "budgets": self.budgeting.last_day(config, int(time.time())),
            "stranded_cores": counters.stranded_cores,
            "configured_mode": config.mode,
            "overrides": len(context.overrides.ranked),
            "moves_gpus": context.gpus.rewrite,
            "model": Models(self.state_dir).current(),
            "decisions": dict(counters.decisions),
            "rescues": dict(counters.rescues),
            "learned": counters.learned,
            "changed_jobs": self.rerunner.changed_jobs,
            "nodes": len(site.nodes),
            "agents": len(agents),
            "silent_nodes": silent,
            "unguarded_nodes": dict(site.unguarded),
            "no_growth_nodes": dict(site.no_growth),
            "growth": _summed(pools)
            | {"grew": counters.grew, "waited_s": round(counters.waited_s, 1)}
            | {"delayed": counters.delayed},
            "growth_troubles": {name: pool.trouble for name, pool in pools.items() if pool.trouble},
            "peaks": attempts.MEANINGS[site.counted] if site.release else None,
            "notes": damage_found(self.state_dir, DISPENSABLE),
            "troubles": Complaints.current
            | damage_found(self.state_dir, NEEDED)
            | {f"last night's {step.name} failed": step.outcome for step in steps if step.failed},
        }


def _summed(pools: Mapping[str, GrowthStatus]) -> Message:
    return {
        "jobs": sum(pool.jobs for pool in pools.values()),
        "waiting": sum(pool.waiting for pool in pools.values()),
        "held_mb": round(sum(pool.held_mb for pool in pools.values())),
        "gated_nodes": [name for name, pool in pools.items() if pool.gated],
    }
