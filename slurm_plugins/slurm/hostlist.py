"""Lists of hosts: Slurm's short form of them, and hosts that share a problem."""

import re
import zlib
from itertools import product


def hosts_in(node_list: str) -> list[str]:
    """`a[08-10],b` is a08, a09, a10 and b."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^]]*]|[^,[])+", node_list):
        parts = re.split(r"\[(.*?)]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, product(*choices))
    return hosts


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
    bounds = (part.split("-") for part in ranges.split(","))
    return [
        f"{number:0{len(ends[0])}}"
        for ends in bounds
        for number in range(int(ends[0]), int(ends[-1]) + 1)
    ]
