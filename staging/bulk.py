"""Stats or copies many small files in one call to bulk.c.

Passing the GIL among 32 threads costs more than copying a small file. Each function returns which
files it handled, and the caller does the rest. If bulk.c was not compiled, it handles none.
"""

import ctypes
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

STATX_BYTES = 256
# The most files in one call, since Python cannot stop or handle a signal during a call.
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
    """Returns which paths it read, and a `struct statx` for each path, one after another."""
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
