"""What has to happen to a job's staged directories before one of its calls may go on."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from staging.calls.numbers import CHANGING_METADATA, Kind
from staging.calls.requests import Action, CopyState, JobDirectory, Need, owner_of
from staging.plan import ANY_NEW, LARGE_BYTES, Role

# sbatch and srun signal to us by trying to remove these paths. They mean that the new job or step
# needs the shared files now, needs them later, needs only the directory whose path follows, or has
# ended.
SHARES = "/proc/slurmfit-"
SHARES_NOW, SHARES_DIRECTORY, SHARES_NO_MORE = (SHARES + one for one in ("now", "in", "ended"))
LOCK_NAME = re.compile(r"(^|[._-])(lock|lck|lockfile)$|-(journal|wal)$", re.IGNORECASE)
NO_REPLACE, REMOVES_DIRECTORY = 1, 0x200


class CallPath(NamedTuple):
    """A path that a system call names."""

    path: str
    """Absolute, with no symbolic link before its last name."""
    device: int
    """The device of its directory, or 0 if that is missing."""
    folder: int = 0
    """The inode of its directory."""


def needs_of(
    kind: Kind, named: Sequence[CallPath], flags: int, places: Sequence[JobDirectory]
) -> Iterator[Need]:
    """The requests to try for a call, in order, until one of them carries out the call."""
    paths, last = [one.path for one in named], named[-1].path
    if last.startswith(SHARES):
        yield from _to_share(last, places)
        return
    if kind is Kind.LOOK:
        yield from _before_a_write(last, f"the job asks whether it may write {last}", places)
        return
    if kind in CHANGING_METADATA and (one := unasked_input(last, places)):
        why = f"the job changes {last}"
        yield Need(Action.UNSTAGE_IF_SHARED, one.path, last, Kind.METADATA, why, is_harmful=True)
        return
    if kind in (Kind.LOCK, Kind.MAP, Kind.WATCH, Kind.SET_ATTRIBUTE, Kind.METADATA):
        yield from _for_what_a_copy_lacks(kind, last, places)
        return
    if len(paths) == 2 and not any(one.is_related_to(path) for one in places for path in paths):
        return
    keeps_others = kind is Kind.LINK or (kind is Kind.RENAME and flags == NO_REPLACE)
    if keeps_others and os.path.lexists(last):
        return  # it fails anyway. mv tries this first
    if kind is Kind.REMOVE and flags & REMOVES_DIRECTORY:
        kind = Kind.RMDIR
    if kind not in (Kind.REMOVE, Kind.RMDIR, Kind.CHANGE):
        yield from _to_make(kind, last, places)
    owners = [owner_of(path, places) for path in paths]
    owner = owners[-1]
    if kind is Kind.CHDIR:
        yield from _before_a_write(last, f"the job enters {last}", places)
    if kind is Kind.CHDIR or (kind is Kind.MKDIR and (not owner or os.path.lexists(last))):
        return
    if owner and owner.role == Role.OUT and last in owner.submounts:
        if kind is Kind.REMOVE and os.lstat(last).st_nlink > 1:
            yield Need(Action.UNLINK, owner.path, last)
        yield from _for_large_file(kind, paths, flags, owner)
    if not owner and (kind is Kind.CHANGE or (kind is Kind.OPEN and not flags & os.O_EXCL)):
        yield from _for_another_name(last, places)
    if kind is Kind.RENAME and (old := owners[0]) and old.role == Role.OUT and not old.is_asked:
        why = f"the job renames {paths[0]}, as it may to claim a task"
        yield Need(Action.UNSTAGE_IF_SHARED, old.path, paths[0], why=why)
    if len(paths) == 2 and flags <= NO_REPLACE:
        yield from _for_linked_file(kind, paths, owners)
    if kind is Kind.RENAME and flags <= NO_REPLACE and not any(owners):
        yield from _to_follow(paths[0], last, places)
    if kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME, Kind.LINK):
        yield from _to_clear(kind, paths, places)
    if len(paths) == 2 and owners[0] is not owner:
        yield from _to_cross(kind, named, owners, flags)
    elif owner and not owner.is_asked and last not in owner.submounts:
        is_input = owner.role == Role.IN
        if is_input or (kind is Kind.OPEN and _updates(last, flags)):
            why = f"the job changes {last}"
            yield Need(Action.UNSTAGE_IF_SHARED, owner.path, last, why=why, is_harmful=is_input)
        if not is_input:
            yield from _for_new_lock(kind, last, flags, owner)


def unasked_input(path: str, places: Sequence[JobDirectory]) -> JobDirectory | None:
    """The copy of one, if the path is its top or a file of the copy."""
    owner = owner_of(f"{path}/", places)
    is_one = owner and owner.role == Role.IN and not (owner.is_asked or owner.leaves_shared(path))
    return owner if is_one else None


def _for_another_name(path: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    """The shared file that the job changes may be a hard link to a file of an input's."""
    inputs = [one for one in places if one.is_mounted and one.has_outside_links]
    if inputs and os.path.isfile(path) and (found := os.stat(path)).st_nlink > 1:
        why, inode = f"the job changes {path}, a hard link to one of its files", str(found.st_ino)
        for one in inputs:  # an input may span devices, so only the inode is compared
            yield Need(Action.UNSTAGE_IF_SHARED, one.path, "", inode, why, is_harmful=True)


