"""One reading of a job's memory on this node: from its cgroup, or else from its processes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

MIB = 1 << 20
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Shared memory and tmpfs are on the anonymous lists. v1 has only the first three, and swap.
UNRECLAIMABLE = (
    "active_anon", "inactive_anon", "unevictable", "swap", "kernel_stack", "pagetables", "sock",
    "slab_unreclaimable",
)  # fmt: skip
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
_COUNTER = re.compile(r"^(\w+) (\d+)$", re.MULTILINE)
_STATUS = re.compile(r"^(Pid|VmHWM|RssAnon|RssFile|RssShmem|Threads):\s+(\d+)", re.MULTILINE)


class MemoryReading(NamedTuple):
    """A job's memory on this node at one moment."""

    held_mb: float
    """Memory that the kernel cannot reclaim."""
    cache_mb: float = 0
    working_mb: float = 0
    """The part of the cache that is mapped, or has been used more than once."""
    kernel_peak_mb: float = 0
    """The highest sum of `held_mb` and `cache_mb` so far."""
    limit_mb: float = 0
    refaulted_mb: float = 0
    """Cache that was read again after it had been dropped. 0 until the job has met its limit."""
    stalled_s: float = 0


def text_of(path: str) -> str:
    """The file's text. Empty if it is missing, or if its process or cgroup has just gone."""
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(file, 1 << 16).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(file)


def from_cgroup(read: Callable[[str], str]) -> MemoryReading | None:
    """None if there is no such cgroup. `read` returns the text of a cgroup file, given its name."""
    stat = dict(_COUNTER.findall(read("memory.stat")))
    if not stat:
        return None
    is_v1 = "total_rss" in stat
    prefix = "total_" if is_v1 else ""

    def total(*names: str) -> int:
        return sum(int(stat.get(prefix + name, 0)) for name in names)

    swapped = 0 if is_v1 else _number(read("memory.swap.current"))
    reading = MemoryReading(
        held_mb=(total(*UNRECLAIMABLE) + swapped) / MIB,
        cache_mb=total(*RECLAIMABLE) / MIB,
        working_mb=max(total("active_file"), total("file_mapped", "mapped_file") - total("shmem"))
        / MIB,
        kernel_peak_mb=_number(read("memory.max_usage_in_bytes" if is_v1 else "memory.peak")) / MIB,
    )
    refaults = total("workingset_refault_file", "workingset_refault")
    if not refaults or not _has_met_limit(read, is_v1):
        return reading
    stalled = re.search(r"^some .*total=(\d+)", read("memory.pressure"))
    return reading._replace(
        limit_mb=_number(read("memory.limit_in_bytes" if is_v1 else "memory.max")) / MIB,
        refaulted_mb=refaults * PAGE_BYTES / MIB,
        stalled_s=int(stalled[1]) / 1e6 if stalled else 0,
    )


def _has_met_limit(read: Callable[[str], str], is_v1: bool) -> bool:
    """Refaults also count pages that an earlier job's limit, or a full node, had dropped."""
    if is_v1:
        return bool(_number(read("memory.failcnt")) or _number(read("memory.memsw.failcnt")))
    events = dict(_COUNTER.findall(read("memory.events")))
    return bool(int(events.get("high", 0)) or int(events.get("max", 0)))


def from_processes(stepds: Iterable[int]) -> MemoryReading:
    """A page that several processes share is counted for each, as Slurm's own poller counts it."""
    held_kb = mapped_kb = spike_kb = 0
    for status in statuses_below(stepds):
        own_kb, file_kb = status["RssAnon"] + status["RssShmem"], status["RssFile"]
        held_kb, mapped_kb = held_kb + own_kb, mapped_kb + file_kb
        spike_kb = max(spike_kb, status["VmHWM"] - file_kb - own_kb)
    peak_kb = held_kb + mapped_kb + spike_kb
    return MemoryReading(held_kb / 1024, mapped_kb / 1024, kernel_peak_mb=peak_kb / 1024)


def is_stepd(pid: int | str) -> bool:
    """Checks the process's name, since a pid that was noted before a reboot may be reused."""
    return text_of(f"/proc/{pid}/comm").startswith("slurmstepd")


def parent_of(pid: int) -> int:
    """The parent's pid, or 0 if the process has gone."""
    fields = text_of(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else 0


def statuses_below(parents: Iterable[int]) -> Iterator[dict[str, int]]:
    """Fields of /proc/PID/status for each descendant of `parents`. Sizes are in kB."""
    waiting = [child for parent in parents for child in _children(str(parent), threads=1)]
    while waiting:
        pid = waiting.pop()
        status = {key: int(value) for key, value in _STATUS.findall(text_of(f"/proc/{pid}/status"))}
        if "RssAnon" in status:
            yield status
        waiting += _children(pid, status.get("Threads", 1))


def threads_below(parents: Iterable[int]) -> Iterator[tuple[str, list[str]]]:
    """Each descendant of `parents`, with the ids of its threads."""
    waiting = [child for parent in parents for child in _children(str(parent), threads=1)]
    while waiting:
        pid = waiting.pop()
        yield pid, (threads := _threads(pid))
        waiting += _children_of(pid, threads)


def _threads(pid: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(f"/proc/{pid}/task")
    return []


def _children(pid: str, threads: int) -> list[str]:
    return _children_of(pid, _threads(pid) if threads > 1 else [pid])


def _children_of(pid: str, tasks: list[str]) -> list[str]:
    return [one for task in tasks for one in text_of(f"/proc/{pid}/task/{task}/children").split()]


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0
