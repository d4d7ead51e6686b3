"""Notes the jobs that wrote to a full tier on one of their other nodes.

No process of the job's stays there to look. So when a tier fills, each such job gets a note, and a
process of its user's watches its copies. The note is removed only if they did not change.
"""

import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from slurm_plugins.node.spool import Spool, StagedAttempt
from slurm_plugins.node.users import as_user
from staging.journal import Journal
from staging.plan import Role
from staging.tiers import WATCH_EVERY_S, Tier


class FullTiers:
    """Runs `sfit-node unchanged` for each job and full tier, until the tier has room again."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._looked_ns = 0
        """A tier that is full when the agent starts may have been so at any time."""
        self._watches: dict[tuple[StagedAttempt, str], subprocess.Popen[bytes]] = {}

    def look(self) -> None:
        before_ns, self._looked_ns = self._looked_ns, time.time_ns()
        jobs = self._spool.writing_with_no_script_here()
        tiers = {tier for note in jobs.values() for tier in note.tiers if _is_full(tier)}
        full = {
            (one, tier) for one, note in jobs.items() for tier in tiers.intersection(note.tiers)
        }
        for key, watch in list(self._watches.items()):
            assert watch.stdin
            if key not in full:
                watch.stdin.close()
            if watch.stdin.closed and key in full:  # it has filled again
                watch.kill()
            if watch.stdin.closed and watch.poll() is not None:
                del self._watches[key]
                if watch.returncode == 0 and key not in full and key[0] in jobs:
                    self._spool.forget_full(*key)
        since_ns = {key: self._spool.note_full(*key, before_ns) for key in full - {*self._watches}}
        for (attempt, tier), time_ns in since_ns.items():
            note = jobs[attempt]
            command = "unchanged", attempt.run, tier, str(time_ns)
            options = as_user(note.uid, note.gid, note.groups, *command)
            options["stdin"] = subprocess.PIPE
            self._watches[attempt, tier] = subprocess.Popen(**options)


def _is_full(tier: str) -> bool:
    with suppress(OSError):
        return Tier(Path(tier)).is_full()
    return False


def stays_unchanged(run: str, tier: str, since_ns: str) -> int:
    """`sfit-node unchanged`, as the user. 0 if no copy has changed when its stdin is closed."""
    from staging.tier_watch import has_changed  # the agent itself need not load it

    while True:
        is_over = select.select([sys.stdin], [], [], WATCH_EVERY_S)[0]
        for journal in (one for one in Journal.all_on(Tier(Path(tier))) if one.run == run):
            is_written = journal.header and journal.header.role is not Role.IN
            if is_written and has_changed(journal, int(since_ns)):
                return 1
        if is_over:
            return 0
