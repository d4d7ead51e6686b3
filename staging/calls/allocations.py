"""Keeps a job's `fallocate` from taking all of a tier at once, which would fail other jobs' writes.

The file gets its size, but no blocks. If the job then fills it, outputs have time to leave.
"""

import os
from collections.abc import Sequence

from staging.calls import seccomp
from staging.calls.job import Job
from staging.calls.needs import JobDirectory
from staging.tiers import MARGIN_BYTES

_KEEP_SIZE = 1


def leave_sparse(job: Job, notice: seccomp.Notice, places: Sequence[JobDirectory]) -> bool:
    """Returns whether the call has been carried out."""
    number, mode, start, length = notice.arguments[:4]
    number, mode = number & 0xFFFFFFFF, mode & 0xFFFFFFFF
    if mode & ~_KEEP_SIZE or not (found := job.staged_path(notice.thread, number, places)):
        return False
    disk = os.statvfs(found[0].path)
    if not length or length + 2 * MARGIN_BYTES < disk.f_bavail * disk.f_frsize:
        return False
    with (
        job.callers_file(number) as file,
        job.as_the_user(),
    ):
        if not mode and os.fstat(file).st_size < start + length:
            os.ftruncate(file, start + length)
    return True
