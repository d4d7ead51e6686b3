"""Lists of hosts: Slurm's short form of them, and hosts that share a problem."""

import math
import re
import zlib
from collections.abc import Iterator
from itertools import product

_PATTERN = re.compile(r"(?:\[[^][]*+]|[^,[])++")
_RANGES = re.compile(r"\[(.*?)]")


def hosts_in(node_list: str) -> list[str]:
    """`a[08-10],b` is a08, a09, a10 and b."""
    hosts: list[str] = []
    for pattern in _PATTERN.findall(node_list):
        parts = _RANGES.split(pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, product(*choices))
    return hosts


def count(node_list: str) -> int:
    """How many hosts it names, without listing them. Raises ValueError for a bad range."""
    return sum(
        math.prod(
            sum(last - first + 1 for first, last, _ in _bounds(ranges))
            for ranges in _RANGES.findall(pattern)
        )
        for pattern in _PATTERN.findall(node_list)
    )


def fingerprint(node_list: str) -> int:
    """The same for the same hosts, however they are written, and 0 for none."""
    return zlib.crc32(",".join(sorted(hosts_in(node_list))).encode())


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    """Given each host's reason, the hosts that have each reason."""
    hosts: dict[str, list[str]] = {}
    for host, why in reasons.items():
        hosts.setdefault(why, []).append(host)
    return hosts


def _numbers(ranges: str) -> list[str]:
    bounds = _bounds(ranges)
    return [f"{n:0{digits}}" for first, last, digits in bounds for n in range(first, last + 1)]


def _bounds(ranges: str) -> Iterator[tuple[int, int, int]]:
    """The first and last number of each range, and how many digits its names have."""
    for ends in (part.split("-") for part in ranges.split(",")):
        if not (ends[0].isdecimal() and ends[-1].isdecimal()):
            raise ValueError(f"{ranges!r:.60} is not a range of hosts")
        first, last = sorted((int(ends[0]), int(ends[-1])))
        yield first, last, len(ends[0])
