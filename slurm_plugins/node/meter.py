"""Follows this node's steps, and reads each job's memory as often as a share of CPU allows."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slurm_plugins.node import gauges
from slurm_plugins.node.stay import Stay
from slurm_plugins.node.step_notes import ENDED, StepNote
from slurm_plugins.node.watching.watcher import Watcher

# A round of readings is followed by a rest of 400 times the CPU that it took, up to the longest.
CPU_SHARE, LONGEST_REST_S = 0.0025, 30
# A step that we first see later than this has had time for a peak that we missed.
LATEST_START_S = 10
# A job is reported while it runs once it has read this many times its limit again, and then at
# each doubling. The service knows whether that is our doing.
REFAULTED_LIMITS = 2

Report = Callable[[dict[str, Any]], None]


class Meter:
    def __init__(
        self, notes: Path, on_end: Report, on_strain: Report, watcher: Watcher | None = None
    ) -> None:
        self._watcher = watcher
        self._notes = notes
        self._on_end, self._on_strain = on_end, on_strain
        self._known: dict[str, StepNote] = {}
        self._strains_mb: dict[tuple[int, str], float] = {}
        self._due = 0.0
        self.stays: dict[tuple[int, str], Stay] = {}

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
        fresh = Stay(
            job_id=note.job_id, uid=note.uid, node=note.node, began=note.began, cgroup=note.cgroup
        )
        stay = self.stays.setdefault((note.job_id, note.node), fresh)
        stay.stepds.add(note.stepd)
        stay.steps += 1
        stay.is_whole &= time.time() < note.began + LATEST_START_S
        self._known[name] = note
        if self._watcher and stay.is_whole:
            self._watcher.begin(note, stay.stepds)

    def _end(self, name: str, note: StepNote) -> None:
        key, last = (note.job_id, note.node), note.last_readings
        stay = self.stays[key]
        if reading := gauges.from_cgroup(lambda file: last.get(file, "")):
            stay.by_cgroup = True
            stay.take(reading)
        elif not stay.by_cgroup:
            stay.take_largest_process(int(last.get("maxrss", 0)) / 1024)
        stay.stepds.discard(note.stepd)
        if self._watcher:
            self._watcher.end(note)
        del self._known[name.removesuffix(ENDED)]
        try:
            if not stay.stepds:
                del self.stays[key]
                self._strains_mb.pop(key, None)
                self._on_end(stay.report())
        finally:
            (self._notes / name).unlink(missing_ok=True)

    def _read_all(self) -> None:
        for name, note in list(self._known.items()):
            if not gauges.is_stepd(note.stepd) and (self._notes / name).exists():
                self.stays[note.job_id, note.node].is_whole = False  # slurmstepd was killed
                self._end(name, note)
        for key, stay in self.stays.items():
            self._read(stay)
            least_mb = REFAULTED_LIMITS * self._strains_mb.get(key, stay.last.limit_mb)
            if stay.last.refaulted_mb > least_mb > 0:
                self._strains_mb[key] = stay.last.refaulted_mb
                self._on_strain(stay.report())

    def _read(self, stay: Stay) -> None:
        def read(file: str) -> str:
            return gauges.text_of(f"{stay.cgroup}/{file}")

        if stay.cgroup and (reading := gauges.from_cgroup(read)):
            stay.by_cgroup = True
            stay.take(reading)
        elif not stay.by_cgroup:
            stay.take(gauges.from_processes(stay.stepds))


def _running_first(name: str) -> bool:
    return name.endswith(ENDED)
