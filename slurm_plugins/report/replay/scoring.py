"""The cost and the gain of a set of decisions, in GB-hours."""

from collections.abc import Iterable
from dataclasses import dataclass

from predictor import Job
from slurm_plugins.report.figures import MB_SECONDS_A_GB_HOUR, share


@dataclass(frozen=True, slots=True)
class Outcome:
    """One job under one decision. Amounts are GB-hours over all its nodes."""

    job: Job
    start: int
    end: int
    asked: float
    given: float
    """With the rerun, if the cut would have killed it."""
    used: float
    was_cut: bool
    was_killed: bool


def outcome_of(job: Job, size_mb: float | None, *, grows: bool = False) -> Outcome | None:
    """None unless the job completed and was measured: only then do we know what it needed.

    A job given less than its peak is charged its whole run at that size, and again as asked.
    One that grows instead is charged its peak.
    """
    if not (job.submit and job.start and job.end and job.req_mem_mb and job.peak_mem_mb):
        return None
    if job.state != "COMPLETED" or job.end <= job.start:
        return None
    asked_mb = job.req_mem_mb
    given_mb = min(size_mb or asked_mb, asked_mb)
    used_mb = min(job.peak_mem_mb, asked_mb)
    was_cut, was_killed = given_mb < asked_mb, given_mb < used_mb and not grows
    if grows:
        given_mb = max(given_mb, used_mb)
    gb_hours_a_mb = (job.end - job.start) * (job.nodes or 1) / MB_SECONDS_A_GB_HOUR
    return Outcome(
        job,
        job.start,
        job.end,
        asked=asked_mb * gb_hours_a_mb,
        given=(given_mb + asked_mb * was_killed) * gb_hours_a_mb,
        used=used_mb * gb_hours_a_mb,
        was_cut=was_cut,
        was_killed=was_killed,
    )


@dataclass(slots=True)
class Score:
    jobs: int = 0
    cut: int = 0
    killed: int = 0
    asked: float = 0.0
    given: float = 0.0
    used: float = 0.0

    def add(self, outcome: Outcome) -> None:
        self.jobs += 1
        self.cut += outcome.was_cut
        self.killed += outcome.was_killed
        self.asked += outcome.asked
        self.given += outcome.given
        self.used += outcome.used

    @property
    def saved(self) -> float:
        return self.asked - self.given

    @property
    def waste_removed(self) -> float:
        """The share saved of what was asked and not used. Reruns can make it negative."""
        return share(self.saved, self.asked - self.used)

    @property
    def oom_rate(self) -> float:
        return share(self.killed, self.jobs)

    @property
    def cut_share(self) -> float:
        return share(self.cut, self.jobs)


def score(outcomes: Iterable[Outcome]) -> Score:
    total = Score()
    for outcome in outcomes:
        total.add(outcome)
    return total
