"""Reads the value of --dependency, for one job or for the whole queue."""

import re

from slurm_plugins.slurm import commands

# A bare id means afterany. For other kinds the job must have COMPLETED, or need not have ended.
_AFTER_ANY_END = re.compile(r"(?:^|[,?])(?:after(?:any|notok|burstbuffer):)?([0-9][0-9_*:]*)")


def jobs_that_may_fail(dependency: str) -> list[str]:
    """The jobs whose end it waits for, even if they are stopped. Each is as `12` or `12_3`."""
    lists = _AFTER_ANY_END.findall(dependency.lower())
    return [one.removesuffix("_*") for ids in lists for one in ids.split(":")]


def awaited_in_queue() -> set[str]:
    rows = commands.squeue_rows(["Dependency"], "--states=PENDING")
    return {one for row in rows for one in jobs_that_may_fail(row["Dependency"])}
