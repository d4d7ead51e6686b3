"""Reads the start of a job's inputs into the page cache, before they can be copied.

The network would otherwise be idle while Python imports, outputs are leased and inputs are listed.
The copy does not depend on it: that opens and checks each file as usual. This module
imports little, so that it can start early.
"""

import os
import select
import stat
import threading
from contextlib import suppress
from itertools import chain, pairwise, takewhile

from staging import used_tiers
from staging.parallel import in_parallel

# It is stopped when the copying begins, so it only uses the network while that would be idle.
MOST_BYTES, MOST_SECONDS = 64 << 20, 1
# A smaller file costs more in round trips, which the copy must repeat, than in bytes.
LEAST_BYTES = 32 << 10
THREADS = 16

_stop_pipes: list[int] = []


def start(words: list[str]) -> None:
    """Forks a reader for each `--in` of a command line that is not parsed yet. It ends with us."""
    parts = [part for word in takewhile("--".__ne__, words) for part in word.split("=", 1)]
    if not (inputs := [path for flag, path in pairwise(parts) if flag == "--in"]):
        return
    stopped, stopping = os.pipe()
    if not os.fork():
        try:
            os.close(stopping)
            threading.Thread(target=_read, args=[inputs]).start()
            select.select([stopped], [], [], MOST_SECONDS)
        finally:
            os._exit(0)
    os.close(stopped)
    _stop_pipes.append(stopping)


def stop() -> None:
    while _stop_pipes:
        with suppress(BrokenPipeError), open(_stop_pipes.pop(), "wb", buffering=0) as pipe:
            pipe.write(b".")  # closing is not enough, as our other children have the pipe too


def cache_name(source: os.PathLike[str] | str) -> str:
    """How the names of a directory's cached copies begin."""
    import hashlib

    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def _is_cached(source: str) -> bool:
    names = []
    for tier in used_tiers.read():
        with suppress(OSError):
            names += os.listdir(f"{tier}/slurmfit-{os.geteuid()}/cache")
    return bool(names) and f"{cache_name(os.path.realpath(source))}-" in "/".join(names)


def _read(inputs: list[str]) -> None:
    left_bytes, nowhere = MOST_BYTES, os.open(os.devnull, os.O_WRONLY)

    def read(path: str) -> None:
        nonlocal left_bytes
        with suppress(OSError):
            if left_bytes > 0 and _is_worth_reading(found := os.lstat(path)):
                size = min(found.st_size, left_bytes)
                left_bytes -= size
                file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                os.sendfile(nowhere, file, 0, size)
                os.close(file)

    walks = (os.walk(top) for top in inputs if not _is_cached(top))
    for folder, _, names in chain.from_iterable(walks):
        in_parallel(read, [f"{folder}/{name}" for name in names], THREADS)
        if left_bytes <= 0:
            return


def _is_worth_reading(found: os.stat_result) -> bool:
    """Not a file that Lustre has moved to tape, which has only one block."""
    return stat.S_ISREG(found.st_mode) and min(found.st_size, found.st_blocks * 512) >= LEAST_BYTES
