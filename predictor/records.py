"""Job records: JSON Lines, one `Job` a line, null where a value is unknown."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

from predictor.job import Job
from predictor.quick_records import quick

# Each key's type, without the `| None`.
KEYS: Mapping[str, Any] = {
    field.name: (*get_args(field.type), field.type)[0] for field in fields(Job)
}
# In the year 5138. A larger time is in milliseconds.
LATEST_TIME = 10**11
LARGEST_NUMBER = 2**62

_TIMES = ("submit", "start", "end")
# Tools write 0 for these when they have no figure.
_NEVER_ZERO = (*_TIMES, "req_mem_mb", "given_mem_mb", "peak_mem_mb", "peak_vram_mb", "nodes")
_quick_job = quick(Job)


def to_record(job: Job) -> dict[str, Any]:
    return {key: getattr(job, key) for key in KEYS}


def from_record(record: object) -> Job:
    """Raises ValueError, naming the key. Keys that `Job` lacks are passed over."""
    if not isinstance(record, dict) or record.get("job_id") in (None, ""):
        raise ValueError("not a job record: it has no job_id")
    values = {}
    for key, value in record.items():
        if value is None or value == "" or not (kind := KEYS.get(key)):
            continue
        is_plain = type(value) is kind and (kind is str or kind is bool or 0 < value <= LATEST_TIME)
        values[key] = value if is_plain else _checked(key, value)
    if "state" in values:
        values["state"] = values["state"].strip().upper().partition(" ")[0] or None
    values.setdefault("out_of_memory", values.get("state") == "OUT_OF_MEMORY")
    return _quick_job(**values)


def decode_record(line: str) -> object:
    """Raises ValueError."""
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("not a job record: it is nested over 900 levels deep") from None


def _checked(key: str, value: object) -> Any:
    kind = KEYS[key]
    if kind in (int, float):
        number = kind(_number(key, value))
        return None if number == 0 and key in _NEVER_ZERO else number
    if kind is str and type(value) is int:  # an id or a uid
        return str(value)
    if not isinstance(value, kind):
        wanted = "text" if kind is str else "true or false"
        raise ValueError(f"{key} is {value!r:.40}, not {wanted}")
    return value


def _number(key: str, value: object) -> float:
    largest = LATEST_TIME if key in _TIMES else LARGEST_NUMBER
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= largest:
        wanted = "Unix seconds" if key in _TIMES else "a number from 0 up"
        raise ValueError(f"{key} is {value!r:.40}, not {wanted}")
    return value
