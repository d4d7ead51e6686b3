"""Programs that would notice a copy, and do something else than in the shared directory."""

import os
import re
from collections.abc import Sequence

from staging import processes
from staging.calls import seccomp
from staging.calls.numbers import start_of
from staging.calls.requests import Action, JobDirectory, Need, owner_of
from staging.plan import Role

_LONG_OPTION = re.compile(rb"\0--one-f")
_ONE_FILE_SYSTEM = dict.fromkeys(("du", "cp", "rsync"), re.compile(rb"\0(--one-f|-[a-zA-Z0]*x)"))
_ONE_FILE_SYSTEM["find"] = re.compile(rb"\0-(xdev|mount)\0")
_MUST_LINK = re.compile(rb"\0clone(\0.*)?\0(--local|-[a-z]*l[a-z]*)\0", re.DOTALL)


def needs_before(listing: seccomp.Notice, places: Sequence[JobDirectory]) -> list[Need]:
    """The copies that must be unstaged before a program lists a folder.

    `find -xdev` and the like would not enter a mount point in it. `git clone --local` fails if a
    link has another inode than the file that it has listed.
    """
    thread = listing.thread
    folder = os.readlink(start_of(thread, listing.arguments[0]))
    owner = owner_of(folder, places) if folder.endswith("/objects") else None
    if owner and not owner.is_asked and _is_git(thread) and not git_would_copy(thread):
        return [Need(Action.UNSTAGE, owner.path, why=f"git links the files in {folder}")]
    inside = (one for one in places if os.path.dirname(one.path) == folder)
    if not (copies := [one for one in inside if one.is_mounted and one.role != Role.SCRATCH]):
        return []
    option = _ONE_FILE_SYSTEM.get(processes.program_of(thread), _LONG_OPTION)
    if not option.search(processes.command_of(thread)):
        return []
    why = f"the job searches {folder} on one file system only"
    return [Need(Action.UNSTAGE, one.path, why=why, is_harmful=True) for one in copies]


def git_would_copy(thread: int) -> bool:
    """Whether it is git, which copies a file that it cannot link unless it is told to link."""
    return _is_git(thread) and not _MUST_LINK.search(processes.command_of(thread))


def _is_git(thread: int) -> bool:
    return processes.program_of(thread) == "git"
