"""The limits of QOSs and associations on memory, time and GPUs.

Slurm checks them after our cut, and never again for a job whose memory an admin has set. So a
rescue or a re-size must not become a way round them.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from slurm_plugins.slurm import commands

COLUMNS = "MaxWall,MaxTRESMins,GrpTRESMins,GrpTRESRunMins,MaxTRESPerNode,MaxTRES,GrpTRES"


@dataclass(frozen=True, slots=True)
class Limit:
    """The limits of one QOS or association. Infinity means no limit."""

    node_mb: float = math.inf
    job_mb: float = math.inf
    shared_mb: float = math.inf
    """Over all the running jobs of a user, an account or a QOS."""
    minutes: float = math.inf
    counts_minutes: bool = False
    """Some limit counts a resource's minutes, so a longer time limit could exceed it."""
    gres: frozenset[str] = frozenset()
    """The generic resources that have any limit, such as `gpu` and `gpu:a100`."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The limits of all the cluster's QOSs and associations."""

    by_qos: Mapping[str, Limit] = field(default_factory=dict)
    by_association: Mapping[tuple[str, str], Limit] = field(default_factory=dict)
    """By account and user, with the limits of the accounts above folded in."""

    def tightest(self, user: str, account: str, qos_names: Iterable[str | None]) -> Limit:
        """Where Slurm lets one limit override another, this takes the lower of the two."""
        limits = [self.by_qos.get(name.lower(), Limit()) for name in qos_names if name]
        return _lowest([*limits, self.by_association.get((account.lower(), user), Limit())])


def read_limits(cluster: str) -> Limits:
    qos_columns = f"Name,{COLUMNS},MaxTRESPerUser,MaxTRESPerAccount"
    by_qos = {name: _limit(*cells) for name, *cells in _show("qos", f"format={qos_columns}")}
    own: dict[tuple[str, str], Limit] = {}
    parents = {}
    columns = f"Account,User,ParentName,{COLUMNS}"
    for account, user, parent, *cells in _show("assoc", f"cluster={cluster}", f"format={columns}"):
        # A user has one association a partition.
        own[account, user] = _lowest([_limit(*cells), own.get((account, user), Limit())])
        if parent:
            parents[account] = parent

    def inherited(account: str) -> list[Limit]:
        above = inherited(parents[account]) if account in parents else []
        return [own.get((account, ""), Limit()), *above]

    return Limits(by_qos, {key: _lowest([limit, *inherited(key[0])]) for key, limit in own.items()})


def _show(*query: str) -> list[list[str]]:
    output = commands.run("sacctmgr", "--noheader", "--parsable2", "show", *query)
    return [line.split("|") for line in output.splitlines()]


def _limit(wall: str, *cells: str) -> Limit:
    of_minutes, (node, job, *shared) = cells[:3], cells[3:]
    return Limit(
        node_mb=_memory_mb(node),
        job_mb=_memory_mb(job),
        shared_mb=min(map(_memory_mb, shared)),
        minutes=commands.minutes(wall),
        counts_minutes=any(of_minutes),
        gres=frozenset(re.findall(r"gres/([^=,]+)", ",".join(cells))),
    )


def _memory_mb(tres: str) -> float:
    found = re.search(r"(?:^|,)mem=([^,]+)", tres)
    return commands.megabytes(found[1]) if found else math.inf


def _lowest(limits: list[Limit]) -> Limit:
    return Limit(
        min(limit.node_mb for limit in limits),
        min(limit.job_mb for limit in limits),
        min(limit.shared_mb for limit in limits),
        min(limit.minutes for limit in limits),
        any(limit.counts_minutes for limit in limits),
        frozenset().union(*(limit.gres for limit in limits)),
    )
