"""Carries out a rename or link into or out of a copy. The kernel refuses those across mounts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from staging import attributes
from staging.contents import Mover
from staging.copier import copy_file
from staging.descriptors import DIRECTORY, FILE, NEW_FILE, opened
from staging.errors import StagingError
from staging.listing import TOP, linked_outside, remove_tree, scan
from staging.others_changes import copy_folder_in
from staging.saving import Saving
from staging.shared_dir import TEMPORARY
from staging.staged import Staged
from staging.view import Mount, Mounter

# The limit for one copy, as each needs a mount.
MOST_SUBMOUNTS = 400


def real(path: Path, directories: Sequence[Staged]) -> Path:
    """The path, outside the job's mount namespace, of the file that the job sees at `path`."""
    staged = _written_copy_with(path, directories)
    if staged and staged.local:
        return staged.local / path.relative_to(staged.directory.path)
    return path


def move_file(old: Path, new: Path) -> None:
    """Moves a file by copying it. It is renamed first, so that only one of two jobs can take it."""
    if attributes.has_nfs4_acls(str(old)):
        raise StagingError("a copy would lose its ACL")
    taken, temp = (one.with_name(f"{TEMPORARY}{os.urandom(8).hex()}") for one in (old, new))
    old.rename(taken)
    try:
        with opened(taken, FILE) as source, opened(temp, NEW_FILE) as target:
            with suppress(OSError):  # a renamed file inherits nothing from its new folder
                os.fchown(target, -1, os.fstat(source).st_gid)
            with suppress(OSError):
                os.removexattr(target, attributes.ACL)
            copy_file(source, target, Mover(), hashed=False)
        temp.replace(new)
    except BaseException:
        taken.rename(old)
        temp.unlink(missing_ok=True)
        raise
    taken.unlink()


def rename_folder(old: Path, new: Path, directories: Sequence[Staged], mover: Mover) -> None:
    """Renames the shared folder, which keeps its owners and ACLs, and then updates the copies."""
    mounts = [s.directory.path / at for s in directories if s.copy for at in (TOP, *s.submounts)]
    if any(path.is_relative_to(end) for path in mounts for end in (old, new)):
        raise StagingError("a mount is in the way")
    source, target = (_saved_end(path, directories) for path in (old, new))
    if os.path.lexists(new) or (source and _has_names_outside(real(old, directories))):
        raise StagingError("the copy could not follow")
    old.rename(new)
    try:
        if target:
            copy_folder_in(*target, mover)
    except BaseException:
        new.rename(old)
        raise
    if source:
        saving, folder = source
        for path in [one for one in saving.baseline.records if Path(one).is_relative_to(folder)]:
            saving.baseline.set(path, None)
        saving.baseline.write()
        with opened(saving.journal.data, DIRECTORY) as local:
            remove_tree(local, folder)


def link(
    old: Path, new: Path, directories: Sequence[Staged], mounter: Mounter, *, renames: bool
) -> None:
    """Links a shared file, or renames one that has other hard links.

    The shared file is then mounted at that name in the copy, so that a write reaches all its names.
    """
    ends = {path: s for path in (old, new) if (s := _written_copy_with(path, directories))}
    has_other_names = old in ends and real(old, directories).lstat().st_nlink > 1
    cannot_mount = (len(one.submounts) >= MOST_SUBMOUNTS for one in ends.values())
    if has_other_names or old.is_symlink() or any(cannot_mount):
        raise StagingError("the copy could not show it")
    saved = {path: (ends[path], *end) for path in ends if (end := _saved_end(path, directories))}
    if renames and os.path.lexists(new) and os.path.samestat(old.lstat(), new.lstat()):
        return  # as the kernel does
    old.rename(new) if renames else os.link(old, new)
    try:
        for path, place in saved.items():
            if path == new or not renames:
                _show_shared(*place, mounter)
    except BaseException:
        new.rename(old) if renames else new.unlink()
        raise
    if renames and old in saved:
        _remove_submount(*saved[old], mounter)


def unlink(path: Path, directories: Sequence[Staged], mounter: Mounter) -> None:
    """Removes a name that `link` made. If a flush did it, later writes would be a conflict."""
    if (staged := _written_copy_with(path, directories)) and (end := _saved_end(path, directories)):
        path.unlink()
        _remove_submount(staged, *end, mounter)


def _remove_submount(staged: Staged, saving: Saving, submount: str, mounter: Mounter) -> None:
    mounter.unmount(str(staged.directory.view / submount))
    (saving.journal.data / submount).unlink()
    del staged.submounts[submount]
    saving.include(submount, None)


def _written_copy_with(path: Path, directories: Sequence[Staged]) -> Staged | None:
    found = (one for one in directories if one.is_written and one.directory.path in path.parents)
    return max(found, key=lambda one: one.directory.path, default=None)


def _saved_end(path: Path, directories: Sequence[Staged]) -> tuple[Saving, str] | None:
    """The copy that holds the path, and the path within it. That copy must be fully saved."""
    if not (staged := _written_copy_with(path, directories)):
        return None
    if not (staged.saving and staged.saving.is_saved) or staged.directory.rules.skip:
        raise StagingError("it is not all saved")
    return staged.saving, str(path.relative_to(staged.directory.path))


def _has_names_outside(folder: Path) -> bool:
    with opened(folder, DIRECTORY) as top:
        return bool(linked_outside(scan(top, 1)))


def _show_shared(staged: Staged, saving: Saving, submount: str, mounter: Mounter) -> None:
    mount_point, at = saving.journal.data / submount, str(staged.directory.path / submount)
    if submount in staged.submounts:  # the mounted file may just have lost this name
        mounter.unmount(at)
        mounter.mount([Mount(at, at)])
        return
    if mount_point.is_symlink():
        raise StagingError("nothing can be mounted on a symbolic link")
    is_new, known = not mount_point.exists(), saving.exclude(submount)
    try:
        if is_new:
            mount_point.touch()
        mounter.mount([Mount(at, at)])
    except BaseException:
        if is_new:
            mount_point.unlink(missing_ok=True)
        saving.include(submount, known)
        raise
    staged.submounts[submount] = False
