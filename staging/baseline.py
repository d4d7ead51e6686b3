"""The state of each path when the copy and the shared directory last matched.

It is stored as JSON Lines, and a later line replaces an earlier one. If a line is lost, a file is
compared again or kept in two versions. No data is lost.
"""

import ctypes
import json
import os
import struct
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from staging.linux import AT_EMPTY_PATH
from staging.listing import Entry

Stamp = tuple[int, int, int]
MOST_HANDLE_BYTES = 128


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
        self.records = records
        self._path = path
        self._unwritten: deque[tuple[str, Record | None]] = deque()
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
        records: dict[str, Record] = {}
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError):  # cut short by a kill
                    name, record = json.loads(line)
                    if record:
                        local, digest, shared, *rest = record
                        stamp = tuple(shared) if shared else None
                        records[name] = Record(Entry(*local), digest, stamp, *rest)
                    else:
                        del records[name]
        return cls(path, records)

    def set(self, path: str, record: Record | None) -> None:
        if record:
            self.records[path] = record
        else:
            self.records.pop(path, None)
        self._unwritten.append((path, record))

    def write(self) -> None:
        """Appends the new records. It ignores errors: a full tier must not stop a flush."""
        append = os.O_WRONLY | os.O_APPEND
        with self._writing, suppress(OSError), open(os.open(self._path, append), "w") as file:
            while self._unwritten:
                file.write(_line(*self._unwritten.popleft()))


def _line(path: str, record: Record | None) -> str:
    return "\n" + json.dumps([path, record])
