"""One node's cut jobs, and the memory that they share: their bookings, and what we have added."""

import threading

from slurm_plugins.node.growth.growing_job import FIRST_VICTIM, ORDINARY, GrowingJob
from slurm_plugins.node.growth.shares import MemoryClaim, nearest_to_request, share_out


class Pool:
    """A node's cut jobs and their shares of its memory.

    One thread reads the jobs and another books from Slurm. Each holds `lock` while it uses this.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.jobs: list[GrowingJob] = []
        self.added_mb = 0
        """Memory beyond the jobs' bookings: in holders, or unbooked while the gate is closed."""
        self.node_mb: int | None = None
        """All that Slurm can book on the node, once that is known."""
        self._claims: list[MemoryClaim] = []

    @property
    def wanted_mb(self) -> int:
        """The `added_mb` that would give every job room to grow."""
        return max(sum(max(c.wanted, c.taken) - c.booked for c in self._claims), 0)

    @property
    def borrowed_mb(self) -> int:
        """The least `added_mb` that covers what the jobs already hold."""
        return max(sum(claim.taken - claim.booked for claim in self._claims), 0)

    @property
    def has_waiters(self) -> bool:
        return any(job.is_waiting for job in self.jobs)

    def share_out(self, now: float) -> None:
        """Shares go down before any goes up, so that they never add up to more than the pool."""
        unread = set(self.jobs)
        while True:
            changes = {job: mb - job.state.backed_mb for job, mb in self._shares(now).items()}
            if not (lenders := [job for job in changes if changes[job] < 0 and job in unread]):
                break
            for job in lenders:  # what was idle at its last reading may be in use by now
                job.read(now)
                unread.remove(job)
        for job in sorted(changes, key=changes.__getitem__):
            job.back_with(job.state.backed_mb + changes[job], now)
        self._choose_victims()

    def _shares(self, now: float) -> dict[GrowingJob, int]:
        jobs = sorted(self.jobs, key=lambda job: job.in_line_since)
        claims = self._claims = [job.claim(now) for job in jobs]
        booked_mb = sum(claim.booked for claim in claims)
        least_node_mb = max([booked_mb, *(claim.request for claim in claims)])
        shares = share_out(claims, booked_mb + self.added_mb, self.node_mb or least_node_mb)
        if self._is_deadlocked(jobs, shares, booked_mb):
            nearest = nearest_to_request(claims)
            shares[nearest] = claims[nearest].request
        # No job starts until we know that the node could hold its request.
        return {
            job: share * bool(job.state.backed_mb or job.note.request_mb <= (self.node_mb or 0))
            for job, share in zip(jobs, shares, strict=True)
            if not job.has_ended
        }

    def _is_deadlocked(self, jobs: list[GrowingJob], shares: list[int], booked_mb: int) -> bool:
        """Whether the pool has the whole node and every job is blocked.

        That can happen only after a job has got past its limit.
        """
        if not (jobs and self.node_mb and booked_mb + self.added_mb >= self.node_mb):
            return False
        pairs = zip(jobs, shares, strict=True)
        return all(not job.has_ended and job.demand.is_blocked(share) for job, share in pairs)

    def _choose_victims(self) -> None:
        """Sets OOM scores, so that a full node kills the job that got past its limit.

        A job can get past it before we notice, so under cgroups each job that could is marked
        early.
        """
        has_culprit = any(job.is_past_its_limit for job in self.jobs)
        for job in self.jobs:
            if job.is_past_its_limit:
                job.set_oom_score(FIRST_VICTIM, again=True)
            elif has_culprit or job.state.backed_mb >= job.note.request_mb:
                job.set_oom_score(ORDINARY)
            else:
                job.set_oom_score(job.limits.oom_score)
