"""Replays invented jobs with chosen bookings, so that no predictor is needed."""

from dataclasses import replace

import pandas as pd

from predictor import Job, Settings
from slurm_plugins.policy.past_submission import DefaultRules
from slurm_plugins.report.replay import report_on
from slurm_plugins.report.workload import Workload
from slurm_plugins.simulation.bookings import with_bookings
from slurm_plugins.simulation.queue import simulate
from slurm_plugins.simulation.submissions import Submissions
from slurm_plugins.slurm.accounting import Attempt, Remarks
from slurm_plugins.slurm.site import Node, NodeKind, Partition, Site

T0, HOUR_S, GB = 1_699_999_200, 3600, 1024


def job(number=0, at=None, hours=1, sent=None, line="", hosts="", **changes):
    """It asks for 8 GB and uses 2. Times are in hours, and it starts at its number by default."""
    at = number if at is None else at
    start, submit = (T0 + round(HOUR_S * hour) for hour in (at, at if sent is None else sent))
    usual = Job(
        job_id=str(number), submit=submit, start=start, end=start + round(hours * HOUR_S),
        user="ann", name="run", partition="main", cpus=1, req_mem_mb=8 * GB, peak_mem_mb=2 * GB,
        time_limit_s=round(hours * HOUR_S), state="COMPLETED",
    )  # fmt: skip
    is_batch = not line.startswith("srun")
    return Attempt(
        job=replace(usual, **changes), submit_line=line, node_list=hosts, is_batch=is_batch
    )


def site(*nodes, **settings):
    """Each node is its CPUs, GB and GPUs, and then its partitions if it is not just in `main`."""
    by_name, partitions = {}, {}
    for number, (cpus, gb, gpus, *names) in enumerate(nodes):
        kind = NodeKind(gb * GB, cpus, gpus=frozenset({("", gpus)}))
        by_name[f"n{number}"] = Node(kind, tuple(names or ["main"]))
        for name in names or ["main"]:
            counts = partitions.setdefault(name, Partition({})).nodes
            counts[kind] = counts.get(kind, 0) + 1
    return Site(partitions, nodes=by_name, **settings)


def workload_of(attempts, on=None):
    return Workload.of("jobs.txt", attempts, Remarks(), DefaultRules(on))


def _sizes(workload, sizes):
    sizes = sizes if isinstance(sizes, list) else [sizes] * len(workload.jobs)
    return pd.Series(sizes, dtype=float).where(workload.table["reason"] == "")


def report_of(attempts, sizes=None, on=None):
    """`sizes` is one booking for all the jobs, or a list."""
    workload = workload_of(attempts, on)
    decided = pd.DataFrame({"size_mb": _sizes(workload, sizes), "source": "history"})
    return report_on(workload, Submissions.of(workload.table, on), decided, Settings(), "submit")


def outcome_of(attempts, on, sizes=None, at="submit"):
    """Every job is ready as it is submitted, whatever its recorded start says."""
    workload = workload_of(attempts, on)
    submissions = Submissions.of(workload.table, on)
    jobs = submissions.jobs.assign(ready=submissions.jobs["submit"])
    jobs = with_bookings(jobs, _sizes(workload, sizes), at)
    return simulate(jobs, submissions.cluster, 0, with_bookings=True)


def hours_waited(*arguments, **options):
    return (
        (outcome_of(*arguments, **options).jobs["wait_s"].sort_index() / HOUR_S).round(2).tolist()
    )
