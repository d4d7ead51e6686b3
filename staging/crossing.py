"""Carries out a rename or a link across a copy's edge, which the kernel would refuse."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from staging.contents import Mover
from staging.copier import copy_entry, copy_tree
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.listing import TOP, Listing, look, remove_tree, scan, space_for
from staging.original import TEMPORARY, is_ours
from staging.plan import Role
from staging.staged import Staged
from staging.view import Mount, Mounter

MOST_HOLES = 400


def written_copy_with(path: Path, directories: Sequence[Staged]) -> Staged | None:
    found = (one for one in directories if one.is_written and one.directory.path in path.parents)
    return max(found, key=lambda one: one.directory.path, default=None)


def real(path: Path, directories: Sequence[Staged]) -> Path:
    """Where we, who are outside the view, find what the job has at that path."""
    staged = written_copy_with(path, directories)
    return (
        staged.local / path.relative_to(staged.directory.path) if staged and staged.local else path
    )


def move(old: Path, new: Path, directories: Sequence[Staged], mover: Mover) -> None:
    """By copying. It first loses its old name, so that of two jobs only one gets it."""
    mounts = [
        one.directory.path / at for one in directories if one.copy for at in (TOP, *one.holes)
    ]
    if any(path.is_relative_to(end) for path in mounts for end in (old, new)):
        raise StagingError("a mount is in the way")
    receiver, name = written_copy_with(new, directories), f"{TEMPORARY}{os.urandom(8).hex()}"
    old, new = real(old, directories), real(new, directories)
    with opened(old.parent, DIRECTORY) as source, opened(new.parent, DIRECTORY) as target:
        listing = _movable(source, old.name)
        if receiver and receiver.copy and receiver.copy.journal.tier.room() < space_for(listing):
            raise StagingError("it does not fit")
        old.rename(taken := old.with_name(name))
        try:
            _copy(source, target, name, mover)
            new.with_name(name).replace(new)
        except BaseException:
            taken.rename(old)
            _remove(target, name)
            raise
        _remove(source, name)


def link(old: Path, new: Path, directories: Sequence[Staged], mounter: Mounter) -> None:
    """On the shared side, which must be saved. A name in a copy then shows the shared file."""
    ends = [(path, one) for path in (old, new) if (one := written_copy_with(path, directories))]
    if real(old, directories).lstat().st_nlink > 1 and real(old, directories) != old:
        raise StagingError("the copy has other names for it")
    for _, staged in ends:
        is_saved = staged.directory.role is Role.OUT and staged.saving and staged.saving.is_saved
        if not is_saved or len(staged.holes) >= MOST_HOLES or old.is_symlink():
            raise StagingError("it cannot be shown in the copy")
    os.link(old, new, follow_symlinks=False)
    try:
        for path, staged in ends:
            _show_shared(staged, str(path.relative_to(staged.directory.path)), mounter)
    except BaseException:
        new.unlink()
        raise


def _show_shared(staged: Staged, hole: str, mounter: Mounter) -> None:
    assert staged.saving
    stand_in, at = staged.saving.journal.data / hole, str(staged.mounted_at / hole)
    known = staged.saving.leave_out(hole)
    try:
        if not known:
            stand_in.touch(exist_ok=False)
        mounter.mount([Mount(at, at)])
    except BaseException:
        if not known:
            stand_in.unlink(missing_ok=True)
        staged.saving.take_in(hole, known)
        raise
    staged.holes[hole] = False


def _movable(folder: int, name: str) -> Listing:
    """Not if a copy would part a file from its other names, or take another job's lease along."""
    if not (entry := look(folder, name)):
        raise StagingError("it is not there")
    listing = {TOP: entry}
    if entry.is_directory:
        with opened(name, DIRECTORY, folder) as top:
            listing = scan(top)
    files = [one for one in listing.values() if not one.is_directory]
    names = Counter(one.inode for one in files)
    if any(one.links > names[one.inode] for one in files) or any(map(is_ours, listing)):
        raise StagingError("it cannot be moved by copying")
    return listing


def _copy(source: int, target: int, name: str, mover: Mover) -> None:
    listing = _movable(source, name)
    if not listing[TOP].is_directory:
        copy_entry(source, target, name, listing[TOP], mover, False)
        return
    os.mkdir(name, 0o700, dir_fd=target)
    with opened(name, DIRECTORY, source) as old, opened(name, DIRECTORY, target) as new:
        copy_tree(old, new, listing, {}, mover, writable=True)


def _remove(folder: int, name: str) -> None:
    if (found := look(folder, name)) and found.is_directory:
        remove_tree(folder, name)
    elif found:
        os.unlink(name, dir_fd=folder)
