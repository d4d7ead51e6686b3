"""Reads single values as sacct prints them. None is unknown; nonsense raises ValueError."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from slurm_plugins.slurm import hostlist

Row = Mapping[str, str]
"""One line of sacct, by column name. A column that was not asked for is absent."""
ReadTime = Callable[[str], int | None]

BYTES_PER_MB = 2**20
# Enough for a petabyte in bytes. Longer numbers are Slurm's "no value", or damage.
MOST_DIGITS = 16
# How 2**64 MB starts: the request of a job that was cancelled before Slurm gave it its default.
NO_VALUE = "184467440737095516"
UNKNOWN = frozenset({"", "unknown", "none", "n/a", "invalid", "unlimited", "partition_limit"})
LARGEST_USE_MB = 2**40
# Slurm keeps counts in 32 bits.
LARGEST_COUNT = 2**32
LONGEST_TRES_CHARS = 2000
# Texts recur, so parsing is cached: a site has few distinct requests.
_cached = lru_cache(maxsize=4096)

_QUANTITY = re.compile(
    rf"(\d{{1,{MOST_DIGITS}}}(?:[.,]\d+)?) ?(?:([KMGTP])(?:i?B)?)?", re.IGNORECASE
)
_EXPONENT = re.compile(r"\d([.,]\d+)?E\+[01]\d", re.IGNORECASE)
# Under --units=T, 0.01T is anything from 5 to 15 GB.
_COARSE = re.compile(r"0[.,]0\d[TP]", re.IGNORECASE)
_ROUNDED_TO_NOTHING = re.compile(r"0[.,]00[KMG]", re.IGNORECASE)
_POWER_OF_1024 = {"K": 1, "M": 2, "G": 3, "T": 4, "P": 5}
_DURATION = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d\d)(?:\.\d+)?")


class SavedBadly(ValueError):
    """The cell lost its value when the file was saved. Saving it again would give a good one."""


def _quantity(text: str, bare_unit: int, kind: str) -> float | None:
    """A number with or without K, M, G, T or P. Without, it counts `bare_unit`s."""
    if text.isdecimal() and len(text) <= MOST_DIGITS:
        return int(text) * bare_unit
    # Old releases mark a value whose unit they lost as "16?".
    if text.lower() in UNKNOWN or text.endswith("?"):
        return None
    if _EXPONENT.fullmatch(text):  # how a spreadsheet saves a peak in bytes
        return float(text.replace(",", ".")) * bare_unit
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not {kind}")
    if match[1][-4:-3] in (",", "."):  # sacct prints at most two decimals
        raise SavedBadly(f"{text!r} is not {kind} as sacct prints one, and has two readings")
    if _COARSE.fullmatch(text):
        raise SavedBadly(f"{text.upper()!r} is rounded too far; save the jobs without --units")
    unit: int = 1024 ** _POWER_OF_1024[match[2].upper()] if match[2] else bare_unit
    return float(match[1].replace(",", ".")) * unit


def used_mb(text: str) -> float | None:
    """Measured memory, bytes if bare. Zero means that no sample was taken."""
    if not text:
        return None
    if text[-1] in "Kk" and len(text) <= 13 and (kilobytes := text[:-1]).isdecimal():
        return int(kilobytes) / 1024 or None  # nearly every peak
    if _ROUNDED_TO_NOTHING.fullmatch(text):  # it was measured, and rounds to 0
        return (used_mb(f"0.01{text[-1]}") or 0) / 2
    size_mb = (_quantity(text, 1, "a size") or 0) / BYTES_PER_MB
    if size_mb > LARGEST_USE_MB:  # as 16384P, which is Slurm's "infinite"
        raise ValueError(f"{text!r} is not a size that a job can have used")
    return size_mb or None


@_cached
def limit_mb(text: str) -> float | None:
    """Requested memory, MiB if bare. Zero means the whole node, whose size we do not know."""
    if text.startswith(NO_VALUE):
        return None
    size_mb = (_quantity(text, BYTES_PER_MB, "a size") or 0) / BYTES_PER_MB
    return size_mb if 0 < size_mb < 2**63 else None


@_cached
def count(text: str) -> int | None:
    """A positive count. Large ones read "2K", and a pending job's nodes "2-4"."""
    if text.startswith(("0.", "0,")):  # --units=K makes 0.01K of 6 requested nodes, and of 15
        return None
    number = round(_quantity(text.partition("-")[0] or text, 1, "a count") or 0)
    if number > LARGEST_COUNT:
        raise ValueError(f"{text!r} is too large for a count")
    return number or None


@_cached
def duration_s(text: str) -> int | None:
    if text.lower() in UNKNOWN:
        return None
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a duration, [days-][hours:]minutes:seconds")
    return _whole_seconds(*match.groups("0"))


def _whole_seconds(days: str, hours: str, minutes: str, seconds: str) -> int:
    return ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)


def cpu_s(text: str) -> float | None:
    """TotalCPU, which has a fraction below an hour. Zero means that none was recorded."""
    if not text or not (match := _DURATION.fullmatch(text)):
        return None
    return _whole_seconds(*match.groups("0")) + float(f"0.{text.partition('.')[2]}") or None


@_cached
def tres(text: str) -> Mapping[str, str]:
    """`cpu=2,mem=4G` by resource."""
    if len(text) > LONGEST_TRES_CHARS:
        raise ValueError(f"{text!r} is too long for a list of resources")
    pairs = [item.partition("=") for item in text.lower().split(",") if item]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f"{text!r} is not a list of resources, such as cpu=2,mem=4G")
    return {name: amount for name, _, amount in pairs}


def tres_used_mb(text: str, key: str = ",mem=") -> float | None:
    """One size in a TRESUsage column, in lower case. These never repeat, so only that is read."""
    if text and "=" not in text:
        raise ValueError(f"{text!r} is not a list of resources, such as cpu=2,mem=4G")
    return used_mb(f",{text}".partition(key)[2].partition(",")[0])


def first_count(row: Row, *columns: str) -> int | None:
    """The count in the first of these columns that has one."""
    for column in columns:
        if (text := row.get(column)) and (number := count(text)):
            return number
    return None


def unix_time(text: str) -> int | None:
    """A time under SLURM_TIME_FORMAT=%s, where the unknown ones are still words."""
    return int(text) or None if text.isdecimal() else None


def host_count(node_list: str) -> int | None:
    """How many nodes `a[1-3,7],b2` names."""
    if node_list.lower() in UNKNOWN or " " in node_list:  # "None assigned"
        return None
    return hostlist.count(node_list)
