"""Refuses a change to an input that the job may not make, with the shared directory's error.

The copy would say "Read-only file system". But a program that tries to keep a cache beside its data
often expects only "Permission denied".
"""

import errno
import os
from collections.abc import Sequence

from staging.calls.needs import NO_REPLACE, CallPath, unasked_input
from staging.calls.numbers import CHANGING_METADATA, Call, Kind
from staging.calls.requests import JobDirectory


def error_for(
    call: Call, kind: Kind, named: Sequence[CallPath], flags: int, places: Sequence[JobDirectory]
) -> int:
    """For a call within an input that has stayed mounted. 0 if the copy's own answer is right."""
    first, last = named[0].path, named[-1].path
    owner = unasked_input(last, places)
    if not owner or owner.is_read_only or owner != unasked_input(first, places):
        return 0
    if not os.path.isdir(os.path.dirname(last)):
        return 0
    is_there = os.path.lexists(last)
    if kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME):
        if kind is Kind.RENAME and flags == NO_REPLACE and is_there:
            return errno.EEXIST
        return errno.EACCES if os.path.lexists(first) else errno.ENOENT
    if call.makes_a_link or kind in (Kind.MKDIR, Kind.MKNOD, Kind.LINK):
        return 0 if is_there else errno.EACCES
    if call.size or call.empties:
        flags = os.O_WRONLY | (os.O_CREAT if call.empties else 0)
    elif kind is not Kind.OPEN:
        return errno.EPERM if kind in CHANGING_METADATA and is_there else 0
    return errno.EACCES if _would_write(last, flags) else 0


def _would_write(path: str, flags: int) -> bool:
    """Whether this `open` needs the right to write, and would not fail for another reason first."""
    if not os.path.lexists(path):
        return bool(flags & os.O_CREAT)
    if os.path.isdir(path):
        return flags & os.O_TMPFILE == os.O_TMPFILE
    return os.path.isfile(path) and bool(flags & (os.O_ACCMODE | os.O_TRUNC) and ~flags & os.O_EXCL)
