"""Holds a job to its share where Slurm enforces nothing: by reading /proc, and by SIGSTOP."""

import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from slurm_plugins.node import gauges
from slurm_plugins.node.growth.demand import Usage
from slurm_plugins.node.growth.limits import ORDINARY

# A stop can fail a system call, so a process is left running until it has gained this much.
GAIN_KB = 2048


class PolledLimits:
    """See `Limits`. `stopped` is kept by the caller, and `save` must put it on disk."""

    # Here an uncut job can outgrow its request too, and should then be the victim.
    margin_mb, overshoot_mb, grace_s, oom_score = 1, 0, 0.0, ORDINARY

    def __init__(self, stopped: list[int], save: Callable[[], None]) -> None:
        self._stopped, self._save = stopped, save
        self._sizes_kb: dict[int, int] = {}
        self._before_kb: dict[int, int] = {}
        """As of the last reading at which the job was running freely."""
        self._is_held = False

    def read(self, stepds: Collection[int]) -> Usage:
        if not self._is_held:
            self._before_kb = self._sizes_kb
        statuses = gauges.statuses_below(stepds)
        self._sizes_kb = {one["Pid"]: one["RssAnon"] + one["RssShmem"] for one in statuses}
        return Usage(sum(self._sizes_kb.values()) // 1024)

    def allow(self, backed_mb: int) -> None:
        self._is_held = False
        if self._stopped:
            self._signal(signal.SIGCONT)
            self._stopped.clear()
            self._save()

    def hold(self, usage: Usage) -> None:
        """Slurm sends SIGCONT before its own signals, so each stop is sent again and again."""
        self._is_held = True
        gainers = {
            pid for pid, kb in self._sizes_kb.items() if kb > self._before_kb.get(pid, 0) + GAIN_KB
        }
        if new := gainers.difference(self._stopped):
            self._stopped += new
            self._save()
        self._signal(signal.SIGSTOP)

    def processes(self, stepds: Collection[int]) -> list[int]:
        return list(self._sizes_kb)

    def close(self) -> None:
        """A process that has left its job would otherwise stay stopped for good."""
        self.allow(0)

    def _signal(self, number: int) -> None:
        """A pid that has left the job may be someone else's by now, so it is never stopped."""
        for pid in self._stopped:
            if pid in self._sizes_kb or number == signal.SIGCONT:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
