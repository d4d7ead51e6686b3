"""One cut job on its node: its readings, its share, and the time that it has waited."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

from slurm_plugins.node.growth.demand import Demand, MemoryUsage
from slurm_plugins.node.growth.notes import GrowthState, JobFolder, JobNote
from slurm_plugins.node.growth.shares import MemoryClaim

# A shorter wait is not reported, and is not added to the time limit.
NOTICED_S = 1
# The time limit is raised this far ahead, so that a --signal comes no earlier than it would have.
REPAID_AHEAD_S = 20
# A waiting job's other processes may compute for this long. Then they are stopped too, or the job
# would get free time when its wait is added to its limit.
MAY_WORK_S = 60
# Values of /proc/PID/oom_score_adj: for the process to be killed first, and for any other.
FIRST_VICTIM, ORDINARY = 1000, 0


class MemoryControl(Protocol):
    """Reads one job's memory and limits it to its share: by cgroup.py, or by polling.py.

    `stepds` are the pids of the job's living slurmstepd processes.
    """

    margin_mb: int
    """A job that is this near its backing is already throttled."""
    overshoot_mb: int
    """A job that is this far beyond its backing has got past its limit."""
    grace_s: float
    """A blocked job needs no `hold` for this long, as the throttle is enough."""
    oom_score: int
    """The score of a job that could get past its limit, but has not."""

    def read(self, stepds: Collection[int]) -> MemoryUsage: ...

    def allow(self, backed_mb: int) -> None:
        """Lets the job run, up to this much."""

    def hold(self, usage: MemoryUsage, stops_work: bool) -> None:
        """Stops the job from gaining memory, and with `stops_work` from computing too.

        It is called after each reading for as long as the job is blocked.
        """

    def processes(self, stepds: Collection[int]) -> list[int]: ...

    def close(self) -> None: ...


class GrowingJob:
    """One cut job in the pool. It applies the job's share, and counts the time that it waits.

    The caller reads `note` and `state` from `folder`, and keeps `stepds` up to date.
    """

    def __init__(
        self, folder: JobFolder, note: JobNote, state: GrowthState, limits: MemoryControl
    ) -> None:
        self.folder, self.note, self.state, self.limits = folder, note, state, limits
        self.demand = Demand(note.booked_mb, note.request_mb, limits.margin_mb)
        self.stepds: list[int] = []
        self.has_ended = False
        """Its script has ended. Slurm takes its booking back as soon as we call `dismiss`."""
        self.in_line_since = math.inf
        self.ask_at = 0.0
        """When slurmctld may next be asked to give it time back."""
        self._limits_are_stale, self._has_started = True, False
        self._reported = False, 0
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
        """A new step has no limits of ours yet, or has those that the plugin's guard set."""
        self._limits_are_stale = True
        self._oom_score = None if self.limits.oom_score else self._oom_score

    def claim(self, now: float) -> MemoryClaim:
        """A job that has ended claims only what its dying steps hold beyond its booking."""
        note, demand, backed = self.note, self.demand, self.state.backed_mb
        if self.has_ended:
            beyond = max(min(demand.used, note.request_mb) - note.booked_mb, 0)
            return MemoryClaim(0, beyond, beyond, beyond, beyond, beyond)
        needs = demand.used * bool(backed), demand.least(backed), demand.wanted(backed, now)
        trend = demand.is_growing(now), demand.is_rising(now), demand.is_level(now)
        return MemoryClaim(note.booked_mb, note.request_mb, backed, *needs, *trend)

    def back_with(self, backed_mb: int, now: float) -> None:
        """Sets the job's share, and lets the job run or holds it to match."""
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
        if not self._has_started:  # after a crash of the agent, we cannot know whether it has
            self.set_oom_score(self.limits.oom_score)
            self.folder.answer("start")
            self._has_started = True

    def set_oom_score(self, score: int, *, again: bool = False) -> None:
        if score == self._oom_score and not again:
            return
        # otherwise the score is still Slurm's
        if score or self._oom_score or self.limits.oom_score:
            # If root wrote oom_score_adj, the job could not set a lower score itself.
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
        """Lets the batch step exit, with a line for the job's stderr if it had to wait."""
        with suppress(OSError):
            self.folder.answer("start", self._line_for_stderr())
        self.state.is_dismissed = True
        self.save()

    def waited_s(self, now: float) -> float:
        since = self.state.waiting_since
        return self.state.waited_s + (max(now - since, 0) if since else 0)

    def minutes_owed(self, now: float) -> int:
        """Minutes to add to the time limit now.

        While the job waits, each raise is a quarter of the wait so far, so a day's wait takes about
        thirty calls to slurmctld.
        """
        waited_s = self.waited_s(now)
        owed_s = waited_s + REPAID_AHEAD_S * self.is_waiting - 60 * self.state.repaid_minutes
        if self.has_ended or not self.note.deadline or waited_s < NOTICED_S or owed_s <= 0:
            return 0
        return math.ceil(max(owed_s, waited_s / 4 * self.is_waiting) / 60)

    def save(self) -> None:
        self.folder.save(self.state)

    def has_news(self, now: float) -> bool:
        """True once when a wait starts or ends, and each time use doubles beyond the booking."""
        is_waiting = self.is_waiting and self.waited_s(now) >= NOTICED_S
        reported, self._reported = (
            self._reported,
            (is_waiting, (self.state.most_used_mb // self.note.booked_mb).bit_length()),
        )
        return reported != self._reported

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
        """Most waits end within a call or two to slurmctld, and `hold` costs the job up to 2 s."""
        is_long = now >= self.state.waiting_since + self.limits.grace_s
        return is_long or self.is_past_its_limit

    def _line_for_stderr(self) -> str:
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
