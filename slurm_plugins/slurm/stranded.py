"""Counts the cores that are idle only because queued jobs find too little memory beside them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from slurm_plugins.slurm import commands, holders, queue
from slurm_plugins.slurm.accounting import cells
from slurm_plugins.slurm.site import OUT_OF_USE

# A job with any other reason, such as a limit or a dependency, would not start on an empty node.
WAITS_FOR_NODES = ("Resources", "Priority")
# So many kinds of request are tried against the nodes, the commonest first.
MOST_REQUESTS = 500
_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)")


class Room(NamedTuple):
    """What is free on one node."""

    partitions: frozenset[str]
    cores: int
    memory_mb: int
    gpus: int
    is_empty: bool = False


class Request(NamedTuple):
    """What a queued job needs on each of its nodes."""

    partitions: frozenset[str]
    nodes: int
    cores: int
    memory_mb: float
    gpus: int


def count_cores(gated: Collection[str]) -> tuple[int, int]:
    """The cores in service, and those that are stranded. `gated` nodes have no free memory."""
    cores, rooms = _nodes(gated)
    is_possible = any(room.cores and not room.is_empty for room in rooms)
    return cores, stranded_cores(rooms, _queued()) if is_possible else 0


def stranded_cores(rooms: Iterable[Room], requests: Counter[Request]) -> int:
    """The idle cores that jobs lacking only memory could use, up to what those jobs ask for."""
    kinds = Counter(room for room in rooms if room.cores)
    short: set[Room] = set()
    wanted = 0
    for job, jobs in requests.most_common(MOST_REQUESTS):
        able = [
            room
            for room in kinds
            if room.cores >= job.cores
            and room.gpus >= job.gpus
            and room.partitions & job.partitions
            # What an empty node lacks was not booked by anybody.
            and (room.memory_mb >= job.memory_mb or not room.is_empty)
        ]
        lacking = [room for room in able if room.memory_mb < job.memory_mb]
        able_nodes = sum(kinds[room] for room in able)
        if able_nodes >= job.nodes > able_nodes - sum(kinds[room] for room in lacking):
            short.update(able)
            wanted += jobs * job.nodes * job.cores
    return min(wanted, sum(room.cores * kinds[room] for room in short))


def _nodes(gated: Collection[str]) -> tuple[int, list[Room]]:
    columns = (
        "NodeList", "PartitionName", "StateLong", "CPUsState", "Memory", "AllocMem", "Gres",
        "GresUsed",
    )  # fmt: skip
    form = "--Format=" + ",".join(f"{column}:0|" for column in columns)
    output = commands.run("sinfo", "--all", "--Node", "--noheader", form)
    rows: dict[str, dict[str, str]] = {}
    partitions = defaultdict(set)
    for row in commands.split_rows(output, "|", columns):
        state = row["StateLong"].upper()
        if not (OUT_OF_USE.search(state) or state.endswith("*")):  # a star: it does not respond
            rows[row["NodeList"]] = row
            partitions[row["NodeList"]].add(row["PartitionName"])
    cores, rooms = 0, []
    for name, row in rows.items():
        _, idle, _, total = map(int, row["CPUsState"].split("/"))
        free_mb = 0 if name in gated else int(row["Memory"]) - int(row["AllocMem"])
        gpus = _gpus(row["Gres"]) - _gpus(row["GresUsed"])
        cores += total
        shared = frozenset(partitions[name] - {holders.PARTITION})
        rooms.append(Room(shared, idle, free_mb, gpus, is_empty=not int(row["AllocMem"])))
    return cores, rooms


def _gpus(text: str) -> int:
    """In `gpu:a100:4(S:0,1),shard:80`."""
    return sum(map(int, _GPU_COUNT.findall(text)))


def _queued() -> Counter[Request]:
    columns = ("JobArrayID", "Reason", "Partition", "tres-alloc")
    jobs = Counter[tuple[str, str]]()
    for row in commands.squeue_rows(columns, "--noconvert", "--states=PENDING"):
        if row["Reason"] in WAITS_FOR_NODES:
            tasks = queue.count_tasks(row["JobArrayID"].partition("_")[2])
            jobs[row["Partition"], row["tres-alloc"]] += tasks
    requests = Counter[Request]()
    for (partitions, text), count in jobs.items():
        asked = cells.tres(text)
        nodes = cells.count(asked.get("node", "")) or 1
        cores, gpus = (cells.count(asked.get(name, "")) or 0 for name in ("cpu", "gres/gpu"))
        memory_mb = cells.limit_mb(asked.get("mem", "")) or 0
        each = (math.ceil(cores / nodes), memory_mb / nodes, math.ceil(gpus / nodes))
        requests[Request(frozenset(partitions.split(",")), nodes, *each)] += count
    return requests
