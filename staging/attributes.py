"""Copies extended attributes and ACLs, but not security labels or Lustre's striping."""

import errno
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress

from staging.errors import StagingError

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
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
