"""Programs that would notice a copy, and do something else than in the shared directory.

A copy is a mount point, and its files have their own inodes, blocks, change times and access times.
"""

import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path

from staging import linux, processes
from staging.calls import seccomp
from staging.calls.git_command import GitCommand
from staging.calls.job import Job
from staging.calls.needs import unasked_input
from staging.calls.numbers import CALLS, Kind, start_of
from staging.calls.requests import Action, JobDirectory, Need
from staging.plan import Role

# Each is searched for in a program's command line, where a NUL ends each word.
_STAYS_ON_ONE_FILE_SYSTEM = {
    **dict.fromkeys(("du", "cp", "rsync"), rb"\0(--one-f|-[a-zA-Z0]*x)"),
    "find": rb"\0-(xdev|mount)\0",
}
_CHANGES_A_TREE = {
    **dict.fromkeys(("chgrp", "chmod", "chown"), rb"\0(--rec|-[a-zA-Z]*R)"),
    "find": rb"\0(-delete|-exec(dir)?\0(rm|mv|chgrp|chmod|chown|touch))\0",
    "rm": rb"\0(--rec|-[a-zA-Z]*[rR])",
}
_COMPARES_INODES_OR_TIMES = {
    "find": rb"\0-([ac](min|time|newer)|newer[acB].|inum|links|used)\0",
    "git": rb"(?s)\0clone(\0.*)?\0(--local|-[a-z]*l[a-z]*)\0",
    "tar": rb"\0(--(listed-inc|after-date|newer[=\0])|-[a-zA-Z]*[gN]\0)|^[^\0]*\0[a-zA-Z]*g",
}
_DU_TAKES_VALUE = re.compile(
    r"-[a-zA-Z0]*[BdtX]|--(block-size|exclude(-from)?|max-depth|threshold)"
)
_KNOWN = {"du", *_CHANGES_A_TREE, *_COMPARES_INODES_OR_TIMES}


def needs_before(job: Job, notice: seccomp.Notice, places: Sequence[JobDirectory]) -> list[Need]:
    """The copies that must be unstaged before a program starts, or lists a folder."""
    thread, (first, second, *_) = notice.thread, notice.arguments
    if CALLS[notice.number].kind is Kind.LIST:
        return _before_a_listing(thread, os.readlink(start_of(thread, first)), places)
    if (program := os.path.basename(path := linux.text_in(thread, first))) not in _KNOWN:
        return []
    addresses = (one for (one,) in struct.iter_unpack("P", linux.bytes_in(thread, second, 4088)))
    words = [linux.text_in(thread, address) for address in takewhile(bool, addresses)]
    folder = os.readlink(start_of(thread, None))
    unasked = [one for one in places if one.is_mounted and not one.is_asked]
    with job.as_the_user():
        if not _can_be_run(os.path.join(folder, path)):
            return []
        if program != "du":
            return list(_before_a_start(program, words, folder, unasked))
        named = [b for a, b in pairwise(words) if b[:1] != "-" and not _DU_TAKES_VALUE.fullmatch(a)]
        measured = [os.path.realpath(os.path.join(folder, one)) for one in named or ["."]]
    # A size that differs a little does less harm than moving the files of a running tar or find.
    return [
        Need(Action.UNSTAGE, one.path, "", Kind.FREE_SPACE, "du would give other sizes for a copy")
        for one in unasked
        if any(map(one.is_related_to, measured))
        and not (job.has_folders_open(one.path) or job.has_files_open(one))
    ]


def git_would_copy(thread: int) -> bool:
    """Whether it is git, which copies a file that it cannot link unless it is told to link."""
    must_link = re.search(_COMPARES_INODES_OR_TIMES["git"], processes.command_of(thread))
    return processes.program_of(thread) == "git" and not must_link


def _before_a_listing(thread: int, folder: str, places: Sequence[JobDirectory]) -> list[Need]:
    """`find -xdev` and the like would not enter a mount point."""
    inside = (one for one in places if os.path.dirname(one.path) == folder)
    if not (copies := [one for one in inside if one.is_mounted and one.role != Role.SCRATCH]):
        return []
    option = _STAYS_ON_ONE_FILE_SYSTEM.get(processes.program_of(thread), rb"\0--one-f")
    if not re.search(option, processes.command_of(thread)):
        return []
    why = f"the job searches {folder} on one file system only"
    return [Need(Action.UNSTAGE, one.path, why=why, is_harmful=True) for one in copies]


def _before_a_start(
    program: str, words: list[str], folder: str, copies: list[JobDirectory]
) -> Iterator[Need]:
    command = os.fsencode("".join(f"{word}\0" for word in words))

    def trees_if(options: dict[str, bytes]) -> list[str]:
        if not (program in options and re.search(options[program], command)):
            return []
        values = [word.removeprefix("--directory=") for word in words[1:]]
        trees = _folders_among(values, [folder])
        if program == "tar":  # its names may start from any of these
            return trees + _folders_among(values, trees)
        return trees or [folder] * (program == "find")

    # These fail in a deep tree if the folders above them get other inodes on the way.
    changed = trees_if(_CHANGES_A_TREE)
    if program != "find":  # `find . -name '*.tmp' -delete` seldom reaches into an input
        changed += [one.path for one in copies if any(map(Path(one.path).is_relative_to, changed))]
    for tree in changed:
        if owner := unasked_input(tree, copies):
            why = f"the job changes {tree}"
            yield Need(Action.UNSTAGE_IF_SHARED, owner.path, tree, Kind.METADATA, why)
    compared = trees_if(_COMPARES_INODES_OR_TIMES)
    noticed = [one for one in copies if any(map(one.is_related_to, compared))]
    why = f"{program} compares inodes or times, which differ in a copy"
    yield from (Need(Action.UNSTAGE, one.path, why=why, is_harmful=True) for one in noticed)
    if program == "git" and (git := GitCommand.of(words, folder)).uses_the_index:
        lasting = (one for one in copies if one.role == Role.IN or one.is_saved_first)
        for path in (one.path for one in lasting if git.may_index(Path(one.path))):
            is_harmful = git.trusts_the_index_of(Path(path))
            action = Action.UNSTAGE if is_harmful else Action.UNSTAGE_IF_SHARED
            yield Need(action, path, "", Kind.RUN, why, is_harmful=is_harmful)


def _can_be_run(path: str) -> bool:
    """A search of PATH tries each folder, and a shell tries a script that has no `#!` line."""
    if not shutil.which(path):
        return False
    with suppress(PermissionError), open(path, "rb") as file:
        return file.read(4).startswith((b"\x7fELF", b"#!"))
    return True


def _folders_among(words: list[str], starts: list[str]) -> list[str]:
    named = (os.path.join(start, word) for start in starts for word in words)
    return [os.path.realpath(one) for one in named if os.path.isdir(one)]
