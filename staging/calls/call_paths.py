"""Finds the paths that a held call names, with as few requests to a file server as it can."""

import os
import re
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from staging import linux
from staging.calls import seccomp
from staging.calls.job import Job
from staging.calls.needs import CallPath
from staging.calls.numbers import CALLS, Kind, start_of
from staging.descriptors import path_to

# After this many lookups in one folder, it is listed once for its symbolic links, unless it has too
# many names. The list is trusted for that long, as others may add a link.
FEW_LOOKUPS, MOST_NAMES, TRUSTED_S = 10, 5000, 10
_NO_LINK, _AT_SYMLINK_FOLLOW = os.O_NOFOLLOW | os.O_EXCL, 0x400
_FOLLOWING = (Kind.CHDIR, Kind.CHANGE, Kind.WATCH, Kind.LOOK, Kind.METADATA, Kind.SET_ATTRIBUTE)
_OWN_PROCESS = re.compile(r"^/(proc/(thread-)?self/|dev/(?=fd/))")
# The inode and the device's two numbers, from a `struct statx`.
_STATX = struct.Struct("=32xQ96xII")


@dataclass
class _Folder:
    """What is known of one folder's symbolic links."""

    lookups: int = 0
    is_listed: bool = False
    links: set[str] = field(default_factory=set)
    """Once it is listed, the only names that may be links."""


class CallPaths:
    """In the listener."""

    def __init__(self, job: Job) -> None:
        self._job, self._trusted_until = job, 0.0
        self._folders: dict[tuple[int, int], _Folder] = {}

    def of(self, notice: seccomp.Notice, flags: int) -> list[CallPath]:
        """A last name that is a symbolic link is followed if the call would follow it."""
        call, arguments, thread = CALLS[notice.number], notice.arguments, notice.thread
        texts = call.texts_in(thread, arguments)
        starts = [start_of(thread, None if at is None else arguments[at]) for at, _ in call.paths]
        link_flags = 0 if call.link_flags is None else arguments[call.link_flags]
        follows = call.kind in _FOLLOWING or (call.kind is Kind.OPEN and not flags & _NO_LINK)
        follows &= not (call.makes_a_link or call.is_for_a_link)
        follows &= not link_flags & linux.AT_SYMLINK_NOFOLLOW
        with self._job.as_the_user():
            if not texts[0] and call.paths[0][0] is not None and len(texts) == 1:
                texts, follows = [os.readlink(starts[0])], False  # it names an open file
            named = [_named(thread, *pair) for pair in zip(starts, texts, strict=True)]
            if (follows or link_flags & _AT_SYMLINK_FOLLOW) and self._is_link(named[0]):
                named[0] = _named(thread, "", os.path.realpath(named[0].path))
        known = self._folders.get((named[-1].device, named[-1].folder))
        if known and (call.makes_a_link or len(named) == 2):
            known.links.add(os.path.basename(named[-1].path))
        return named

    def _is_link(self, named: CallPath) -> bool:
        """To look up each new file's name would slow the job's writes to a shared folder."""
        if (now := time.monotonic()) > self._trusted_until:
            self._folders, self._trusted_until = {}, now + TRUSTED_S
        folder, name = os.path.split(named.path)
        known = self._folders.setdefault((named.device, named.folder), _Folder())
        known.lookups += 1
        if known.lookups == FEW_LOOKUPS and named.device and not folder.startswith("/proc/"):
            with suppress(OSError), os.scandir(folder) as listed:
                if len(entries := list(islice(listed, MOST_NAMES))) < MOST_NAMES:
                    known.links |= {one.name for one in entries if one.is_symlink()}
                    known.is_listed = True
        return (name in known.links or not known.is_listed) and os.path.islink(named.path)


def _named(thread: int, start: str, text: str) -> CallPath:
    text = _OWN_PROCESS.sub(f"/proc/{thread}/", text).rstrip("/")
    whole = text if text.startswith("/") else f"{start}/{text}"
    folder, _, name = whole.rpartition("/")
    try:
        found = os.open(folder or "/", os.O_PATH)
    except FileNotFoundError:
        return CallPath(os.path.realpath(whole), 0)
    try:
        path = f"{os.readlink(path_to(found)).rstrip('/')}/{name}"
        if name in (".", "..") and (path := os.path.normpath(path)) != "/":
            return _named(thread, "", path)
        facts = linux.statx(found, "", linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC)
        inode, *device = _STATX.unpack_from(facts)
        return CallPath(os.path.normpath(path), os.makedev(*device), inode)
    finally:
        os.close(found)
