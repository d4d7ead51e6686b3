"""Keeps a few large input files in the kernel's page cache, in place of a copy in RAM.

Both are read equally fast. But a job must wait for a copy, and need not wait for the page cache.
"""

import mmap
import os
import random
import resource
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from staging.contents import BLOCK_BYTES, Mover
from staging.descriptors import DIRECTORY, FILE, opened
from staging.errors import StagingError
from staging.listing import Listing, scan
from staging.plan import LARGE_BYTES

# Each open still asks the file server, so a job that opens many files is faster with a copy.
MOST_FILES = 100
NO_COPY_NEEDED = "its few large files are read into the page cache instead; --always copies them"


def can_replace_copy(shared: int, listing: Listing) -> bool:
    sizes = {path: entry.size for path, entry in listing.items() if entry.is_file}
    if not 0 < len(sizes) <= min(MOST_FILES, sum(sizes.values()) / LARGE_BYTES):
        return False
    largest = max(sizes, key=sizes.__getitem__)
    return _stays_cached(shared, largest, sizes[largest])


def _stays_cached(shared: int, path: str, size: int) -> bool:
    """Some file systems have a small cache of their own instead, or empty it at each open."""
    page = mmap.PAGESIZE
    offset = random.randrange(size // page) * page  # not one that an earlier test has mapped
    with suppress(OSError, ValueError):
        with opened(path, FILE, shared) as file:
            os.pread(file, page, offset)
        with (
            opened(path, FILE, shared) as file,
            mmap.mmap(file, page, prot=mmap.PROT_READ, offset=offset) as mapped,
            open(os.memfd_create("page"), "wb", buffering=0) as somewhere,
        ):
            faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
            somewhere.write(mapped)  # if we read it ourselves, a failure would be a SIGBUS
            return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == faults
    return False


def fill(directory: Path, submounts: Container[str], mover: Mover) -> None:
    """Reads each file once, so that a job that reads at random does not wait for each part."""
    with (
        suppress(OSError, StagingError),
        opened(directory, DIRECTORY) as shared,
        opened(os.devnull, os.O_WRONLY) as nowhere,
    ):
        listing = scan(shared, wanted=lambda path: path not in submounts)
        for path in (path for path, entry in listing.items() if entry.is_file):
            with opened(path, FILE, shared) as file:
                while os.sendfile(nowhere, file, None, BLOCK_BYTES):
                    mover.check()
