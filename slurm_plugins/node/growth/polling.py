"""Limits a job to its share where Slurm enforces nothing: by reading /proc, and by SIGSTOP."""

import os
import re
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from slurm_plugins.node.agent import gauges
from slurm_plugins.node.growth.demand import MemoryUsage
from slurm_plugins.node.growth.growing_job import ORDINARY
from slurm_plugins.node.growth.tracer import Tracer, resuming

# A stop can fail a system call, so a process is left running until it has gained this much.
GAIN_KB = 2048
# A stopped process is resumed to handle one of these signals, and may then gain this much more.
URGENT = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
URGENT_GAIN_KB = 32 * 1024
_SIGNALS = re.compile(r"^(?:SigPnd|ShdPnd|SigBlk):\s+(\w+)", re.MULTILINE)


class PolledLimits:
    """The `MemoryControl` for nodes where no cgroup limits memory.

    `stopped` is the caller's list of stopped pids. `save` must write it to disk.
    """

    # Here an uncut job can outgrow its request too, and should then be the victim.
    margin_mb, overshoot_mb, grace_s, oom_score = 1, 0, 0.0, ORDINARY

    def __init__(self, stopped: list[int], save: Callable[[], None]) -> None:
        self._stopped, self._save = stopped, save
        self._tracers: dict[int, Tracer] = {}
        self._sizes_kb: dict[int, int] = {}
        self._before_kb: dict[int, int] = {}
        """The sizes at the last reading before the job was held."""
        self._is_held = False

    def read(self, stepds: Collection[int]) -> MemoryUsage:
        if not self._is_held:
            self._before_kb = self._sizes_kb
        statuses = gauges.statuses_below(stepds)
        self._sizes_kb = {one["Pid"]: one["RssAnon"] + one["RssShmem"] for one in statuses}
        return MemoryUsage(sum(self._sizes_kb.values()) // 1024)

    def allow(self, backed_mb: int) -> None:
        self._is_held = False
        self._resume(list(self._stopped))

    def hold(self, usage: MemoryUsage, stops_work: bool) -> None:
        """Slurm sends SIGCONT before its own signals, so SIGSTOP is repeated at each call."""
        self._is_held, sizes_kb = True, self._sizes_kb
        signalled = [pid for pid in self._stopped if pid in sizes_kb and _has_urgent_signal(pid)]
        self._before_kb |= {pid: sizes_kb[pid] + URGENT_GAIN_KB for pid in signalled}
        self._resume([pid for pid in self._stopped if pid in signalled or pid not in sizes_kb])
        new = [
            pid
            for pid in sizes_kb.keys() - {*self._stopped, *signalled}
            if sizes_kb[pid] > self._before_kb.get(pid, 0) + GAIN_KB
            or (stops_work and _is_computing(pid))
        ]
        if new:
            self._stopped += new
            self._save()
        self._tracers |= {pid: Tracer(pid) for pid in new}
        for pid in self._stopped:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def processes(self, stepds: Collection[int]) -> list[int]:
        return list(self._sizes_kb)

    def close(self) -> None:
        self.allow(0)

    def _resume(self, pids: list[int]) -> None:
        for pid in pids:
            with resuming([pid]), suppress(ProcessLookupError):  # we may have been restarted
                os.kill(pid, signal.SIGCONT)  # which discards a SIGSTOP that has had no effect yet
            if tracer := self._tracers.pop(pid, None):
                tracer.end()
            self._stopped.remove(pid)
        if pids:
            self._save()


def _has_urgent_signal(pid: int) -> bool:
    masks = [int(mask, 16) for mask in _SIGNALS.findall(gauges.text_of(f"/proc/{pid}/status"))]
    own, shared, blocked = masks or (0, 0, 0)
    return any((own | shared) & ~blocked & 1 << number - 1 for number in URGENT)


def _is_computing(pid: int) -> bool:
    with suppress(OSError):
        stats = (
            gauges.text_of(f"/proc/{pid}/task/{one}/stat")
            for one in os.listdir(f"/proc/{pid}/task")
        )
        return any(stat.rpartition(")")[2].startswith(" R") for stat in stats)
    return False
