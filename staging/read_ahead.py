"""Reads the start of a job's inputs into the page cache, before they can be copied.

The network would otherwise be idle while Python imports, outputs are leased and inputs are listed.
The copy does not depend on it: that opens and checks each file as usual. This module
imports little, so that it can start early.
"""

import hashlib
import os
import select
import stat
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from staging.parallel import in_parallel

# It is stopped when the copying begins, so it only uses the network while that would be idle.
MOST_BYTES, MOST_SECONDS = 64 << 20, 1
# A smaller file costs more in round trips, which the copy must repeat, than in bytes.
LEAST_BYTES = 32 << 10
THREADS = 16

_stop_pipes: list[int] = []


def start(inputs: Iterable[str], tiers: Sequence[Path]) -> None:
    """Forks a reader for the inputs that have no cached copy. It ends with us at the latest."""
    if not (inputs := [path for path in inputs if not _is_cached(path, tiers)]):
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


def cache_name(source: Path) -> str:
    """How the names of a directory's cached copies begin."""
    return hashlib.sha256(bytes(source)).hexdigest()[:16]


def _is_cached(source: str, tiers: Sequence[Path]) -> bool:
    pattern = f"slurmfit-{os.geteuid()}/cache/{cache_name(Path(os.path.realpath(source)))}-*"
    with suppress(OSError):
        return any(any(tier.glob(pattern)) for tier in tiers)
    return False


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

    for folder, _, names in chain.from_iterable(map(os.walk, inputs)):
        in_parallel(read, [f"{folder}/{name}" for name in names], THREADS)
        if left_bytes <= 0:
            return


def _is_worth_reading(found: os.stat_result) -> bool:
    """Not a file that Lustre has moved to tape, which has only one block."""
    return stat.S_ISREG(found.st_mode) and min(found.st_size, found.st_blocks * 512) >= LEAST_BYTES
