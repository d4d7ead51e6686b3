"""Directory trees as values."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from staging import attributes, lease


def put(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)


def texts(top):
    """Less what libfuse may leave of a file that was deleted just as it was closed."""
    found = {}
    for path in (Path(folder, name) for folder, _, names in os.walk(top) for name in names):
        with suppress(FileNotFoundError):  # a flush may be under way
            if path.is_file() and not path.name.startswith(".fuse_hidden"):
                found[str(path.relative_to(top))] = path.read_text(errors="replace")
    return found


def snapshot(top):
    """Each path's mode, its content or target, its attributes, and its file's first name."""
    found, first_names = {}, {}
    paths = (Path(d, name) for d, folders, files in os.walk(top) for name in folders + files)
    for path in sorted(path for path in paths if lease.NAME not in path.parts):
        status, name = path.lstat(), str(path.relative_to(top))
        is_readable = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
        held = path.read_bytes() if is_readable else None
        held = os.readlink(path) if path.is_symlink() else held
        names = [] if path.is_symlink() or not os.access(path, os.R_OK) else os.listxattr(path)
        values = {
            key: os.getxattr(path, key) for key in names if key.startswith(attributes.IN_A_COPY)
        }
        found[name] = oct(status.st_mode), held, values, first_names.setdefault(status.st_ino, name)
    return found


def until(check, seconds=120, every_s=0.02):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every_s)
