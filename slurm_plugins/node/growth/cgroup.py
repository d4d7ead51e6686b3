"""Limits a job to its share with memory.high, and freezes it where that is not enough."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from glob import glob
from pathlib import Path

from slurm_plugins.node.agent.gauges import MIB, PAGE_BYTES, RECLAIMABLE, text_of
from slurm_plugins.node.growth.demand import MemoryUsage
from slurm_plugins.node.growth.growing_job import FIRST_VICTIM
from slurm_plugins.node.growth.notes import JobNote
from slurm_plugins.node.growth.tracer import resuming
from staging import linux
from staging.descriptors import opened, path_to

# memory.high on the job throttles slurmstepd too, so a job that is held gets this much on top.
ROOM_FOR_SLURM_MB = 32
# The kernel throttles hardest when memory.high is a fifth below what is used.
SLOWED_TO = 0.8
# A step may hold this much while its job waits, so that the owner's `srun --overlap ps` works.
SMALL_STEP_MB = 16
# A throttled job still gains a little. It is frozen once it has gained the first amount in private
# memory, or the second in all. Shared memory gets more room, because a freeze does not stop a write
# to tmpfs, and makes an fallocate there fail.
CREEP_MB, SHARED_CREEP_MB = 32, 256
WORKING_SHARE = 0.1
_COUNTER = re.compile(
    rf"^(shmem|file_mapped|workingset_refault_file|{'|'.join(RECLAIMABLE)}) (\d+)", re.MULTILINE
)


class CgroupLimits:
    """The `MemoryControl` for cgroup v2.

    The file `frozen` exists while we have frozen the job. It tells that from `scontrol suspend`.
    """

    margin_mb, overshoot_mb, grace_s, oom_score = 16, 64, 0.5, FIRST_VICTIM

    def __init__(self, note: JobNote, frozen: Path) -> None:
        self._note, self._frozen = note, frozen
        # A starting step hides the job's limits under /dev/null, but not in a copy of the mount.
        self._tree = linux.copy_of_mount(note.cgroup)
        self._folder = path_to(self._tree)
        self.events = os.open(f"{self._folder}/memory.events", os.O_RDONLY)
        """A descriptor that polls POLLPRI when the job meets a limit."""
        self._held_at: MemoryUsage | None = None
        self._cpu_at: tuple[float, float] | None = None

    def read(self, stepds: Collection[int]) -> MemoryUsage:
        with suppress(OSError):
            os.pread(self.events, 256, 0)  # which re-arms it
        return _usage_of(self._folder)

    def allow(self, backed_mb: int) -> None:
        """A job that is backed below its request may not swap, or it would never ask for more."""
        swap = self._note.swap_bytes if backed_mb >= self._note.request_mb else 0
        _put(self._folder, "memory.swap.max", swap if swap >= 0 else "max")
        _put(self._folder, "memory.high", backed_mb * MIB)
        is_frozen = self._frozen.exists()
        frozen = [
            pid
            for tasks in (self._steps() if is_frozen else ())
            if text_of(f"{tasks}/cgroup.freeze").strip() == "1"
            for pid in _processes_in(tasks)
        ]
        with resuming(frozen):
            for tasks in self._steps():
                _put(tasks, "memory.high", "max")
                if is_frozen:
                    _put(tasks, "cgroup.freeze", 0)
        if is_frozen:
            self._frozen.unlink()
        self._held_at = self._cpu_at = None

    def hold(self, usage: MemoryUsage, stops_work: bool) -> None:
        """Slurm thaws a job before it signals it, so the freeze is repeated at each call."""
        first = self._held_at = self._held_at or usage
        gained, shared = usage.used - first.used, usage.shared - first.shared
        is_working = stops_work and self._is_working()
        for tasks in self._steps():
            used = _usage_of(tasks).used
            slowed = max(round(SLOWED_TO * used), SMALL_STEP_MB)
            high = text_of(f"{tasks}/memory.high").strip()
            if not high.isdecimal() or int(high) > max(used, SMALL_STEP_MB) * MIB:
                _put(tasks, "memory.high", slowed * MIB)
            has_crept = gained - shared > CREEP_MB and used > SMALL_STEP_MB
            if has_crept or gained > SHARED_CREEP_MB or is_working:
                self._frozen.touch()
                _put(tasks, "cgroup.freeze", 1)
        most = min(usage.used + ROOM_FOR_SLURM_MB, self._note.request_mb)
        _put(self._folder, "memory.high", most * MIB)

    def kill_down_to(self, backed_mb: int) -> None:
        """Has the kernel's OOM killer do it, so that Slurm reports the job as out of memory."""
        limit = text_of(f"{self._folder}/memory.max").strip()
        _put(self._folder, "memory.max", (backed_mb + ROOM_FOR_SLURM_MB) * MIB)
        _put(self._folder, "memory.max", limit)

    def processes(self, stepds: Collection[int]) -> list[int]:
        return [pid for tasks in self._steps() for pid in _processes_in(tasks)]

    def close(self) -> None:
        os.close(self.events)
        os.close(self._tree)

    def _is_working(self) -> bool:
        """Whether the job still computes. Only user time counts: throttling uses system time."""
        found = re.search(r"user_usec (\d+)", text_of(f"{self._folder}/cpu.stat"))
        now, cpu_s = time.monotonic(), int(found[1]) / 1e6 if found else 0
        since, before_s = self._cpu_at = self._cpu_at or (now, cpu_s)
        return cpu_s - before_s > WORKING_SHARE * (now - since) + 1

    def _steps(self) -> list[str]:
        """The cgroup of each step's tasks. It does not hold slurmstepd."""
        return glob(f"{self._folder}/step_*/user")


def _processes_in(tasks: str) -> list[int]:
    return [int(pid) for path in glob(f"{tasks}/*/cgroup.procs") for pid in text_of(path).split()]


def _usage_of(cgroup: str) -> MemoryUsage:
    stat = dict(_COUNTER.findall(text_of(f"{cgroup}/memory.stat")))

    def mb(*names: str) -> int:
        return sum(int(stat.get(name, 0)) for name in names) // MIB

    current, swapped = (
        int(text_of(f"{cgroup}/memory.{name}") or 0) // MIB for name in ("current", "swap.current")
    )
    return MemoryUsage(
        used=max(current + swapped - mb(*RECLAIMABLE), 0),
        shared=mb("shmem"),
        cache=mb(*RECLAIMABLE),
        working=max(mb("active_file"), mb("file_mapped") - mb("shmem")),
        refaulted=int(stat.get("workingset_refault_file", 0)) * PAGE_BYTES // MIB,
    )


def _put(cgroup: str, name: str, value: int | str) -> None:
    """Writes a cgroup file. Errors are ignored, as a step's cgroup may go at any moment."""
    with suppress(OSError), opened(f"{cgroup}/{name}", os.O_WRONLY) as file:
        os.write(file, str(value).encode())
