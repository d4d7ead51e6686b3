"""A change to one path: how it is shown, and how it is made in one step."""

import difflib
import errno
import hashlib
import os
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_plugins.errors import SfitError

Owner = tuple[int, int]


@dataclass(frozen=True)
class PlannedFile:
    """A regular file, as it is or as it should be."""

    data: bytes
    mode: int = 0o644
    owner: Owner | None = field(default=None, compare=False)


@dataclass(frozen=True)
class PlannedLink:
    """A symbolic link, as it is or as it should be."""

    target: Path


@dataclass(frozen=True)
class PlannedFolder:
    """A folder, as it is or as it should be."""

    mode: int = 0o755
    owner: Owner | None = None


Content = PlannedFile | PlannedLink | PlannedFolder | None


def content_at(path: Path) -> Content:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    mode, owner = stat.S_IMODE(found.st_mode), (found.st_uid, found.st_gid)
    if stat.S_ISLNK(found.st_mode):
        return PlannedLink(path.readlink())
    if stat.S_ISDIR(found.st_mode):
        return PlannedFolder(mode, owner)
    if not stat.S_ISREG(found.st_mode):
        raise SfitError(f"{path} is not a regular file; move it away")
    return PlannedFile(path.read_bytes(), mode, owner)


def digest(content: Content) -> str:
    match content:
        case PlannedFile(data):
            return hashlib.sha256(data).hexdigest()
        case PlannedLink(target):
            return f"link to {target}"
    return "folder" if content else ""


@dataclass(frozen=True)
class PathChange:
    """What is at one path before and after. None means that nothing is there."""

    path: Path
    before: Content
    after: Content
    why: str = ""
    whole: bool = False
    """A folder is removed with all that it holds. Otherwise it stays unless it is empty."""
    reloads: bool = False
    """Its mtime must rise by a whole second, or slurmctld does not load it again."""

    @classmethod
    def to(cls, path: Path, after: Content, why: str = "", **how: bool) -> "PathChange":
        return cls(path, content_at(path), after, why, **how)

    @classmethod
    def edit(cls, path: Path, data: bytes) -> "PathChange":
        """A change to a file's content. It follows links, and keeps the mode and the owner."""
        before = content_at(path := path.resolve())
        after = replace(before, data=data) if isinstance(before, PlannedFile) else PlannedFile(data)
        return cls(path, before, after)

    @property
    def is_needed(self) -> bool:
        return self.before != self.after

    @property
    def verb(self) -> str:
        return "remove" if not self.after else "change" if self.before else "create"

    def diff(self) -> list[str]:
        before, after = _as_lines(self.before), _as_lines(self.after)
        lines = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
        return [line for line in lines if not line.startswith("@@")]

    def make(self) -> None:
        if not isinstance(self.before, PlannedFolder) and content_at(self.path) != self.before:
            raise SfitError(f"{self.path} changed meanwhile; run this again")
        if not self.after:
            self._remove()
            return
        loaded = int(self.path.stat().st_mtime) if self.reloads and self.path.exists() else 0
        put(self.path, self.after)
        if loaded and self.path.exists():
            os.utime(self.path, (time.time(), max(time.time(), loaded + 1)))

    def _remove(self) -> None:
        if not isinstance(self.before, PlannedFolder):
            self.path.unlink()
        elif self.whole:
            shutil.rmtree(self.path)
        else:
            try:
                self.path.rmdir()
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise


def put(path: Path, content: PlannedFile | PlannedLink | PlannedFolder) -> None:
    """Replaces the path atomically. A process that has loaded the old file keeps that one."""
    if isinstance(content, PlannedFolder):
        path.mkdir(0o700, exist_ok=True)
        _set_owner_and_mode(path, content)
        return
    draft = path.with_name(f".{path.name}.slurmfit")  # hidden from Slurm's globs and from cron
    try:
        draft.unlink(missing_ok=True)
        if isinstance(content, PlannedLink):
            draft.symlink_to(content.target)
        else:
            _write(draft, content, like=path)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise SfitError(f"cannot write {path}: {error.strerror}") from None


def with_folders(changes: list[PathChange]) -> list[PathChange]:
    """The changes, each after any that make the folders above it."""
    complete: dict[Path, PathChange] = {}
    for change in changes:
        for above in reversed(change.path.parents):
            if not above.exists():
                complete.setdefault(above, PathChange(above, None, PlannedFolder()))
        complete[change.path] = change
    return list(complete.values())


def _write(draft: Path, content: PlannedFile, like: Path) -> None:
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content.data)
        file.flush()
        os.fsync(file.fileno())
    with suppress(OSError):  # ACLs and SELinux labels, where there are any
        for name in os.listxattr(like):
            os.setxattr(draft, name, os.getxattr(like, name))
    _set_owner_and_mode(draft, content)


def _set_owner_and_mode(path: Path, content: PlannedFile | PlannedFolder) -> None:
    if content.owner and os.geteuid() == 0:
        os.chown(path, *content.owner)
    path.chmod(content.mode)


def _as_lines(content: Content) -> list[str]:
    match content:
        case PlannedFile(data) if b"\0" in data:
            return [f"({len(data):,} bytes, SHA-256 {digest(content)[:16]})"]
        case PlannedFile(data):
            return data.decode(errors="backslashreplace").splitlines()
        case PlannedLink():
            return [f"(a {digest(content)})"]
    return []
