"""Asks accounting for all the jobs of some days, a day at a time, to spare slurmdbd's memory."""

from collections.abc import Callable, Iterator

from slurm_plugins.slurm.accounting import live
from slurm_plugins.slurm.accounting.attempt import Attempt

DAY_S = 86_400


def attempts_of_days(
    days: int, now: int, progress: Callable[[int, int], None]
) -> Iterator[Attempt]:
    """Those that are running, and then those that ended, which may include some of the same."""
    running = live.attempts_in(live.sacct_rows(live.COLUMNS, "--state=RUNNING,SUSPENDED"))
    yield from (attempt for attempt in running if not attempt.is_holder)
    for day in range(days):
        since = now - (days - day) * DAY_S
        yield from live.ended_attempts(since + 1, since + DAY_S)
        progress(day + 1, days)
