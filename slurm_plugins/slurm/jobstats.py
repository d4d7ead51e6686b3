"""Reads the summary that Princeton's jobstats leaves in a finished job's AdminComment."""

import base64
import json
import math
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

# `JS1:Short` and `JS1:None` are its records of having nothing to say.
RECORD = re.compile(r"JS1:([A-Za-z0-9+/]+=*)")
MOST_BYTES = 16 << 20
MIB = 1 << 20
_DAMAGE = (
    ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, zlib.error,
)  # fmt: skip


class JobstatsSummary(NamedTuple):
    """Sampled, as a rule every 30 s, and without page cache."""

    peak_mem_mb: float | None
    peak_vram_mb: float | None
    busy_gpus: float | None = None
    """The mean utilisation of each GPU, as a share, summed."""


def summary_in(admin_comment: str) -> JobstatsSummary | None:
    if not (record := RECORD.search(admin_comment)):
        return None
    try:
        text = zlib.decompressobj(wbits=31).decompress(base64.b64decode(record[1]), MOST_BYTES)
        nodes = json.loads(text)["nodes"].values()
        return JobstatsSummary(
            _most_mb(node.get("used_memory", 0) for node in nodes),
            _most_mb(used for node in nodes for used in node.get("gpu_used_memory", {}).values()),
            _shares(used for node in nodes for used in node.get("gpu_utilization", {}).values()),
        )
    except _DAMAGE:
        return JobstatsSummary(None, None)


def _shares(percentages: Iterable[object]) -> float | None:
    known = [one for one in percentages if isinstance(one, int | float) and 0 <= one <= 100]
    return sum(known) / 100 if known else None


def _most_mb(sizes: Iterable[float]) -> float | None:
    most_mb = max(map(float, sizes), default=0) / MIB
    return most_mb if 0 < most_mb < math.inf else None
