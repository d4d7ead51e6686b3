"""One cut job on its node: its readings, its share, and the time that it has waited."""

import math
from contextlib import suppress
from typing import Any

from slurm_plugins.node.growth.demand import Demand
from slurm_plugins.node.growth.memory_control import MemoryControl
from slurm_plugins.node.growth.notes import GrowthState, JobFolder, JobNote
from slurm_plugins.node.growth.shares import MemoryClaim

# A shorter wait is not told of, and its time is not given back.
NOTICED_S = 1
# Time is given back ahead of the wait, so that a --signal comes no earlier than it would have.
REPAID_AHEAD_S = 20
# For so long, the rest of a waiting job may go on working. After that its time would be a gift.
MAY_WORK_S = 60


class GrowingJob:
    """The caller reads `note` and `state` from `folder`, and keeps `stepds` up to date."""

    def __init__(
        self, folder: JobFolder, note: JobNote, state: GrowthState, limits: MemoryControl
    ) -> None:
        self.folder, self.note, self.state, self.limits = folder, note, state, limits
        self.demand = Demand(note.booked_mb, note.request_mb, limits.margin_mb)
        self.stepds: list[int] = []
        self.has_ended = False
        """Its script has. Slurm takes its booking back as soon as we let it go."""
        self.in_line_since = math.inf
        self.ask_at = 0.0
        """When slurmctld may next be asked to give it time back."""
        self._limits_are_stale, self._has_started = True, False
        self._told = False, 0
        self._oom_score: int | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self.state.waiting_since)

    @property
    def is_blocked(self) -> bool:
        return not self.has_ended and self.demand.is_blocked(self.state.backed_mb)

    @property
    def is_past_its_limit(self) -> bool:
        return (
            self.is_blocked and self.demand.used > self.state.backed_mb + self.limits.overshoot_mb
        )

    def read(self, now: float) -> None:
        self.demand.take(self.limits.read(self.stepds), self.state.backed_mb, now)
        self.state.most_used_mb = max(self.state.most_used_mb, self.demand.used)
        is_in_line = self.demand.is_growing(now) or self.is_waiting
        self.in_line_since = min(self.in_line_since, now) if is_in_line else math.inf

    def note_new_steps(self) -> None:
        """They have no limits of ours yet, or their guard has set some."""
        self._limits_are_stale = True
        self._oom_score = None if self.limits.oom_score else self._oom_score

    def claim(self, now: float) -> MemoryClaim:
        """A job that has ended claims only what its dying steps hold beyond its booking."""
        note, demand, backed = self.note, self.demand, self.state.backed_mb
        if self.has_ended:
            beyond = max(min(demand.used, note.request_mb) - note.booked_mb, 0)
            return MemoryClaim(0, beyond, beyond, beyond, beyond, beyond)
        needs = demand.used * bool(backed), demand.least(backed), demand.wanted(backed, now)
        trend = demand.is_growing(now), demand.is_rising(now)
        return MemoryClaim(note.booked_mb, note.request_mb, backed, *needs, *trend)

    def back_with(self, backed_mb: int, now: float) -> None:
        state, before = self.state, self.state.backed_mb
        was_waiting, is_changed = self.is_waiting, backed_mb != before
        state.backed_mb, state.most_backed_mb = backed_mb, max(state.most_backed_mb, backed_mb)
        self._note_wait(self.is_blocked or self.demand.lacks_cache(backed_mb, now), now)
        if is_changed or was_waiting != self.is_waiting:
            self.save()
        if not backed_mb:
            return
        if self.is_blocked and self.demand.usage and self._is_out_of_grace(now):
            self.limits.hold(self.demand.usage, now > state.waiting_since + MAY_WORK_S)
            self._limits_are_stale = True
        elif is_changed or self._limits_are_stale:
            self.limits.allow(backed_mb)
            self._limits_are_stale = False
        if not self._has_started:  # or so we must assume, after a crash
            self.set_oom_score(self.limits.oom_score)
            self.folder.answer("start")
            self._has_started = True

    def set_oom_score(self, score: int, *, again: bool = False) -> None:
        if score == self._oom_score and not again:
            return
        if score or self._oom_score or self.limits.oom_score:  # or else it is as Slurm left it
            # Root's write to the newer file would forbid the job to set a lower score of its own.
            name, value = ("oom_adj", "15") if score else ("oom_score_adj", "0")
            for pid in self.limits.processes(self.stepds):
                with suppress(OSError), open(f"/proc/{pid}/{name}", "w") as file:
                    file.write(value)
        self._oom_score = score

    def end(self, now: float) -> None:
        self.has_ended = True
        self._note_wait(False, now)
        if self.state.backed_mb:
            self.limits.allow(max(self.state.backed_mb, self.demand.used + self.limits.margin_mb))

    def dismiss(self) -> None:
        """Lets its batch step go."""
        with suppress(OSError):
            self.folder.answer("start", self._notice())
        self.state.is_dismissed = True
        self.save()

    def waited_s(self, now: float) -> float:
        since = self.state.waiting_since
        return self.state.waited_s + (max(now - since, 0) if since else 0)

    def minutes_owed(self, now: float) -> int:
        """Each step is a quarter of the wait so far, so a day's wait takes some thirty calls."""
        waited_s = self.waited_s(now)
        owed_s = waited_s + REPAID_AHEAD_S * self.is_waiting - 60 * self.state.repaid_minutes
        if self.has_ended or not self.note.deadline or waited_s < NOTICED_S or owed_s <= 0:
            return 0
        return math.ceil(max(owed_s, waited_s / 4 * self.is_waiting) / 60)

    def save(self) -> None:
        self.folder.save(self.state)

    def has_news(self, now: float) -> bool:
        """Once for each wait's start and end, and each doubling beyond its booking."""
        is_waiting = self.is_waiting and self.waited_s(now) >= NOTICED_S
        told, self._told = (
            self._told,
            (is_waiting, (self.state.most_used_mb // self.note.booked_mb).bit_length()),
        )
        return told != self._told

    def report(self, now: float) -> dict[str, Any]:
        note, state = self.note, self.state
        return {
            "kind": "growth",
            "job_id": note.job_id,
            "uid": note.uid,
            "node": note.node,
            "began": note.began,
            "booked_mb": note.booked_mb,
            "backed_mb": state.most_backed_mb,
            "used_mb": state.most_used_mb,
            "waited_s": round(self.waited_s(now), 1),
            "repaid_minutes": state.repaid_minutes,
            "is_waiting": self.is_waiting,
            "failed": self.folder.has("failed"),
        }

    def _note_wait(self, is_waiting: bool, now: float) -> None:
        if is_waiting != self.is_waiting:
            self.state.waited_s, self.state.waiting_since = self.waited_s(now), now * is_waiting

    def _is_out_of_grace(self, now: float) -> bool:
        """Most waits end within a call or two to slurmctld, and a hold costs up to 2 s."""
        is_long = now >= self.state.waiting_since + self.limits.grace_s
        return is_long or self.is_past_its_limit

    def _notice(self) -> str:
        state = self.state
        if state.was_killed:
            return (
                "slurmfit: this job took memory faster than its node could book it, the node ran "
                "out, and a process was killed. Submit it again: its next run is not cut"
            )
        if state.waited_s < NOTICED_S:
            return ""
        repaid = f", and its time limit was raised by {state.repaid_minutes} min"
        return (
            f"slurmfit: this job waited {round(state.waited_s, 1):.0f} s for memory on its node"
            f"{repaid * bool(state.repaid_minutes)}. See sfit explain {self.note.name}"
        )
