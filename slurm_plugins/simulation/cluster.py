"""The nodes that a replay runs on: those that the admin gave, or those that the jobs imply.

`jobs` is the table of `report/workload.py`, cut down to the jobs that ran.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slurm_plugins.simulation.full_nodes import REQUESTS_A_NODE
from slurm_plugins.slurm.hostlist import hosts_in
from slurm_plugins.slurm.saved_site import MOST_NODES
from slurm_plugins.slurm.site import Site

# What a job holds on each of its nodes, in the order of `Host`'s fields.
HELD = ["cpus", "recorded_mb", "gpus"]
# Nodes are inferred only if at least this share of the jobs name theirs.
LEAST_NAMING = 0.9
# A job on more nodes than this seldom shares them, so one on each list of hosts is enough.
MOST_SHARED_NODES = 8
# Nor are they inferred if the jobs that count name this many in all, which would take over 1 GB.
MOST_NAMED = 3_000_000


class Host(NamedTuple):
    """One node. If it is in no partition, any job may use it."""

    cpus: int
    memory_mb: int
    gpus: int
    partitions: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Cluster:
    """The nodes, in the order in which Slurm fills them, and how we know of them."""

    hosts: list[Host]
    source: Literal["given", "inferred", "guessed"]

    @classmethod
    def given(cls, site: Site, jobs: pd.DataFrame) -> Self:
        """A node that is out of use now counts only if a job shows that it was in use then."""
        is_any_down = not all(node.is_in_use for node in site.nodes.values())
        lists = jobs["node_list"].unique() if is_any_down else []
        used = {name for text in lists for name in hosts_in(text) if name in site.nodes}
        hosts = (
            Host(
                node.kind.cpus,
                node.kind.memory_mb,
                sum(count for _, count in node.kind.gpus),
                frozenset(node.partitions),
            )
            for name, node in site.nodes.items()
            if (node.is_in_use or name in used) and (node.partitions or not site.partitions)
        )
        return cls(_small_first(hosts), "given")

    @classmethod
    def implied_by(cls, jobs: pd.DataFrame) -> Self:
        """The smallest nodes on which these jobs could have run as they did."""
        names_hosts = jobs["node_list"] != ""
        if names_hosts.mean() >= LEAST_NAMING and (named := _named_hosts(jobs[names_hosts])):
            return cls(_small_first(named), "inferred")
        groups = jobs.groupby("partition", observed=True)
        most = MOST_NODES // len(groups)
        hosts = (host for name, some in groups for host in _alike_hosts(str(name), some, most))
        return cls(_small_first(hosts), "guessed")

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """Three rows: each node's CPUs, memory and GPUs."""
        return np.array([host[:3] for host in self.hosts], np.int64).reshape(-1, 3).T.copy()

    def members(self, partition: str) -> NDArray[np.bool_]:
        """Whether each node is in it. A job with no partition may use any."""
        names = partition.split(",")
        return np.array(
            [
                not (partition and host.partitions) or not host.partitions.isdisjoint(names)
                for host in self.hosts
            ],
            bool,
        )

    def able(self, members: NDArray[np.bool_], cpus: int, mb: int, gpus: int) -> NDArray[np.bool_]:
        """Which of these nodes could hold that much, if they were empty."""
        sizes = self.sizes
        is_able: NDArray[np.bool_] = (sizes[0] >= cpus) & (sizes[1] >= mb) & (sizes[2] >= gpus)
        return members & is_able

    def could_run(self, jobs: pd.DataFrame) -> pd.Series:
        """Whether each job's partition has enough nodes of its size."""
        shape = ["partition", "cpus", "scheduled_mb", "gpus"]
        members = {name: self.members(name) for name in jobs["partition"].unique()}
        shapes = jobs.groupby(shape, observed=True, sort=False).ngroup()
        able = [
            np.count_nonzero(self.able(members[name], *size))
            for name, *size in jobs.loc[~shapes.duplicated(), shape].itertuples(index=False)
        ]
        return jobs["nodes"] <= np.array(able, int)[shapes]


def _small_first(hosts: Iterable[Host]) -> list[Host]:
    """Sites give large and GPU nodes a high Weight, to keep them for the jobs that need them."""
    return sorted(hosts, key=lambda host: (host.gpus, host.memory_mb))


def _named_hosts(jobs: pd.DataFrame) -> list[Host]:
    """Each host that a job names, with the most that it ever held at once. None if too many."""
    is_repeat = jobs.duplicated(["node_list", "partition", *HELD])
    jobs = jobs[~is_repeat | (jobs["nodes"] <= MOST_SHARED_NODES)]
    if jobs["nodes"].sum() > MOST_NAMED:
        return []
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    on_list = {}
    for text in jobs["node_list"].unique():
        on_list[text] = [numbers[name] for name in hosts_in(text)]
        if len(numbers) > MOST_NODES:  # as in a cloud, where each job gets a new host
            return []
    on_job = [on_list[text] for text in jobs["node_list"]]
    parts = jobs[["start", "end", "partition", *HELD]].iloc[
        np.repeat(np.arange(len(jobs)), list(map(len, on_job)))
    ]
    parts = parts.assign(host=[number for some in on_job for number in some])
    partitions: list[set[str]] = [set() for _ in numbers]
    for number, name in parts[["host", "partition"]].drop_duplicates().itertuples(index=False):
        partitions[number].update(filter(None, name.split(",")))
    most = _most_at_once(parts, parts["host"].to_numpy(), parts[HELD].to_numpy())
    return [
        Host(cpus, mb, gpus, frozenset(names))
        for (cpus, mb, gpus), names in zip(most.tolist(), partitions, strict=True)
    ]


def _alike_hosts(partition: str, jobs: pd.DataFrame, most_nodes: int) -> list[Host]:
    """Just enough equal nodes for the partition's busiest moment. `FullNodes` has this size too."""
    held, nodes = jobs[HELD].to_numpy(), jobs["nodes"].to_numpy()
    most = _most_at_once(jobs, np.zeros(len(jobs), int), held * nodes[:, None])[0]
    usual_mb = np.average(jobs["recorded_mb"], weights=jobs["end"] - jobs["start"] + 1e-9)
    memory_mb = math.ceil(max(REQUESTS_A_NODE * usual_mb, jobs["scheduled_mb"].max(), 1))
    memory_mb = max(memory_mb, math.ceil(most[1] / most_nodes))
    count = min(max(math.ceil(most[1] / memory_mb), nodes.max()), most_nodes)
    cpus, _, gpus = np.maximum(-(-most // count), held.max(0)).tolist()
    return [Host(cpus, memory_mb, gpus, frozenset(filter(None, partition.split(","))))] * count


def _most_at_once(jobs: pd.DataFrame, groups: NDArray[Any], held: NDArray[Any]) -> NDArray[Any]:
    """A row for each group, numbered from 0: the highest sum of each column of `held`."""
    moments, twice = np.concatenate([jobs["end"], jobs["start"]]), np.tile(groups, 2)
    order = np.lexsort((moments, twice))  # it is stable, so within a second the ends come first
    sums = np.concatenate([-held, held])[order].cumsum(0)
    most = np.maximum.reduceat(sums, np.searchsorted(twice[order], np.arange(groups.max() + 1)))
    np.maximum.at(most, groups, held)  # for a job that ended in the second that it started
    return most
