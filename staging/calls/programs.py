"""Programs that would notice a copy, and do something else than in the shared directory."""

import os
import re
import struct
from collections.abc import Sequence
from itertools import takewhile

from staging import linux, processes
from staging.calls import seccomp
from staging.calls.needs import unasked_input
from staging.calls.numbers import CALLS, Kind, start_of
from staging.calls.requests import Action, JobDirectory, Need, owner_of
from staging.plan import Role

_LONG_OPTION = re.compile(rb"\0--one-f")
_ONE_FILE_SYSTEM = dict.fromkeys(("du", "cp", "rsync"), re.compile(rb"\0(--one-f|-[a-zA-Z0]*x)"))
_ONE_FILE_SYSTEM["find"] = re.compile(rb"\0-(xdev|mount)\0")
_MUST_LINK = re.compile(rb"\0clone(\0.*)?\0(--local|-[a-z]*l[a-z]*)\0", re.DOTALL)
_CHANGES_A_TREE = dict.fromkeys(("chgrp", "chmod", "chown"), re.compile(r"\0(--rec|-[a-zA-Z]*R)"))
_CHANGES_A_TREE["rm"] = re.compile(r"\0(--rec|-[a-zA-Z]*[rR])")
_CHANGES_A_TREE["find"] = re.compile(r"\0(-delete|-exec(dir)?\0(rm|mv|ch(grp|mod|own)|touch))\b")


def needs_before(notice: seccomp.Notice, places: Sequence[JobDirectory]) -> list[Need]:
    """The copies that must be unstaged before a program starts, or lists a folder."""
    is_starting = CALLS[notice.number].kind is Kind.RUN
    return (_before_it_starts if is_starting else _before_it_lists)(notice, places)


def _before_it_starts(start: seccomp.Notice, places: Sequence[JobDirectory]) -> list[Need]:
    """`rm -r` and the like fail in a deep tree if a folder above them gets another inode."""
    thread, (path, pointers, *_) = start.thread, start.arguments
    if not (
        option := _CHANGES_A_TREE.get(program := os.path.basename(linux.text_in(thread, path)))
    ):
        return []
    addresses = (one for (one,) in struct.iter_unpack("P", linux.bytes_in(thread, pointers, 4088)))
    words = [linux.text_in(thread, address) for address in takewhile(bool, addresses)]
    if not option.search("\0".join(words)):
        return []
    named = (os.path.join(start_of(thread, None), word) for word in words[1:])
    trees = [os.path.realpath(one) for one in named if os.path.isdir(one)]
    if program != "find":  # `find . -name '*.tmp' -delete` seldom reaches into an input
        trees += [one.path for one in places for tree in trees if one.path.startswith(f"{tree}/")]
    return [
        Need(Action.UNSTAGE_IF_SHARED, owner.path, tree, Kind.METADATA, f"the job changes {tree}")
        for tree in trees
        if (owner := unasked_input(tree, places))
    ]


def _before_it_lists(listing: seccomp.Notice, places: Sequence[JobDirectory]) -> list[Need]:
    """`find -xdev` and the like would not enter a mount point in it. `git clone --local` fails if a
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
