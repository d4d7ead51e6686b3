"""Reads times in any SLURM_TIME_FORMAT that leaves no doubt. One with no zone is local."""

import os
import re
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache, partial

from slurm_plugins.slurm.accounting.cells import UNKNOWN, ReadTime, SavedBadly
from slurm_plugins.slurm.accounting.saved.remarks import Remarks

YEAR = timedelta(days=365)
LONGEST_TIME_CHARS = 100

# A spreadsheet's own form of a time: days since this, with five decimals or more for the seconds.
_DAY_ZERO = datetime(1899, 12, 30)
_DAYS = re.compile(r"[3-6]\d{4}(?:[.,]\d+)?")
_DAYS_TO_THE_SECOND = re.compile(r"(?<![\w.])[3-6]\d{4}[.,]\d{5,}(?![\w.])")
_UNIX = re.compile(r"@?(\d{9,10})(?:\.0+)?")
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
# From the year down to the second, with any one sign between: 2025-03-04_05h06m07s.
_DESCENDING = re.compile(r"(\d{4})\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d\d))?s?")
_THREE_NUMBERS = re.compile(r"(?<![\d/.-])\d\d?([/.-])\d\d?\1\d\d(?:\d\d)?(?=[ T,-]+\d\d?:\d\d)")
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
# Dates whose parts cannot be mistaken for each other, once spaces alone part them.
_PLAIN_DATES = (
    "%Y %m %d", "%Y%m%d", "%Y %b %d", "%Y %B %d", "%d %b %Y", "%d %B %Y", "%d%b%Y", "%b %d %Y",
    "%B %d %Y",
)  # fmt: skip
_ORDERS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
# strftime's shorthands, which Python's strptime lacks.
_LONGHAND = {
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%D": "%m/%d/%y", "%R": "%H:%M", "%r": "%I:%M:%S %p",
    "%e": "%d", "%k": "%H", "%l": "%I", "%h": "%b", "%-": "%",
}  # fmt: skip


class DateInDoubt(SavedBadly):
    """Day and month cannot be told apart. That holds for every row, so the file is refused."""


def time_reader(head: str, remarks: Remarks) -> ReadTime:
    """Whether 03/04/2025 is in March is settled by the other dates in the file's `head`."""
    stated = os.environ.get("SLURM_TIME_FORMAT", "")
    for shorthand, longhand in _LONGHAND.items():
        stated = stated.replace(shorthand, longhand)
    stated = stated if "%y" in stated.lower() else ""
    horizon = datetime.now() + YEAR
    orders, latest = _possible_orders(head, stated, horizon), horizon.timestamp()
    has_days = cache(partial(_DAYS_TO_THE_SECOND.search, head))

    # sacct's two usual forms are read first. Such texts compare as their times do.
    last_unix, last_day = ("", "") if stated else (f"{latest:.0f}", f"{horizon:%Y-%m-%d}")

    @lru_cache(maxsize=2**14)  # a job's steps, and an array's tasks, repeat its times
    def read_time(text: str) -> int | None:
        if len(text) == 10 and "1" <= text < last_unix and text.isdecimal():
            return int(text)
        if len(text) == 19 and "2" <= text < last_day and text[10::3] == "T::":
            try:
                unix_s = int(datetime.fromisoformat(text).timestamp())
            except ValueError:
                return read_any(text)
            remarks.assumed_zone = time.tzname[0]
            return unix_s
        return read_any(text)

    def read_any(text: str) -> int | None:
        if text.lower() in UNKNOWN or text == "0":
            return None
        if len(text) > LONGEST_TIME_CHARS:
            raise ValueError(f"{text!r} is not a time")
        moment = _as_stated(text, stated) or _iso(text)
        if not moment and _DAYS.fullmatch(text) and has_days():
            remarks.note("its times are a spreadsheet's day numbers, taken to count from 1900")
            moment = _DAY_ZERO + timedelta(seconds=round(float(text.replace(",", ".")) * 86_400))
        if not moment and (unix := _UNIX.fullmatch(text)):
            unix_s = int(unix[1])
        else:
            moment = moment or _spelled_out(text, orders)
            unix_s = int(moment.timestamp()) if 1970 < moment.year < 9999 else 0
            if moment.tzinfo is None:
                remarks.assumed_zone = time.tzname[0]
        if text.count(":") == 1:
            remarks.note("its times have no seconds, so run times are off by up to a minute")
        if not 0 < unix_s < latest:
            raise ValueError(f"{text!r} is not a time at which a job can have run")
        return unix_s

    return read_time


