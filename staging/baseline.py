"""The state of each path when the copy and the shared directory last matched.

It is stored as JSON Lines, and a later line replaces an earlier one. If a line is lost, a file is
compared again or kept in two versions. No data is lost. A line holds a path and its record, or an
inode and the least size that the job has cut that file to since.
"""

import ctypes
import json
import os
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from staging import attributes
from staging.contents import Blocks
from staging.descriptors import FILE, opened
from staging.linux import AT_EMPTY_PATH
from staging.listing import Entry

Stamp = tuple[int, int, int]
MOST_HANDLE_BYTES = 128
# No file has this inode. Its truncation says that we hear of all the others.
_ANY_FILE = 0


class Record(NamedTuple):
    """One path as it was when it was last copied in or saved."""

    local: Entry
    digest: str
    shared: Stamp | None = None
    """While the shared file has this stamp, it is unchanged and need not be hashed."""
    is_new: bool = False
    """The job made it, and we saved it while the job ran."""
    attributes: Mapping[str, str] = {}
    """A digest of each extended attribute that the copy has."""
    is_being_written: bool = False
    """We have begun to write to the shared file in place."""
    snapshot: str = ""
    """The temporary file that we are writing it from, if any."""
    handle: str = ""
    """On a tier without birth times, this tells it from a later file with its inode number."""
    snapshot_start: int = 0
    """Where in the shared file the snapshot's first byte goes."""


def handle_of(file: int, entry: Entry) -> str:
    """For `Record.handle`. A file handle holds the inode's generation, which changes at reuse."""
    if entry.birth_ns or not entry.is_file:
        return ""
    answer = ctypes.create_string_buffer(struct.pack("I", MOST_HANDLE_BYTES), 8 + MOST_HANDLE_BYTES)
    mount_id = ctypes.byref(ctypes.c_int())
    if ctypes.CDLL(None).name_to_handle_at(file, b"", answer, mount_id, AT_EMPTY_PATH):
        return ""
    return answer.raw[4 : 8 + struct.unpack_from("I", answer)[0]].hex()


class Baseline:
    """The records of one staged output, in memory and in its journal."""

    def __init__(self, path: Path, records: dict[str, Record]) -> None:
        self.path, self.records = path, records
        self.block_hashes: dict[int, dict[tuple[str, int], Blocks]] = {}
        """By inode, digest and size. With them, a file's next patch need not read all of it."""
        self._truncations: dict[int, tuple[int, int]] = {}
        """By inode, the least size and the time of the latest."""
        self._unwritten: deque[tuple[str | int, Record | int | None]] = deque()
        self._writing = threading.Lock()

    @classmethod
    def create(cls, path: Path, records: Mapping[str, Record]) -> "Baseline":
        with path.open("x") as file:
            file.writelines(map(_line, records, records.values()))
            file.flush()
            os.fsync(file.fileno())
        return cls(path, dict(records))

    @classmethod
    def load(cls, path: Path) -> "Baseline":
        baseline = cls(path, {})
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError):  # cut short by a kill
                    key, value = json.loads(line)
                    if value is None:
                        del (baseline.records if isinstance(key, str) else baseline._truncations)[
                            key
                        ]
                    elif isinstance(key, int):
                        baseline._truncations[key] = value, 0
                    else:
                        local, digest, shared, *rest = value
                        stamp = tuple(shared) if shared else None
                        baseline.records[key] = Record(Entry(*local), digest, stamp, *rest)
        return baseline

    def set(self, path: str, record: Record | None) -> None:
        if record:
            self.records[path] = record
        else:
            self.records.pop(path, None)
        self._unwritten.append((path, record))

    def expect_truncations(self) -> None:
        if self.least_size(_ANY_FILE) is None:
            self.note_truncation(_ANY_FILE, 0)

    def note_truncation(self, inode: int, size: int) -> None:
        with self._writing:
            least, _ = self._truncations.get(inode, (sys.maxsize, 0))
            self._truncations[inode] = min(size, least), time.time_ns()
        if size < least:
            self._unwritten.append((inode, size))
            self.write()

    def least_size(self, inode: int) -> int | None:
        """The job has not cut the file shorter since its record. None if we cannot know."""
        uncut = sys.maxsize if _ANY_FILE in self._truncations else None
        return self._truncations.get(inode, (uncut,))[0]

    def forget_truncations(self, inodes: Iterable[int], before_ns: int) -> None:
        with self._writing:
            for inode in self._truncations.keys() & inodes:
                if self._truncations[inode][1] < before_ns:
                    del self._truncations[inode]
                    self._unwritten.append((inode, None))

    def write(self) -> None:
        """Appends the new records. It ignores errors: a full tier must not stop a flush."""
        append = os.O_WRONLY | os.O_APPEND
        with self._writing, suppress(OSError), open(os.open(self.path, append), "w") as file:
            while self._unwritten:
                file.write(_line(*self._unwritten.popleft()))


def _line(key: str | int, value: Record | int | None) -> str:
    return "\n" + json.dumps([key, value])


def record_of(local: int, path: str, entry: Entry, shared: Entry, digest: str) -> Record:
    if not (entry.is_file or entry.is_directory):
        return Record(entry, digest, shared.stamp)
    with opened(path, FILE, local) as file:
        values, handle = attributes.read(file), handle_of(file, entry)
    return Record(entry, digest, shared.stamp, attributes=attributes.digests(values), handle=handle)
