"""Directory trees as values."""

import os
import stat
import time
from pathlib import Path


def put(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)


def texts(top):
    """Less what libfuse may leave of a file that was deleted just as it was closed."""
    files = (p for p in top.rglob("*") if p.is_file() and not p.name.startswith(".fuse_hidden"))
    return {str(path.relative_to(top)): path.read_text(errors="replace") for path in files}


def snapshot(top):
    """Each path's mode, its content or target, and the first name of the file that it is."""
    found, first_names = {}, {}
    paths = (Path(d, name) for d, folders, files in os.walk(top) for name in folders + files)
    for path in sorted(paths):
        status, name = path.lstat(), str(path.relative_to(top))
        held = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        held = os.readlink(path) if path.is_symlink() else held
        found[name] = oct(status.st_mode), held, first_names.setdefault(status.st_ino, name)
    return found


def until(check, seconds=30):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