def _possible_orders(head: str, stated: str, horizon: datetime) -> list[str]:
    """The orders of day, month and year that fit the dates in `head`.

    An order fits if it puts no date after `horizon`, and does not spread the dates over years more
    than another order does.
    """
    dates = {match[0] for match in _THREE_NUMBERS.finditer(head)}
    readings = [days for date in dates if (days := _days_by_order(date, horizon))]
    spans = {
        order: max(days[order] for days in readings) - min(days[order] for days in readings)
        for order in _ORDERS
        if readings and all(order in days for days in readings)
    }
    meant = " ".join(re.findall("%[dmy]", stated.replace("%Y", "%y")))
    return [order for order in spans if order.lower() == meant] or [
        order for order, span in spans.items() if span < min(spans.values()) + 2 * YEAR
    ]


def _days_by_order(date: str, horizon: datetime) -> dict[str, datetime]:
    days = {}
    for order in _ORDERS:
        with suppress(ValueError):
            day = datetime.strptime(_parts(date), order)
            if day < horizon and not ("." in date and order.startswith("%m")):  # no 12.26.2025
                days[order] = day
    return days


def _parts(date: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", date))


def _as_stated(text: str, time_format: str) -> datetime | None:
    if time_format:
        with suppress(ValueError, re.error):
            return datetime.strptime(text, time_format)
    return None


def _iso(text: str) -> datetime | None:
    if len(text) <= len("2025-03-04T05") or not (text[4] == "-" or "T" in text):
        return None
    try:
        # Python would take the minutes of 05-06 for a zone, and those of 05.06 for a fraction.
        return datetime.fromisoformat(text) if text[13] not in "-." else None
    except ValueError:
        return None


def _spelled_out(text: str, orders: list[str]) -> datetime:
    own_zones = set(time.tzname) - {"UTC", "GMT"}
    local = " ".join(word for word in text.split() if word not in own_zones)
    if descending := _DESCENDING.fullmatch(local):
        with suppress(ValueError):
            return datetime.strptime(" ".join(descending.groups("0")), "%Y %m %d %H %M %S")
    if clock := _CLOCK.search(local):
        rest = f"{local[: clock.start()].removesuffix('T')} {local[clock.end() :]}"
        date = _parts(_WEEKDAY.sub("", rest))
        by_day_of_year = ["%Y %j"] if re.fullmatch(r"\d{4} \d{3}", date) else []
        plain = _PLAIN_DATES if len(date) >= len("20250304") else ()
        for form in (*(orders if len(orders) == 1 else ()), *by_day_of_year, *plain):
            with suppress(ValueError):
                return _at(datetime.strptime(date, form), clock)
        if _THREE_NUMBERS.match(text) and len(orders) != 1:
            raise DateInDoubt(
                f"cannot tell the day from the month or year in {text!r}; state the order, as in "
                "SLURM_TIME_FORMAT='%d/%m/%Y %T' sfit ..."
            )
    raise ValueError(
        f"{text!r} is not a full date and time; save the jobs under SLURM_TIME_FORMAT=%s, "
        "or set SLURM_TIME_FORMAT and TZ to what they were"
    )


def _at(day: datetime, clock: re.Match[str]) -> datetime:
    hour, minute, second, half, zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    offset = "Z" if zone.isalpha() else zone
    return datetime.fromisoformat(f"{day:%Y-%m-%d}T{hours:02}:{minute}:{second or '00'}{offset}")
