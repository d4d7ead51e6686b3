"""Whose a copy's files appear to be. `tar` records that, and `find -user` selects by it.

The files in a copy are all the user's. An idmapped mount can show them as one other user's.
"""

import os
import socket
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from staging import attributes, linux
from staging.descriptors import path_to, reach
from staging.listing import TOP, Entry, Listing

_MAPPING_IDS = linux.CAP_SETGID, linux.CAP_SETUID, linux.CAP_SETFCAP, linux.CAP_DAC_OVERRIDE


class Owners(StrEnum):
    """The owners and groups of a shared input's files."""

    OWN = "own"
    """The user, and groups of the user's. A copy has the same."""
    ONE = "one"
    """All have those of the top folder, so a mount can show them."""
    MIXED = "mixed"

    @classmethod
    def of(cls, listing: Listing) -> "Owners":
        uid, groups = os.geteuid(), {os.getegid(), *os.getgroups()}
        pairs = {(entry.uid, entry.gid) for entry in listing.values()}
        if all(owner == uid and group in groups for owner, group in pairs):
            return cls.OWN
        top = listing[TOP]
        shift = 6 if top.uid == uid else 3 if top.gid in groups else 0
        is_readable = all(_may_read(entry, shift) for entry in listing.values())
        return cls.ONE if len(pairs) == 1 and is_readable else cls.MIXED

    def despite_acls(self, top: int, listing: Listing) -> "Owners":
        """The mount would also change the users and groups that an ACL names."""
        if self is Owners.ONE and any(_has_acl(top, path) for path in listing):
            return Owners.MIXED
        return self


def _may_read(entry: Entry, shift: int) -> bool:
    """By its mode, which is all that counts in a copy. A file server may have allowed more."""
    needed = os.R_OK | os.X_OK * entry.is_directory
    return entry.mode >> shift & needed == needed


def _has_acl(top: int, path: str) -> bool:
    with suppress(OSError):
        names = os.listxattr(os.path.join(path_to(top), reach(top, path)), follow_symlinks=False)
        return attributes.ACL in names or attributes.DEFAULT_ACL in names
    return False


def can_be_shown(*, in_ram: bool = False) -> bool:
    """Whether this node has idmapped mounts, which need a user namespace."""
    with suppress(OSError):
        has_namespaces = int(Path("/proc/sys/user/max_user_namespaces").read_text()) > 0
        return has_namespaces and linux.is_at_least(*(6, 3) if in_ram else (5, 12))
    return False


def mount_like(source: int, model: int, at: str) -> None:
    """Mounts a copy so that its files have the owner and group of `model`. Only root can."""
    namespace = _namespace_mapping(os.fstat(source), os.fstat(model))
    try:
        linux.mount_with_ids(source, at, namespace)
    finally:
        os.close(namespace)


def _namespace_mapping(stored: os.stat_result, shown: os.stat_result) -> int:
    """Only a process can make a user namespace, and only one outside it can give it a map."""
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            ours.close()
            linux.unshare(linux.CLONE_NEWUSER)
            theirs.send(b".")
            theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours, linux.with_only(*_MAPPING_IDS, linux.CAP_SYS_ADMIN, linux.CAP_SYS_PTRACE):
            ours.recv(1)
            Path(f"/proc/{child}/uid_map").write_text(f"{stored.st_uid} {shown.st_uid} 1")
            Path(f"/proc/{child}/gid_map").write_text(f"{stored.st_gid} {shown.st_gid} 1")
            return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.waitpid(child, 0)
