"""Keeps a job's `fallocate` from taking all of a tier at once, which would fail other jobs' writes.

The file gets its size, but no blocks. If the job then fills it, outputs have time to leave.
"""

import errno
import os
import shutil
from collections.abc import Sequence

from staging.calls import seccomp
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.requests import JobDirectory
from staging.tiers import MARGIN_BYTES

_KEEP_SIZE = 1


def result_for(
    job: Job, held: HeldCalls, notice: seccomp.Notice, places: Sequence[JobDirectory]
) -> int | None:
    """What the call returns, if we have carried it out."""
    number, mode, start, length = notice.arguments[:4]
    number, mode = number & 0xFFFFFFFF, mode & 0xFFFFFFFF
    is_plain = not mode & ~_KEEP_SIZE and length and start + length < 1 << 63
    if not (is_plain and (found := job.staged_path(notice.thread, number, places))):
        return None
    if length + 2 * MARGIN_BYTES < shutil.disk_usage(top := found[0].path).free:
        return None
    with job.as_the_user():
        room = max(shutil.disk_usage(one).free for one in (top, os.path.dirname(top)))
    with held.callers_file(number) as file, job.as_the_user():
        if length - 512 * os.fstat(file).st_blocks > room:  # the shared side lacks it too
            return -errno.ENOSPC
        if not mode:  # unlike ftruncate, this cannot cut off another process's write
            os.posix_fallocate(file, start + length - 1, 1)
    return 0
