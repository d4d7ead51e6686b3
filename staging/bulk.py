"""Looks at, or copies, many small files in one call to bulk.c.

Passing the GIL among 32 threads costs more than such a file does. Each function says what it got
done, which is nothing where bulk.c was not compiled, and leaves the rest to its caller.
"""

import ctypes
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

STATX_BYTES = 256
# Python can neither stop nor take a signal during a call, so none is given more files than this.
BATCH = 2048
_SMALL_FILE = struct.Struct("5q")


@cache
def _library() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(found.origin) if (found := find_spec("staging._bulk")) else None
    return None


def look_at_all(
    top: int, paths: Sequence[str], flags: int, threads: int
) -> tuple[list[bool], bytes]:
    """With a `struct statx` for each path, end to end."""
    answers = ctypes.create_string_buffer(STATX_BYTES * len(paths))
    return _call("look_at_all", paths, threads, answers, top, flags), answers.raw


def copy_all(
    shared: int, local: int, files: Sequence[tuple[str, int, int, int, int]], threads: int
) -> list[bool]:
    """`files` has the path, size, mode, group and mtime of each."""
    own = os.getegid()
    records = b"".join(
        _SMALL_FILE.pack(size, mode, -1 if gid == own else gid, *divmod(mtime_ns, 10**9))
        for _, size, mode, gid, mtime_ns in files
    )
    return _call("copy_all", [file[0] for file in files], threads, records, shared, local)


def _call(function: str, paths: Sequence[str], threads: int, *arguments: object) -> list[bool]:
    done = (ctypes.c_bool * len(paths))()
    if library := _library():
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        getattr(library, function)(names, done, len(paths), threads, *arguments)
    return list(done)
