"""Refuses a change to an input that the job may not make, with the shared directory's error.

The copy would say "Read-only file system". But a program that tries to keep a cache beside its data
often expects only "Permission denied".
"""

import errno
import os
from collections.abc import Sequence

from staging.calls.needs import CallPath, unasked_input
from staging.calls.numbers import CHANGING_METADATA, Call, Kind
from staging.calls.requests import JobDirectory


def error_for(
    call: Call, kind: Kind, named: Sequence[CallPath], flags: int, places: Sequence[JobDirectory]
) -> int:
    """Once the input has stayed mounted. It is 0 if the copy gives the right answer itself."""
    path, owner = named[-1].path, unasked_input(named[-1].path, places)
    if not owner or owner.is_read_only or not os.path.isdir(os.path.dirname(path)):
        return 0
    if kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME):
        return errno.EACCES if os.path.lexists(named[0].path) else errno.ENOENT
    is_exclusive = kind is Kind.OPEN and flags & os.O_CREAT and flags & os.O_EXCL
    if is_exclusive or call.makes_a_link or kind in (Kind.MKDIR, Kind.MKNOD, Kind.LINK):
        return 0 if os.path.lexists(path) else errno.EACCES
    if kind is Kind.OPEN or call.size or call.empties:
        creates = call.empties or (kind is Kind.OPEN and flags & os.O_CREAT)
        is_temporary = kind is Kind.OPEN and flags & os.O_TMPFILE == os.O_TMPFILE
        is_refused = os.path.isfile(path) or is_temporary or (creates and not os.path.lexists(path))
        return errno.EACCES * bool(is_refused)
    return errno.EPERM * (kind in CHANGING_METADATA and os.path.lexists(path))
