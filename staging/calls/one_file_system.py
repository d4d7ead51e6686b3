"""Programs such as `find -xdev` do not enter a mount point, so they would leave out a copy."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from staging import processes
from staging.calls import seccomp
from staging.calls.numbers import start_of
from staging.calls.requests import JobDirectory
from staging.plan import Role

_LONG_OPTION = re.compile(rb"\0--one-f")
_OPTIONS = dict.fromkeys(("du", "cp", "rsync"), re.compile(rb"\0(--one-f|-[a-zA-Z0]*x)"))
_OPTIONS["find"] = re.compile(rb"\0-(xdev|mount)\0")


def left_out_by(listing: seccomp.Notice, places: Sequence[JobDirectory]) -> list[JobDirectory]:
    """The copies in the folder that is being listed, if its program stays on one file system."""
    folder = os.readlink(start_of(listing.thread, listing.arguments[0]))
    inside = (one for one in places if os.path.dirname(one.path) == folder)
    if not (copies := [one for one in inside if one.is_mounted and one.role != Role.SCRATCH]):
        return []
    option = _OPTIONS.get(processes.program_of(listing.thread), _LONG_OPTION)
    return copies if option.search(Path(f"/proc/{listing.thread}/cmdline").read_bytes()) else []
