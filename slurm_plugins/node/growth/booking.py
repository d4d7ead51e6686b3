"""Books from Slurm the memory that a node's pool lacks, and releases what it no longer needs.

slurm/holders.py explains the two ways to book: a gate, and holders.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from slurm_plugins.errors import SlurmError
from slurm_plugins.node.growth.pool import Pool
from slurm_plugins.slurm.holders import GATE_MINUTES, Holder, NodeCalls

# A holder cannot shrink, so its size is rounded up to a multiple of this.
HOLDER_STEP_MB = 128
# A job that grows fast soon needs more, so the gate stays closed this long after a request.
KEEP_GATE_S = 1
# A holder that is no longer needed is kept this long, unless the node has no cut job left.
SPARE_S = 10
# The node's memory is read again at each end of a job, and besides this often.
WAITING_READ_S, IDLE_READ_S = 15, 60
# If the node had no memory to book ahead of need, or refused a holder, try again after this.
RETRY_S = 30
RENEW_S = 60 * GATE_MINUTES / 24


class Booking:
    """Keeps a node's gate and holders in line with what its pool needs.

    Each `step` makes one change. A crash between any two calls is safe. `mark` is a file that
    exists while the node may have a gate or a holder.
    """

    def __init__(
        self, pool: Pool, slurm: NodeCalls, mark: Path, clock: Callable[[], float]
    ) -> None:
        self._pool, self._slurm, self._mark, self._clock = pool, slurm, mark, clock
        self.is_gated = False
        self.holders: list[Holder] = []
        self.holder_trouble = ""
        self.has_news = False
        """A job on the node has ended since its memory was last read."""
        self.needs_size = False
        """A job asks for more than the node is known to have."""
        self._unbooked_mb: int | None = None
        self._listed_at = -math.inf if mark.exists() else math.inf
        self._read_at = self._renewed_at = self._retry_at = self._short_at = -math.inf
        self._completing_reads, self._has_free_core = 0, False
        self._spare_since = math.inf
        self._wanted_mb = 0
        self._dropped: set[int] = set()

    @property
    def held_mb(self) -> int:
        return sum(one.memory_mb for one in self.holders if one.job_id not in self._dropped)

    @property
    def is_idle(self) -> bool:
        """Whether the node has no gate and no holder left in Slurm."""
        return self._listed_at == math.inf

    def covers_the_pool(self) -> bool:
        """Whether Slurm may now take back the bookings of the jobs that have ended."""
        return self.is_gated or self._pool.wanted_mb <= self.held_mb

    def step(self) -> bool:
        """Returns whether it did anything."""
        now = self._clock()
        with self._pool.lock:
            action = self._next_action(now)
        if action:
            try:
                action()
            except SlurmError:
                self._listed_at = self._listed_at if self.is_idle else -math.inf
                raise
        return action is not None

    def _next_action(self, now: float) -> Callable[[], None] | None:
        """The most urgent call to Slurm, if any is due."""
        pool = self._pool
        if pool.wanted_mb > self._wanted_mb:
            self._short_at = now
        self._wanted_mb = pool.wanted_mb
        if now > self._listed_at + IDLE_READ_S:
            return self._read_gate_and_holders
        if self.needs_size:
            return self._read_node
        if unfinished := [holder for holder in self.holders if not holder.is_settled]:
            return lambda: self._settle(unfinished[0])
        if self.is_gated:
            return self._action_while_gated(now) or self._release(now)
        is_short = pool.wanted_mb > self.held_mb
        is_losing_a_job = is_short and any(job.has_ended for job in pool.jobs)
        if pool.has_waiters or pool.borrowed_mb > self.held_mb or is_losing_a_job:
            return self._close_gate
        if is_short and now > self._retry_at:
            return self._book_ahead
        return self._release(now)

    def _action_while_gated(self, now: float) -> Callable[[], None] | None:
        """What is due while the gate is closed: read the node, take a holder, or open the gate."""
        pool = self._pool
        pause_s = WAITING_READ_S if pool.has_waiters else IDLE_READ_S
        if self._completing_reads:
            pause_s = min(0.1 * 2**self._completing_reads, WAITING_READ_S)
        if pool.jobs and (self.has_news or now > self._read_at + pause_s):
            return self._read_node
        if now > self._renewed_at + RENEW_S:
            return self._renew_gate
        if pool.has_waiters or any(job.has_ended for job in pool.jobs):
            return None
        if pool.jobs and now < self._short_at + KEEP_GATE_S:
            return None
        lacking_mb = pool.wanted_mb - self.held_mb
        if lacking_mb > 0 and self._completing_reads:
            return None
        size_mb = min(lacking_mb + -lacking_mb % HOLDER_STEP_MB, self._unbooked_mb or 0)
        if size_mb > 0:
            may_try = self._has_free_core and now > self._retry_at
            return (lambda: self._take_holder(size_mb)) if may_try else None
        return self._open_gate if pool.borrowed_mb <= self.held_mb else None

    def _release(self, now: float) -> Callable[[], None] | None:
        """What is due to cancel holders that are no longer needed."""
        if dropped := [holder for holder in self.holders if holder.job_id in self._dropped]:
            return lambda: self._cancel(dropped[0])
        spare_mb = self.held_mb - self._pool.wanted_mb
        spare = [holder for holder in self.holders if holder.memory_mb <= spare_mb]
        self._spare_since = min(self._spare_since, now) if spare else math.inf
        if spare and not self._pool.jobs:
            self._drop(spare)  # at once, since the sweep may now cancel them too
        elif now > self._spare_since + SPARE_S and not self.is_gated:
            self._drop([max(spare, key=lambda holder: holder.memory_mb)])
        else:
            return (
                self._remove_mark if not (self.is_idle or self.is_gated or self.holders) else None
            )
        return self._release(now)

    def _drop(self, holders: list[Holder]) -> None:
        """Takes these holders out of the pool, unless a new reading shows that jobs need them."""
        self._dropped, self._spare_since = {holder.job_id for holder in holders}, math.inf
        self._resize_pool()
        if self._pool.wanted_mb > self.held_mb:
            self._dropped = set()
            self._resize_pool()

    def _resize_pool(self) -> None:
        """Updates the pool's size. Any share that must shrink has shrunk when this returns."""
        with self._pool.lock:
            self._pool.added_mb = self.held_mb + (self._unbooked_mb or 0)
            self._pool.share_out(self._clock())

    def _read_gate_and_holders(self) -> None:
        holders, self.is_gated = self._slurm.holders(), self._slurm.has_gate()
        has_grown = any(holder not in self.holders for holder in holders)
        self.holders, self._listed_at = holders, self._clock()
        self._dropped &= {holder.job_id for holder in holders}
        if has_grown or not self.is_gated:
            self._unbooked_mb, self.has_news = None, True
        self._resize_pool()

    def _read_node(self) -> None:
        """A job that is COMPLETING has lost its booking, and may still hold its memory."""
        self.has_news, asked_at = False, self._clock()
        try:
            node = self._slurm.memory()
        except SlurmError:
            self.has_news = True
            raise
        self._pool.node_mb, self.needs_size, self._read_at = node.total_mb, False, asked_at
        self._completing_reads = min(self._completing_reads + 1, 10) * node.is_completing
        if self.is_gated and not node.is_completing:
            if node.unbooked_mb != self._unbooked_mb:
                self._retry_at = -math.inf
            self._unbooked_mb, self._has_free_core = node.unbooked_mb, node.has_free_core
        self._resize_pool()

    def _book_ahead(self) -> None:
        if self._slurm.memory().unbooked_mb > 0:
            self._close_gate()
        else:
            self._retry_at = self._clock() + RETRY_S

    def _close_gate(self) -> None:
        with suppress(OSError):  # without the mark, `sfit sweep` still finds what is left
            self._mark.touch()
        self._listed_at = min(self._listed_at, self._clock())
        self._slurm.close_gate()
        self.is_gated = self.has_news = True
        self._renewed_at = self._short_at = self._clock()
        self._retry_at = -math.inf

    def _renew_gate(self) -> None:
        self._slurm.renew_gate()
        self._renewed_at = self._clock()

    def _open_gate(self) -> None:
        with self._pool.lock:
            unbooked_mb, self._unbooked_mb = self._unbooked_mb, None
            self._resize_pool()
            if self._pool.has_waiters or self._pool.borrowed_mb > self.held_mb:
                self._unbooked_mb, self._short_at = unbooked_mb, self._clock()
                self._resize_pool()
                return
            self.is_gated = False
        self._retry_at = self._clock() + RETRY_S * (self._pool.wanted_mb > self.held_mb)
        self._slurm.open_gate()

    def _take_holder(self, size_mb: int) -> None:
        """If this fails the gate stays closed, which keeps the memory for the pool just as well."""
        deadlines = [job.note.deadline or math.inf for job in list(self._pool.jobs)]
        minutes = max(max(deadlines, default=0) - self._clock(), 60) / 60
        try:
            holder = self._slurm.take_holder(size_mb, minutes)
        except SlurmError as error:
            self.holder_trouble = (
                f"Slurm refuses holders, so the node starts no new job while one grows: {error}"
            )
            self._retry_at, self._listed_at = self._clock() + RETRY_S, -math.inf
            return
        self.holder_trouble = ""
        if not holder:
            self._retry_at = self._clock() + RETRY_S
            return
        with self._pool.lock:
            self.holders.append(holder)
            self._unbooked_mb = max((self._unbooked_mb or 0) - size_mb, 0)

    def _settle(self, holder: Holder) -> None:
        self.holders[self.holders.index(holder)] = self._slurm.settle(holder)

    def _cancel(self, holder: Holder) -> None:
        self._slurm.cancel(holder)
        self.holders.remove(holder)
        self._dropped.discard(holder.job_id)
        self.has_news = True

    def _remove_mark(self) -> None:
        self._mark.unlink(missing_ok=True)
        self._listed_at, self.holder_trouble = math.inf, ""