def _for_new_lock(kind: Kind, path: str, flags: int, owner: JobDirectory) -> Iterator[Need]:
    """Unstages before the job makes a lock, a database or a FIFO, as others must see it."""
    why, (folder, name) = f"the job makes {path}, which may be a lock", os.path.split(path)
    is_for_writing_only = flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND)
    if kind is Kind.MKNOD:
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, why=f"the job makes the FIFO {path}")
    elif name == "index.lock" and owner.is_saved_first:  # see programs.py
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, why="git would record its copies' inodes")
    elif kind is Kind.OPEN and flags & os.O_CREAT and not is_for_writing_only:
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, why=why)
    elif kind not in (Kind.REMOVE, Kind.RMDIR) and LOCK_NAME.search(name):
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, folder, why=why)


def _for_what_a_copy_lacks(kind: Kind, path: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    """In a copy, a lock keeps nobody else out, a watch sees only the job, and NFS 4 ACLs fail.

    Once a file is mapped, the job could no longer leave its copy.
    """
    owner = owner_of(f"{path}/", places)
    if not owner or path in owner.submounts or kind is Kind.METADATA:
        return
    if kind is Kind.SET_ATTRIBUTE:
        if owner.role == Role.OUT:
            why = f"the job gives {path} an NFS 4 ACL"
            yield Need(Action.UNSTAGE, owner.path, why=why, is_harmful=True)
    elif not owner.is_asked and (kind is not Kind.MAP or owner.role == Role.OUT):
        does = {Kind.LOCK: "locks", Kind.MAP: "memory-maps", Kind.WATCH: "watches"}[kind]
        why = f"the job {does} {path}"
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, "", kind, why)


