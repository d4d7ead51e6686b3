"""The arithmetic of the pool: how much memory each of a node's cut jobs may hold. All is in MB."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A fast job may gain this much before it is held.
GETS_AHEAD_MB = 48


class MemoryClaim(NamedTuple):
    """One job's claim on the pool."""

    booked: int
    request: int
    backed: int
    """What it may hold now. It is 0 until the job has started."""
    used: int
    """What it holds that the kernel cannot reclaim. For a fast job this may exceed `backed`."""
    least: int
    """What it needs to run at all. The rest of `backed` is idle, and may be lent."""
    wanted: int
    is_growing: bool = False
    """It is near its backing, and has been rising or waiting."""
    is_rising: bool = False
    """It is gaining memory fast, however far from its backing."""
    is_level: bool = False
    """It has stopped rising a little below its booking."""

    @property
    def taken(self) -> int:
        """What no other job can have."""
        return min(max(self.used, min(self.backed, self.least)), self.request)


def share_out(claims: Sequence[MemoryClaim], pool: int, node: int) -> list[int]:
    """Returns the memory to back each job with. `claims` is in order of who has waited longest.

    `pool` is the memory to share now. `node` is the most that the pool could grow to, once the
    node's other jobs have ended.
    """
    held_back = _held_back(claims, node)
    shares = iter(_share_out([c for i, c in enumerate(claims) if i not in held_back], pool, node))
    return [0 if index in held_back else next(shares) for index in range(len(claims))]


def _held_back(claims: Sequence[MemoryClaim], node: int) -> set[int]:
    """The jobs that may not begin yet, because not all could then safely fill their bookings.

    Most jobs use nearly all of their booking. If too many began, each would be paused halfway.
    """
    full = [max(claim.booked, claim.taken) for claim in claims]
    if all(claim.backed for claim in claims) or is_safe(claims, full, node):
        return set()
    shares, held_back = [mb * bool(c.backed) for c, mb in zip(claims, full, strict=True)], set()
    for index in (index for index, claim in enumerate(claims) if not claim.backed):
        shares[index] = full[index]
        if not is_safe(claims, shares, node):
            shares[index] = 0
            held_back.add(index)
    return held_back


def _share_out(claims: Sequence[MemoryClaim], pool: int, node: int) -> list[int]:
    wanted = [max(claim.wanted, claim.taken) for claim in claims]
    ample = [max(claim.booked, size) for claim, size in zip(claims, wanted, strict=True)]
    shares = [claim.taken for claim in claims]
    # A rising job may well stay inside its booking, if one with the same sizes has.
    fitting = {(claim.booked, claim.request) for claim in claims if claim.is_level}
    may_outgrow = any(
        c.least > c.booked or (c.is_rising and (c.booked, c.request) not in fitting) for c in claims
    )
    first, kept = _first_to_finish(claims, pool) if may_outgrow else (0, 0)
    is_crowded = kept and sum(ample) - ample[first] + kept > pool
    if sum(ample) <= pool and not is_crowded and is_safe(claims, ample, node):
        return ample
    if sum(shares) > pool:
        return [min(claim.backed, claim.taken) for claim in claims]
    if not may_outgrow:
        inside = {index: min(wanted[index], claim.booked) for index, claim in enumerate(claims)}
        _raise_in_order(claims, shares, inside, pool, node)
    elif sum(wanted) > pool:
        # One job that finishes frees memory for the next. Twenty that get a little each do not.
        wanted = [
            claim.request if claim.is_growing and size > claim.booked else size
            for claim, size in zip(claims, wanted, strict=True)
        ]
    if kept:
        shares[first] = claims[first].request
        pool -= kept - shares[first]
    order = sorted(range(len(claims)), key=lambda index: index != first)
    for targets in (wanted, ample):
        _raise_in_order(claims, shares, {index: targets[index] for index in order}, pool, node)
    if kept:
        shares[first] = max(wanted[first], ample[first])
    return shares


def _first_to_finish(claims: Sequence[MemoryClaim], pool: int) -> tuple[int, int]:
    """Of the jobs that rise together: the one nearest to its request, and the memory to keep for
    it.

    Without that, siblings could each fill their booking and then all need more. They would have to
    wait for an uncut job to end, perhaps for days.
    """
    rising = [index for index, c in enumerate(claims) if c.backed and (c.is_rising or c.is_growing)]
    if len(rising) < 2:
        return 0, 0
    first = min(rising, key=lambda index: claims[index].request - claims[index].taken)
    if sum(claim.taken for claim in claims) - claims[first].taken + claims[first].request > pool:
        return first, 0
    return first, claims[first].request + GETS_AHEAD_MB * (len(rising) - 1)


def nearest_to_request(claims: Sequence[MemoryClaim]) -> int:
    """The index of the job that gets its request first, when no share can be raised safely."""
    started = (index for index, claim in enumerate(claims) if claim.backed)
    return min(started, key=lambda index: claims[index].request - claims[index].taken, default=0)


def is_safe(claims: Sequence[MemoryClaim], shares: Sequence[int], node: int) -> bool:
    """Whether every job could reach its request, in some order: the banker's algorithm."""
    free = node - sum(shares)
    for missing, share in _by_missing(claims, shares):
        if missing > free:
            return False
        free += share
    return True


def _raise_in_order(
    claims: Sequence[MemoryClaim],
    shares: list[int],
    targets: Mapping[int, int],
    pool: int,
    node: int,
) -> None:
    for index, target in targets.items():
        claim = claims[index]
        if (more := min(target - shares[index], pool - sum(shares))) <= 0:
            continue
        more = min(more, _safe_raise(claims, shares, index, node))
        if claim.backed or shares[index] + more >= claim.least:  # or it could not even start
            shares[index] += more


def _safe_raise(claims: Sequence[MemoryClaim], shares: Sequence[int], index: int, node: int) -> int:
    """The most that can be added to one job's share while `is_safe` still holds.

    A raise does not change when that job could finish. It only takes free memory from the jobs that
    must finish before it.
    """
    own_missing = claims[index].request - shares[index]
    most = free = node - sum(shares)
    for missing, share in _by_missing(claims, shares):
        if own_missing <= free:
            break
        most, free = min(most, free - missing), free + share
    return max(most, 0)


def _by_missing(claims: Sequence[MemoryClaim], shares: Sequence[int]) -> list[tuple[int, int]]:
    return sorted((c.request - share, share) for c, share in zip(claims, shares, strict=True))
