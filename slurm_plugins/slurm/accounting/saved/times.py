"""Reads times in any SLURM_TIME_FORMAT that leaves no doubt. One with no zone is local."""

import os
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from slurm_plugins.slurm.accounting.cells import UNKNOWN, ReadTime
from slurm_plugins.slurm.accounting.saved.remarks import Remarks

_UNIX_DIGITS = (9, 10)
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
_YEAR_LAST = re.compile(r"(?<![\d/-])(\d\d?)[/-](\d\d?)[/-]\d\d(?:\d\d)?[ T,-]+\d\d?:\d\d")
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
# Dates whose parts cannot be mistaken for each other, once spaces alone part them.
_PLAIN_DATES = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
# 26/12/25 may start with its year, so the day comes first only before a year in full.
_DAY_FIRST = ("%d %m %Y",)
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")


class DateInDoubt(ValueError):
    """All the file's dates share the doubt, so this stops the reading, not just one row."""


def time_reader(head: str, remarks: Remarks) -> ReadTime:
    """Whether 03/04/2025 is in March is settled by the other dates in the file's `head`."""
    pairs = [(int(first), int(second)) for first, second in _YEAR_LAST.findall(head)]
    day_first = any(first > 12 for first, _ in pairs)
    month_first = any(second > 12 for _, second in pairs)
    in_doubt = () if day_first == month_first else _DAY_FIRST if day_first else _MONTH_FIRST
    stated = os.environ.get("SLURM_TIME_FORMAT", "")

    @lru_cache(maxsize=4096)  # a job's steps, and an array's tasks, repeat its times
    def read_time(text: str) -> int | None:
        if text.lower() in UNKNOWN or text == "0":
            return None
        if text.isdecimal() and len(text) in _UNIX_DIGITS:
            return int(text)
        moment = _as_stated(text, stated) or _iso(text) or _spelled_out(text, in_doubt)
        if text.count(":") == 1:
            remarks.note("its times have no seconds, so run times are off by up to a minute")
        if not 1970 < moment.year < 9999:
            raise ValueError(f"{text!r} is not a time at which a job can have run")
        return int(moment.timestamp())

    return read_time


def _as_stated(text: str, time_format: str) -> datetime | None:
    if "%y" in time_format.lower():
        with suppress(ValueError, re.error):
            return datetime.strptime(text, time_format)
    return None


def _iso(text: str) -> datetime | None:
    if len(text) == len("20250304050607") and text.isdecimal():
        text = f"{text[:8]}T{text[8:]}"
    try:
        return datetime.fromisoformat(text) if len(text) > len("2025-03-04T05") else None
    except ValueError:
        return None


def _spelled_out(text: str, in_doubt: tuple[str, ...]) -> datetime:
    if clock := _CLOCK.search(text):
        rest = _WEEKDAY.sub("", f"{text[: clock.start()].removesuffix('T')} {text[clock.end() :]}")
        date = " ".join(re.findall(r"[^\W_]+", rest))
        for form in (*_PLAIN_DATES, *(_DAY_FIRST if "." in rest else in_doubt)):
            with suppress(ValueError):
                return _at(datetime.strptime(date, form), clock)
        if _YEAR_LAST.match(text) and not in_doubt:
            raise DateInDoubt(
                f"cannot tell the day from the month in {text!r}; state the order, as in "
                "SLURM_TIME_FORMAT='%d/%m/%Y %H:%M:%S' sfit ..."
            )
    raise ValueError(f"{text!r} is not a full date and time; save with SLURM_TIME_FORMAT=standard")


def _at(day: datetime, clock: re.Match[str]) -> datetime:
    hour, minute, second, half, zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    offset = "Z" if zone.isalpha() else zone
    return datetime.fromisoformat(f"{day:%Y-%m-%d}T{hours:02}:{minute}:{second or '00'}{offset}")
