"""Attempts from job records: JSON Lines, as `sfit history --json` prints them."""

from collections.abc import Iterator
from typing import Any

from predictor import Job
from predictor.records import KEYS, decode_record, from_record
from slurm_plugins.slurm.accounting.attempt import Attempt
from slurm_plugins.slurm.accounting.saved.json_dump import TOO_MANY_VALUES
from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.size_limits import MOST_JSON_VALUES, json_values
from slurm_plugins.slurm.accounting.saved.text import LONGEST_RECORD_CHARS, Lines, Unreadable
from slurm_plugins.slurm.accounting.steps import UNENDED_STATES

# Every stored peak says where it came from, and a record need not.
UNNAMED_SOURCE = "import"
_SOURCES = {"peak_mem_mb": "peak_source", "peak_vram_mb": "vram_source"}
_KEYS = frozenset(KEYS)


def attempts_in_records(text: Iterator[str], remarks: Remarks) -> Iterator[Attempt]:
    for number, line in Lines(text, LONGEST_RECORD_CHARS):
        if not line or line.isspace() or line.startswith(("#", "//")):
            continue
        if len(line) > MOST_JSON_VALUES and json_values(line) > MOST_JSON_VALUES:
            raise Unreadable(TOO_MANY_VALUES, number)
        try:
            job = _job(number, decode_record(line), remarks)
        except ValueError as error:
            remarks.skip(number, str(error))
        else:
            yield Attempt(job=job, settled=job.state not in UNENDED_STATES)


def _job(number: int, record: Any, remarks: Remarks) -> Job:
    """One bad value is left out. With more, this raises ValueError."""
    if not isinstance(record, dict):
        return from_record(record)  # which says what is wrong
    if not _KEYS.issuperset(record):
        remarks.note(f"keys that are not read: {', '.join(sorted(record.keys() - _KEYS)):.200}")
    try:
        return from_record(_with_sources(record))
    except ValueError as error:
        bad = [key for key in record.keys() & _KEYS if not _can_be_read(key, record[key])]
        if len(bad) != 1 or bad == ["job_id"]:
            raise
        job = from_record(_with_sources(record | {bad[0]: None}))
        remarks.leave_unknown(number, bad[0], str(error))
        return job


def _with_sources(record: dict[str, Any]) -> dict[str, Any]:
    for peak, source in _SOURCES.items():
        if record.get(peak) and not record.get(source):
            record = record | {source: UNNAMED_SOURCE}
    return record


def _can_be_read(key: str, value: object) -> bool:
    try:
        from_record({"job_id": "1", key: value})
    except ValueError:
        return False
    return True
