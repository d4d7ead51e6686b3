"""Measures the memory of each job on this node, as often as a small share of a CPU allows."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurm_plugins.node.agent import gauges
from slurm_plugins.node.agent.gauges import MemoryReading
from slurm_plugins.node.spool import ENDED, StepNote
from slurm_plugins.node.watching.watcher import Watcher

# If a job's cache stays below this size or this share, the kernel's own peak is reported.
LITTLE_CACHE_MB, LITTLE_CACHE_SHARE = 16, 0.05
# After reading all jobs, the meter sleeps 400 times as long as that took, up to a limit.
CPU_SHARE, LONGEST_REST_S = 0.0025, 30
# If we first see a step later than this after its start, we may have missed its peak.
LATEST_START_S = 10
# A running job is reported as thrashing once it has re-read this many times its memory limit from
# disk, and again at each doubling. The service decides whether our cut is the cause.
REFAULTED_LIMITS = 2
Report = Callable[[dict[str, Any]], None]


@dataclass(kw_only=True)
class JobUsage:
    """What a job used on this node, from the start of a step until none of its steps is left."""

    job_id: int
    uid: int
    node: str
    began: int
    cgroup: str = ""
    stepds: set[int] = field(default_factory=set)
    steps: int = 0
    is_whole: bool = True
    """It was measured from its start."""
    by_cgroup: bool = False
    last: MemoryReading = field(default_factory=lambda: MemoryReading(0))
    held_mb: float = 0
    needed_mb: float = 0
    cache_mb: float = 0
    vram_mb: dict[str, float] = field(default_factory=dict)
    """The peak on each GPU or MIG instance, by its UUID."""
    reserves_vram: bool = False
    gpu_busy_s: float | None = None
    """How long its GPUs computed, summed over them. None until NVML has been read."""
    lost_gpu_time: bool = False
    """A GPU that it used had no figure, as under MIG, or was shared with another job."""

    def take(self, reading: MemoryReading) -> None:
        held_mb, last = reading.held_mb, self.last
        if reading.kernel_peak_mb > last.kernel_peak_mb:
            # The peak rose since the last reading. The part that cache cannot explain was a spike.
            held_mb = max(held_mb, reading.kernel_peak_mb - max(last.cache_mb, reading.cache_mb))
        self.held_mb = max(self.held_mb, held_mb)
        self.needed_mb = max(self.needed_mb, self.held_mb, reading.held_mb + reading.working_mb)
        self.cache_mb = max(self.cache_mb, reading.cache_mb)
        self.last = reading

    def take_largest_process(self, resident_mb: float) -> None:
        """Takes the kernel's maxrss at a step's end, which covers processes that we never saw."""
        self.held_mb = max(self.held_mb, resident_mb - self.cache_mb)

    def report(self) -> dict[str, Any]:
        peak_mb, source = self.held_mb, "sampled" if self.by_cgroup else "proc"
        kernel_mb = self.last.kernel_peak_mb if self.by_cgroup else 0
        if kernel_mb and self.cache_mb <= max(LITTLE_CACHE_MB, LITTLE_CACHE_SHARE * kernel_mb):
            peak_mb, source = max(peak_mb, kernel_mb), "kernel"
        busy_s = None if self.lost_gpu_time else self.gpu_busy_s
        return {
            "job_id": self.job_id,
            "uid": self.uid,
            "node": self.node,
            "began": self.began,
            "steps": self.steps,
            "is_whole": self.is_whole,
            "source": source,
            "peak_mb": round(peak_mb, 1),
            "needed_mb": round(max(peak_mb, self.needed_mb), 1),
            "refaulted_mb": round(self.last.refaulted_mb),
            "stalled_s": round(self.last.stalled_s, 1),
            "vram_mb": [round(mb) for _, mb in sorted(self.vram_mb.items())],
            "reserves_vram": self.reserves_vram,
            "gpu_busy_s": None if busy_s is None else round(busy_s, 1),
        }


class Meter:
    """Follows the plugin's notes of steps, and reports each job's usage when its last step ends."""

    def __init__(self, notes: Path, on_end: Report, on_thrashing: Report, watcher: Watcher) -> None:
        self._watcher = watcher
        self._notes = notes
        self._on_end, self._on_thrashing = on_end, on_thrashing
        self._known: dict[str, StepNote] = {}
        self._reported_refaults_mb: dict[tuple[int, str], float] = {}
        self._due = 0.0
        self.usages: dict[tuple[int, str], JobUsage] = {}

    def look(self) -> None:
        new = sorted(set(os.listdir(self._notes)) - self._known.keys(), key=_running_first)
        for name in new:
            self._take_note(name)
        if time.monotonic() >= self._due:
            began = time.thread_time()
            self._read_all()
            rest_s = (time.thread_time() - began) / CPU_SHARE
            self._due = time.monotonic() + min(rest_s, LONGEST_REST_S)

    def _take_note(self, name: str) -> None:
        try:
            note = StepNote.read(self._notes / name)
        except FileNotFoundError:  # it has just ended
            return
        except ValueError:
            if name.endswith(ENDED) or not gauges.is_stepd(name.split(".")[-1]):
                (self._notes / name).unlink(missing_ok=True)
            return
        if name.removesuffix(ENDED) not in self._known:
            self._begin(name.removesuffix(ENDED), note)
        if name.endswith(ENDED):
            self._end(name, note)

    def _begin(self, name: str, note: StepNote) -> None:
        fresh = JobUsage(
            job_id=note.job_id, uid=note.uid, node=note.node, began=note.began, cgroup=note.cgroup
        )
        usage = self.usages.setdefault((note.job_id, note.node), fresh)
        usage.stepds.add(note.stepd)
        usage.steps += 1
        usage.is_whole &= time.time() < note.began + LATEST_START_S
        self._known[name] = note
        if usage.is_whole:
            self._watcher.begin(note, usage.stepds)

    def _end(self, name: str, note: StepNote) -> None:
        key, last = (note.job_id, note.node), note.last_readings
        usage = self.usages[key]
        if reading := gauges.from_cgroup(lambda file: last.get(file, "")):
            usage.by_cgroup = True
            usage.take(reading)
        elif not usage.by_cgroup:
            usage.take_largest_process(int(last.get("maxrss", 0)) / 1024)
        usage.stepds.discard(note.stepd)
        self._watcher.end(note)
        del self._known[name.removesuffix(ENDED)]
        try:
            if not usage.stepds:
                del self.usages[key]
                self._reported_refaults_mb.pop(key, None)
                self._on_end(usage.report())
        finally:
            (self._notes / name).unlink(missing_ok=True)

    def _read_all(self) -> None:
        for name, note in list(self._known.items()):
            if not gauges.is_stepd(note.stepd) and (self._notes / name).exists():
                self.usages[note.job_id, note.node].is_whole = False  # slurmstepd was killed
                self._end(name, note)
        for key, usage in self.usages.items():
            self._read(usage)
            least_mb = REFAULTED_LIMITS * self._reported_refaults_mb.get(key, usage.last.limit_mb)
            if usage.last.refaulted_mb > least_mb > 0:
                self._reported_refaults_mb[key] = usage.last.refaulted_mb
                self._on_thrashing(usage.report())

    def _read(self, usage: JobUsage) -> None:
        def read(file: str) -> str:
            return gauges.text_of(f"{usage.cgroup}/{file}")

        if usage.cgroup and (reading := gauges.from_cgroup(read)):
            usage.by_cgroup = True
            usage.take(reading)
        elif not usage.by_cgroup:
            usage.take(gauges.from_processes(usage.stepds))


def _running_first(name: str) -> bool:
    return name.endswith(ENDED)
