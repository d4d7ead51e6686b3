"""Works out from the record when each job could first have started, and how quick Slurm was.

A job also waits for its dependencies, a hold, an array's throttle or its user's limits. Accounting
does not say so, and no saving of memory would end such a wait. But it shows: the job goes on
waiting while its partition has plenty of room.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slurm_plugins.simulation.cluster import HELD, Cluster

# A partition has plenty of room for a job while less than this share of its nodes can be too full.
ROOMY_BELOW = 0.75
# Each wait is looked at in this many places, and each time also this many seconds before: nodes
# are often empty for a moment between two jobs.
LOOKS, LOOKS_BACK_S = 8, (0, 5, 60)
# A job that starts longer than this after another ended did not wait for that one.
LONGEST_TURNAROUND_S = 60


def ready_times(jobs: pd.DataFrame, cluster: Cluster) -> NDArray[np.float64]:
    """Each job's submit time, or the last moment at which it waited beside plenty of room."""
    names, codes = jobs["partition"].cat.categories, jobs["partition"].cat.codes.to_numpy()
    members = np.array([cluster.members(name) for name in names])
    submit, start, end = (jobs[name].to_numpy(float) for name in ("submit", "start", "end"))
    held, nodes = jobs[HELD].to_numpy(), jobs["nodes"].to_numpy()
    ready: NDArray[np.float64] = submit.copy()
    for code in np.unique(codes[start > submit]):
        # The jobs of a partition that overlaps this one are taken to be spread over all its nodes.
        overlap = (members & members[code]).sum(1) / np.maximum(members.sum(1), 1)
        spread = overlap[codes] * nodes
        near = spread > 0
        amounts = np.column_stack([held[near] * spread[near, None], spread[near]])
        usage = _Usage(start[near], end[near], amounts, cluster.sizes[:, members[code]])
        rows = np.flatnonzero((codes == code) & (start > submit))
        for look in range(LOOKS, 0, -1):
            moments = submit[rows] + (start[rows] - submit[rows]) * look / LOOKS
            roomy = rows
            for back_s in LOOKS_BACK_S:
                earlier = np.maximum(moments - back_s, submit[roomy])
                has_room = usage.has_room(earlier, held[roomy], nodes[roomy])
                roomy, moments = roomy[has_room], moments[has_room]
            ready[roomy] = moments
            rows = np.setdiff1d(rows, roomy, assume_unique=True)
    return ready


def turnaround_s(jobs: pd.DataFrame) -> float:
    """The mean time from one job's end to the start of a job that was waiting then."""
    ends, start = np.sort(np.append(jobs["end"], -np.inf)), jobs["start"].to_numpy()
    last_end = ends[np.searchsorted(ends, start, "right") - 1]
    gaps = start - last_end
    gaps = gaps[(jobs["ready"].to_numpy() < last_end) & (gaps <= LONGEST_TURNAROUND_S)]
    return float(gaps.mean()) if len(gaps) else 0.0


class _Usage:
    """The CPUs, memory, GPUs and number of jobs on some nodes, over the recorded time."""

    def __init__(
        self, start: NDArray[Any], end: NDArray[Any], amounts: NDArray[Any], sizes: NDArray[Any]
    ) -> None:
        moments = np.concatenate([[-np.inf], start, end])
        order = np.argsort(moments)
        self._moments = moments[order]
        self._sums = np.concatenate([np.zeros((1, 4)), amounts, -amounts])[order].cumsum(0)
        self._sizes = np.sort(sizes, 1)

    def has_room(
        self, moments: NDArray[Any], needs: NDArray[Any], nodes: NDArray[Any]
    ) -> NDArray[np.bool_]:
        """For each job, whether too little was in use to keep it off most of the nodes."""
        used = self._sums[np.searchsorted(self._moments, moments, "right") - 1]
        fills_a_node = np.maximum(self._sizes.mean(1) - needs + 1, 1)
        too_full = np.minimum((used[:, :3] / fills_a_node * (needs > 0)).max(1), used[:, 3])
        too_small = np.max([np.searchsorted(self._sizes[n], needs[:, n]) for n in range(3)], 0)
        spare = self._sizes.shape[1] - too_small - nodes + 1
        has_room: NDArray[np.bool_] = too_full < ROOMY_BELOW * spare
        return has_room
