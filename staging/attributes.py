"""Copies extended attributes and ACLs, but not security labels or Lustre's striping."""

import errno
import hashlib
import os
import struct
from collections.abc import Mapping
from contextlib import suppress

from staging.errors import StagingError

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
NFS4_ACL = "system.nfs4_acl"
_INHERITED, _IN_A_MODE = 0xF, (b"OWNER@", b"GROUP@", b"EVERYONE@")
# A local copy can hold only the first set. An NFS 4 ACL, for example, can be copied only from one
# shared file to another.
IN_A_COPY, ON_THE_SHARED_SIDE = ("user.", ACL, DEFAULT_ACL), ("user.", "system.")

Digests = Mapping[str, str]
NONE: Digests = {}


def read(file: int, kinds: tuple[str, ...] = IN_A_COPY) -> dict[str, bytes]:
    found = {}
    with suppress(OSError):
        for name in os.listxattr(file):
            if name.startswith(kinds):
                with suppress(OSError):
                    found[name] = os.getxattr(file, name)
    return found


def write(file: int, values: Mapping[str, bytes]) -> None:
    """Sets those that the file system accepts. ACLs go last, as they can remove our access."""
    for name in sorted(values, reverse=True):
        try:
            os.setxattr(file, name, values[name])
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EINVAL):
                raise


class NotHeldError(StagingError):
    """The tier cannot store a file's `user.` attributes, as with tmpfs before Linux 6.6."""


def for_a_copy(file: int) -> dict[str, bytes]:
    values = read(file, (*IN_A_COPY, NFS4_ACL))
    if is_more_than_a_mode(values.pop(NFS4_ACL, b"")):
        raise StagingError("it holds an NFS 4 ACL, which a local copy cannot keep")
    return values


def has_nfs4_acls(path: str) -> bool:
    """For a file, or anything in a folder."""
    try:
        acl = os.getxattr(path, NFS4_ACL, follow_symlinks=False)
        names = os.listdir(path) if os.path.isdir(path) and not os.path.islink(path) else ()
    except OSError:
        return False
    return is_more_than_a_mode(acl) or any(has_nfs4_acls(f"{path}/{name}") for name in names)


def is_more_than_a_mode(acl: bytes) -> bool:
    """Every NFS 4 file has an ACL, but most only repeat the mode. The format is in RFC 7530."""
    at = 4
    while at + 16 <= len(acl):
        _, flags, _, length = struct.unpack_from(">4I", acl, at)
        if flags & _INHERITED or acl[at + 16 : at + 16 + length] not in _IN_A_MODE:
            return True
        at += 16 + -(-length // 4) * 4
    return False


def give_to_copy(file: int, values: Mapping[str, bytes]) -> None:
    write(file, values)
    if missing := [name for name in values if name.startswith("user.") and name not in read(file)]:
        raise NotHeldError(f"no tier can hold the extended attribute {missing[0]}")


def digests(values: Mapping[str, bytes]) -> Digests:
    return {name: hashlib.sha256(one).hexdigest()[:16] for name, one in values.items()} or NONE


def save_changes(values: Mapping[str, bytes], before: Digests, target: int) -> None:
    """Repeats on `target` the job's changes to its copy's attributes, and keeps the others."""
    now = digests(values)
    for name in before.keys() - now.keys():
        with suppress(OSError):
            os.removexattr(target, name)
    write(target, {name: values[name] for name in now if now[name] != before.get(name)})
