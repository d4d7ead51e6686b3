"""Reads the value of --dependency."""

import re

# A bare id means afterany. For other kinds the job must have COMPLETED, or need not have ended.
_AFTER_ANY_END = re.compile(r"(?:^|[,?])(?:after(?:any|notok|burstbuffer):)?([0-9][0-9_:]*)")


def jobs_that_may_fail(dependency: str) -> list[str]:
    """The jobs whose end it waits for, even if they are stopped. Each is as `12` or `12_3`."""
    lists = _AFTER_ANY_END.findall(dependency.lower())
    return [one for ids in lists for one in ids.split(":")]
