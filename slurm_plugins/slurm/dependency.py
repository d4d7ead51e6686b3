"""Reads the value of --dependency."""

import re

SINGLETON = "singleton"
# Not Slurm's. The SPANK plugin adds the first if `scontrol update` has changed the job's
# dependency, and the second if slurmctld did not say in time whether it has.
UPDATED, UNCHECKED = "updated", "unchecked"
LONGEST_ID = len("4294967295_4294967295")
# A bare id means afterany. For other kinds the job must have COMPLETED, or need not have ended.
_AFTER_ANY_END = re.compile(r"(?:^|[,?])(?:after(?:any|notok|burstbuffer):)?([1-9][0-9_:]*)")
_SEVERAL_TASKS = re.compile(r"_(?:\*|\[[^][]*\])")


def jobs_that_may_fail(dependency: str) -> list[str]:
    """The jobs whose end it waits for, even if they are stopped. Each is as `12` or `12_3`."""
    lists = _AFTER_ANY_END.findall(_SEVERAL_TASKS.sub("", dependency.lower()))
    return [one for ids in lists for one in ids.split(":") if len(one) <= LONGEST_ID]


def is_singleton(dependency: str) -> bool:
    return SINGLETON in dependency.lower()
