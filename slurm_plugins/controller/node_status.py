"""Which nodes cannot take a cut job, or cannot let one grow, by their agents' last status.

If an agent stops reporting, its last status is used, since the plugin works without the agent.
"""

import time
from collections.abc import Callable, Mapping

from slurm_plugins.slurm.site import Site
from slurm_plugins.store.peak_reports import NodeStatus

# An idle agent reports once a minute.
SILENT_AFTER_S = 300

NEVER_HEARD = "no agent has reported from it; start sfit-node agent there"
EARLIER_RELEASE = "it runs an earlier release; upgrade slurmfit there, and restart its agent"
KILLS_AT_BOOKING = "OverMemoryKill ends a job that uses more than it has booked"
SUSPENDS_JOBS = (
    "with PreemptMode=GANG, a job could wait for the memory of one that it has suspended"
)


def unguarded(site: Site, heard: Mapping[str, NodeStatus], trust_nodes: bool) -> dict[str, str]:
    """The nodes on which no cut is safe, and why."""
    unheard = "" if trust_nodes else f"{NEVER_HEARD}, or set trust_nodes"
    return _reasons(site, lambda name: _trouble(heard[name]) if name in heard else unheard)


def no_growth(site: Site, heard: Mapping[str, NodeStatus]) -> dict[str, str]:
    """The nodes on which a cut job cannot grow, and why."""
    return _reasons(site, lambda name: _why_no_growth(site, heard.get(name)))


def has_changed(before: NodeStatus | None, after: NodeStatus) -> bool:
    """Whether a node's new status could change either list. Most statuses only count its jobs."""
    return before is None or _fitness(before) != _fitness(after)


def _fitness(status: NodeStatus) -> tuple[str, str | None]:
    return status.trouble, status.growth.probe if status.growth else None


def _trouble(status: NodeStatus) -> str:
    """The plugin of a release without growth would kill a job that is meant to grow."""
    return status.trouble or ("" if status.growth else EARLIER_RELEASE)


def _why_no_growth(site: Site, status: NodeStatus | None) -> str:
    if site.polls_memory:
        return KILLS_AT_BOOKING
    if site.suspends_jobs:
        return SUSPENDS_JOBS
    if status is None:
        return NEVER_HEARD
    probe = status.growth.probe if status.growth and site.enforces_memory else ""
    return _trouble(status) or probe


def _reasons(site: Site, why: Callable[[str], str]) -> dict[str, str]:
    in_use = (name for name, node in site.nodes.items() if node.is_in_use)
    return {name: reason for name in in_use if (reason := why(name))}


def live(heard: Mapping[str, NodeStatus]) -> set[str]:
    """The nodes whose agents still report."""
    since = time.time() - SILENT_AFTER_S
    return {node for node, status in heard.items() if status.time > since}
