"""Carries out a rename or a link across a copy's edge, which the kernel would refuse."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from staging.contents import Mover
from staging.errors import StagingError
from staging.linux import DIRECTORY, opened
from staging.listing import TOP, remove_tree, scan
from staging.others_changes import copy_folder_in
from staging.saving import Saving
from staging.shared_dir import TEMPORARY
from staging.staged import Staged
from staging.view import Mount, Mounter

# Each is a mount.
MOST_HOLES = 400


def real(path: Path, directories: Sequence[Staged]) -> Path:
    """Where we, who are outside the view, find what the job has at that path."""
    staged = _written_copy_with(path, directories)
    if staged and staged.local:
        return staged.local / path.relative_to(staged.directory.path)
    return path


def move_file(old: Path, new: Path) -> None:
    """By copying. It first loses its old name, so that of two jobs only one gets it."""
    taken, draft = (one.with_name(f"{TEMPORARY}{os.urandom(8).hex()}") for one in (old, new))
    old.rename(taken)
    try:
        shutil.copy2(taken, draft)
        draft.replace(new)
    except BaseException:
        taken.rename(old)
        draft.unlink(missing_ok=True)
        raise
    taken.unlink()


def rename_folder(old: Path, new: Path, directories: Sequence[Staged], mover: Mover) -> None:
    """On the shared side, where it keeps its owners and ACLs. The saved copies then follow."""
    mounts = [s.directory.path / at for s in directories if s.copy for at in (TOP, *s.holes)]
    if any(path.is_relative_to(end) for path in mounts for end in (old, new)):
        raise StagingError("a mount is in the way")
    giver, receiver = (_saved_end(path, directories) for path in (old, new))
    if os.path.lexists(new) or (giver and _has_names_outside(real(old, directories))):
        raise StagingError("the copy could not follow")
    old.rename(new)
    try:
        if receiver:
            copy_folder_in(*receiver, mover)
    except BaseException:
        new.rename(old)
        raise
    if giver:
        saving, folder = giver
        for path in [one for one in saving.baseline.records if Path(one).is_relative_to(folder)]:
            saving.baseline.set(path, None)
        saving.baseline.write()
        with opened(saving.journal.data, DIRECTORY) as local:
            remove_tree(local, folder)


def link(
    old: Path, new: Path, directories: Sequence[Staged], mounter: Mounter, *, renames: bool
) -> None:
    """Links a file, or renames one that has other names, on the shared side.

    A name in a saved copy then shows the shared file, so that a write reaches all of its names.
    """
    ends = {path: s for path in (old, new) if (s := _written_copy_with(path, directories))}
    has_other_names = old in ends and real(old, directories).lstat().st_nlink > 1
    cannot_mount = (
        len(s.holes) >= MOST_HOLES or s.mounted_at != s.directory.path for s in ends.values()
    )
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
        _forget_hole(*saved[old], mounter)


def unlink(path: Path, directories: Sequence[Staged], mounter: Mounter) -> None:
    """Removes a name that `link` made. To a flush, later writes would be a conflict."""
    if (staged := _written_copy_with(path, directories)) and (end := _saved_end(path, directories)):
        path.unlink()
        _forget_hole(staged, *end, mounter)


def _forget_hole(staged: Staged, saving: Saving, hole: str, mounter: Mounter) -> None:
    mounter.unmount(str(staged.mounted_at / hole))
    (saving.journal.data / hole).unlink()
    del staged.holes[hole]
    saving.take_in(hole, None)


def _written_copy_with(path: Path, directories: Sequence[Staged]) -> Staged | None:
    found = (one for one in directories if one.is_written and one.directory.path in path.parents)
    return max(found, key=lambda one: one.directory.path, default=None)


def _saved_end(path: Path, directories: Sequence[Staged]) -> tuple[Saving, str] | None:
    """The copy that holds it, and its path there. The shared side must have all of that copy."""
    if not (staged := _written_copy_with(path, directories)):
        return None
    if not (staged.saving and staged.saving.is_saved) or staged.directory.rules.skip:
        raise StagingError("it is not all saved")
    return staged.saving, str(path.relative_to(staged.directory.path))


def _has_names_outside(folder: Path) -> bool:
    with opened(folder, DIRECTORY) as top:
        files = [entry for entry in scan(top, 1).values() if not entry.is_directory]
    names = Counter(entry.inode for entry in files)
    return any(entry.links > names[entry.inode] for entry in files)


def _show_shared(staged: Staged, saving: Saving, hole: str, mounter: Mounter) -> None:
    stand_in, at = saving.journal.data / hole, str(staged.directory.path / hole)
    if hole in staged.holes:  # it may be showing a file that has just lost this name
        mounter.unmount(at)
        mounter.mount([Mount(at, at)])
        return
    if stand_in.is_symlink():
        raise StagingError("nothing can be mounted on a symbolic link")
    is_new, known = not stand_in.exists(), saving.leave_out(hole)
    try:
        if is_new:
            stand_in.touch()
        mounter.mount([Mount(at, at)])
    except BaseException:
        if is_new:
            stand_in.unlink(missing_ok=True)
        saving.take_in(hole, known)
        raise
    staged.holes[hole] = False