def _before_a_write(path: str, why: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    """Unstages an input that the job may write, if the write itself would come too late.

    It cannot be unstaged once the job has entered it, and `test -w` finds the copy read-only.
    """
    if owner := unasked_input(path, places):
        yield Need(Action.UNSTAGE_IF_SHARED, owner.path, f"{path}/any", why=why)


def _for_large_file(
    kind: Kind, paths: list[str], flags: int, owner: JobDirectory
) -> Iterator[Need]:
    """For a large file that stayed shared. The job's log is mounted too, but is left alone."""
    first, last = paths[0], paths[-1]
    if os.lstat(last).st_size < LARGE_BYTES:
        return
    is_from_copy = owner.holds(first) and first not in owner.submounts
    if kind is Kind.REMOVE:
        yield Need(Action.DROP, owner.path, last)
    elif kind is Kind.RENAME and not flags and is_from_copy and os.path.isfile(first):
        yield Need(Action.DROP, owner.path, last, first)
    elif kind in (Kind.OPEN, Kind.CHANGE):  # save earlier changes before this write
        yield Need(Action.SAVE_EARLY, owner.path)


def _for_linked_file(
    kind: Kind, paths: list[str], owners: list[JobDirectory | None]
) -> Iterator[Need]:
    """For a shared file with several hard links, which copying would separate."""
    (old, new), places = paths, list(filter(None, owners))
    is_shared = old in owners[0].submounts if owners[0] else kind is Kind.RENAME
    if is_shared and places and all(one.role == Role.OUT for one in places):
        found = os.lstat(old)
        if stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            action = Action.LINK if kind is Kind.LINK else Action.MOVE_LINK
            yield Need(action, places[0].path, old, new, f"the job {kind}s {old} to {new}", True)


def _to_follow(old: str, new: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    moved = [one for one in places if one.is_mounted and f"{one.path}/".startswith(f"{old}/")]
    if moved and all(one.role == Role.OUT for one in moved):
        yield Need(Action.RENAME, moved[0].path, old, new)


def _to_share(signal_path: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    if signal_path == SHARES_NO_MORE:
        yield Need(Action.LOOK_AGAIN, places[0].path)
        return
    if signal_path.startswith(SHARES_DIRECTORY):
        owner = owner_of(path := signal_path.removeprefix(SHARES_DIRECTORY), places)
        if owner and owner.role == Role.OUT:
            yield Need(Action.SAVE_EARLY, owner.path, path)
        return
    outputs = [one.path for one in places if one.is_mounted and one.role == Role.OUT]
    for output in outputs if signal_path == SHARES_NOW else ():
        yield Need(Action.UNSTAGE, output, why="another job or step needs its files")
    yield from (Need(Action.SAVE, output) for output in outputs)


def _to_make(kind: Kind, path: str, places: Sequence[JobDirectory]) -> Iterator[Need]:
    for place in (one for one in places if one.state != CopyState.MOUNTED):
        is_used = place.holds(path) or (kind is Kind.CHDIR and path == place.path)
        is_needed = is_used and place.state == CopyState.MISSING
        start = place.path.removesuffix(ANY_NEW)
        is_like = path.startswith(start) and "/" not in path.removeprefix(start)
        is_one_of = not place.is_asked and start != place.path and is_like
        if kind is Kind.MKDIR and (path == place.path or is_one_of):
            yield Need(Action.MAKE, place.path, path)
        elif is_needed and (place.is_asked or os.path.isdir(place.path)):  # another job may make it
            yield Need(Action.MAKE, place.path)


def _to_clear(kind: Kind, paths: list[str], places: Sequence[JobDirectory]) -> Iterator[Need]:
    """For the mounts that would block a call, or that it would move."""
    for place in (one for one in places if one.is_mounted):
        for path in paths:
            moved_prefix = f"{path}/" if kind is Kind.RENAME else "\0"
            if place.path == path or place.path.startswith(moved_prefix):
                why = "" if kind is Kind.RMDIR else f"the job renames {path}"
                yield Need(Action.UNSTAGE, place.path, why=why, is_harmful=not place.is_asked)
            elif any(
                submount == path or submount.startswith(moved_prefix)
                for submount in place.submounts
            ):
                is_renamed = len(paths) == 2 and path == paths[0]
                yield Need(Action.FETCH, place.path, path, is_harmful=is_renamed)
                why = f"the job moves or removes {path}"
                yield Need(Action.UNSTAGE, place.path, path, why=why, is_harmful=is_renamed)


def _to_cross(
    kind: Kind, named: Sequence[CallPath], owners: list[JobDirectory | None], flags: int
) -> Iterator[Need]:
    devices = {(owner or one).device for one, owner in zip(named, owners, strict=True)}
    if len(devices) > 1:  # it would fail without us too
        return
    (old, new), places = (one.path for one in named), list(filter(None, owners))
    why = f"the job {kind}s {old} to {new}"
    if kind is Kind.RENAME and flags <= NO_REPLACE and all(one.role != Role.IN for one in places):
        yield Need(Action.MOVE, places[0].path, old, new, why, True)
    is_fixed = any(one.is_asked and one.role != Role.OUT for one in places)  # such a copy stays
    if is_fixed:
        places = [one for one in places if one.role == Role.SCRATCH or not one.is_asked][:1]
    renamed = old * (kind is Kind.RENAME)
    unstagings = [
        Need(Action.UNSTAGE, one.path, "", renamed, why, True, not one.is_asked) for one in places
    ]
    yield from unstagings
    action = Action.LINK if kind is Kind.LINK else Action.MOVE_FOLDER
    can_follow = kind is Kind.LINK or (flags <= NO_REPLACE and os.path.isdir(old))
    if can_follow and not is_fixed and all(one.role == Role.OUT for one in places):
        yield from (Need(action, one.path, old, new, why, True) for one in places)
    yield from (one._replace(action=Action.REFUSED) for one in unstagings)


def _updates(path: str, flags: int) -> bool:
    """Whether it opens an existing file to update it, as for a log, database or lock file."""
    try:
        size = os.lstat(path).st_size
    except OSError:
        return False
    return not flags & os.O_EXCL and (not flags & os.O_TRUNC or not size)
