"""Picks the past jobs that can be run again, and the cluster to run them on."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from slurm_plugins.simulation.arrivals import ready_times, turnaround_s
from slurm_plugins.simulation.cluster import Cluster
from slurm_plugins.slurm.site import Site


@dataclass(frozen=True)
class Submissions:
    """What both simulations start from."""

    jobs: pd.DataFrame
    """Rows of the workload's table, in order of priority, with the time when each was `ready`."""
    cluster: Cluster
    turnaround_s: float
    left_out: dict[str, int]
    """By partition, the jobs that ran, but that these nodes could not run."""

    @classmethod
    def of(cls, table: pd.DataFrame, site: Site | None) -> Self:
        jobs = table[table["ran"]].sort_values(["start", "submit"])
        cluster = Cluster.given(site, jobs) if site else Cluster.implied_by(jobs)
        if not cluster.sizes[2].any():
            jobs = jobs.assign(gpus=0)
        fits = cluster.could_run(jobs)
        left_out = jobs.loc[~fits, "partition"].value_counts()
        jobs = jobs[fits]
        jobs = jobs.assign(ready=ready_times(jobs, cluster))
        return cls(jobs, cluster, turnaround_s(jobs), left_out[left_out > 0].to_dict())
