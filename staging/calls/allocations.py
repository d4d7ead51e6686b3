"""Answers a job's `statfs` and `fallocate`, as a volume has less room than it could grow into."""

import errno
import os
import shutil
import struct
from collections.abc import Sequence

from staging import linux
from staging.calls import seccomp
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.numbers import start_of
from staging.calls.requests import JobDirectory, owner_of
from staging.linux import opened
from staging.tiers import MARGIN_BYTES

_KEEP_SIZE = 1
# From a `struct statfs`: the size of a block, and how many there are, are free, and are available.
_BLOCKS, _BLOCKS_AT, _STATFS_BYTES = struct.Struct("=4q"), 8, 120


def free_space(
    job: Job, held: HeldCalls, calls: int, notice: seccomp.Notice, places: Sequence[JobDirectory]
) -> int | None:
    """Answers a `statfs` of a volume. It counts the room that the volume could grow into."""
    if not any(one.grows_on for one in places):
        return None
    text = linux.text_in(notice.thread, notice.arguments[0])
    with job.as_the_user():
        path = os.path.realpath(os.path.join(start_of(notice.thread, None), text))
        place = owner_of(f"{path}/", places)
        if not (text and place and place.grows_on) or place.leaves_shared(path):
            return None
        with opened(path, os.O_PATH) as found:
            facts = bytearray(linux.statfs(found)[:_STATFS_BYTES])
        more = shutil.disk_usage(place.grows_on).free
    block, *counts = _BLOCKS.unpack_from(facts, _BLOCKS_AT)
    _BLOCKS.pack_into(facts, _BLOCKS_AT, block, *(count + more // block for count in counts))
    held.write_to_caller(calls, notice, notice.arguments[1], bytes(facts))
    return 0


def result_for(
    job: Job, held: HeldCalls, notice: seccomp.Notice, places: Sequence[JobDirectory]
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
    if length + 2 * MARGIN_BYTES < shutil.disk_usage(top := found[0].path).free:
        return None
    with job.as_the_user():
        sides = top, os.path.dirname(top), found[0].grows_on or top
        room = max(shutil.disk_usage(one).free for one in sides)
    with held.callers_file(number) as file, job.as_the_user():
        if length - 512 * os.fstat(file).st_blocks > room:  # the shared side lacks it too
            return -errno.ENOSPC
        if not mode:  # unlike ftruncate, this cannot cut off another process's write
            os.posix_fallocate(file, start + length - 1, 1)
    return 0
