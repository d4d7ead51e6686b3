"""Answers a job's `statfs` and `fallocate`, by the room where its files will end up."""

import errno
import os
import shutil
import struct
from collections.abc import Callable, Sequence

from staging import linux, processes
from staging.calls import seccomp
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.numbers import start_of
from staging.calls.requests import JobDirectory, owner_of
from staging.descriptors import opened
from staging.plan import LARGE_BYTES, Role
from staging.tiers import MARGIN_BYTES, could_fill_unseen

_KEEP_SIZE = 1
# From a `struct statfs`: the size of a block, and how many there are, are free, and are available.
_BLOCK_SIZE, _BLOCKS, _BLOCKS_AT, _STATFS_BYTES = (
    struct.Struct("=72xq"),
    struct.Struct("=3q"),
    16,
    120,
)


def free_space(
    job: Job, held: HeldCalls, calls: int, notice: seccomp.Notice, places: Sequence[JobDirectory]
) -> int | None:
    """Answers a `statfs` in a copy with the room that the job can really use there."""
    text = linux.text_in(notice.thread, notice.arguments[0])
    if text.startswith(("/sys/", "/selinux")):  # ls, cp and mkdir ask this as they start
        return None
    mounts = {at for _, at in processes.mounts_of(os.getpid()).values()}
    if text in mounts - {one.path for one in places}:  # df asks about each, and one may hang
        return None
    with job.as_the_user():
        path = os.path.realpath(os.path.join(start_of(notice.thread, None), text))
        if not (text and (place := owner_of(f"{path}/", places))) or place.leaves_shared(path):
            return None
        is_scratch = place.role == Role.SCRATCH  # which can never go back to the shared side
        limit = (None if is_scratch else _shared_side(place, places)) or place.grows_on or path
        facts, other = bytearray(_statfs(path)), _statfs(limit)
    (block,), (their_block,) = _BLOCK_SIZE.unpack_from(facts), _BLOCK_SIZE.unpack_from(other)
    counts = _BLOCKS.unpack_from(other, _BLOCKS_AT)
    more = _BLOCKS.unpack_from(facts, _BLOCKS_AT)[-1] if limit == place.grows_on else 0
    _BLOCKS.pack_into(facts, _BLOCKS_AT, *(one * their_block // block + more for one in counts))
    held.write_to_caller(calls, notice, notice.arguments[1], bytes(facts))
    return 0


def result_for(
    job: Job,
    held: HeldCalls,
    notice: seccomp.Notice,
    places: Sequence[JobDirectory],
    save: Callable[[str], object],
) -> int | None:
    """What a `fallocate` returns, if we have carried it out.

    One that could take all the room at once gives the file its size, but no blocks. If the job then
    fills it, a volume has time to grow, and outputs have time to leave.
    """
    number, mode, start, length = notice.arguments[:4]
    number, mode = number & 0xFFFFFFFF, mode & 0xFFFFFFFF
    is_plain = not mode & ~_KEEP_SIZE and length and start + length < 1 << 63
    if not (is_plain and (found := job.staged_path(notice.thread, number, places))):
        return None
    if length < LARGE_BYTES and not could_fill_unseen(found[0].path):
        return None

    def fits() -> bool:
        with held.callers_file(number) as file, job.as_the_user():
            if not (folder := _shared_side(found[0], places)):
                return True
            shared = shutil.disk_usage(folder)
            return not shared.total or length - 512 * os.fstat(file).st_blocks <= shared.free

    if not fits():
        save(found[0].path)  # the job may have made room, by deleting or emptying a file
        if not fits():
            return -errno.ENOSPC
    with held.callers_file(number) as file, job.as_the_user():
        if length + 2 * MARGIN_BYTES < shutil.disk_usage(found[0].path).free:
            return None
        if not mode:  # unlike ftruncate, this cannot cut off another process's write
            os.posix_fallocate(file, start + length - 1, 1)
    return 0


def _shared_side(place: JobDirectory, places: Sequence[JobDirectory]) -> str | None:
    """The nearest folder on its shared file system, unless it is the top of one."""
    above = os.path.dirname(place.path)
    while outer := owner_of(f"{above}/", places):
        above = os.path.dirname(outer.path)
    return above if os.stat(above).st_dev == place.device else None


def _statfs(path: str) -> bytes:
    with opened(path, os.O_PATH) as found:
        return linux.statfs(found)[:_STATFS_BYTES]
