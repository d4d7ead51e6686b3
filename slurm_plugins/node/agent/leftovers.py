"""Saves the files that staged jobs leave unsaved, and trims the node's cache of inputs.

This runs as root, but opens no file of a user's: for that it starts a process as the user.
"""

import logging
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.errors import SfitError
from slurm_plugins.node import volumes
from slurm_plugins.node.agent import eviction
from slurm_plugins.node.agent.full_tiers import FullTiers
from slurm_plugins.node.spool import Spool, StagedAttempt, StagedJobNote
from slurm_plugins.node.users import as_user
from slurm_plugins.slurm import job_state
from staging import linux
from staging.errors import StagingError, cause
from staging.plan import MIB
from staging.tiers import WATCH_EVERY_S, Tier

log = logging.getLogger(__name__)

LOOK_EVERY_S, TRIM_EVERY_S = 0.5, 60
# How often to look for jobs that have ended without our epilog being run.
FIND_ENDED_EVERY_S = 600
SALVAGES_A_USER = 2
FIRST_RETRY_S, LONGEST_RETRY_S = 5, 1800
# A job whose files cannot be saved, as when over quota, stays COMPLETING for about this long.
GIVE_UP_AFTER_S = 600


@dataclass
class _Salvage:
    """The saving of one ended job's files: its running process, or when to try again."""

    note: StagedJobNote
    process: subprocess.Popen[bytes] | None = None
    due: float = 0
    pause_s: float = FIRST_RETRY_S


class Leftovers:
    """Runs `sfit-node salvage` for each staged job that has ended, until its files are saved."""

    def __init__(self, spool: Spool, tiers: Callable[[], tuple[str, ...]]) -> None:
        self._spool = spool
        self._tiers = tiers
        self._unsaved: list[str] = []
        self._salvages: dict[str, _Salvage] = {}
        self._complaints = defaultdict[str, Complaints](
            lambda: Complaints("a job's files are not saved yet")
        )
        self._trimmer = Chore("the cache was not trimmed", self._trim, TRIM_EVERY_S, rest_s=5)

    def start(self) -> None:
        Chore("running jobs were not checked", self._find_ended_jobs, FIND_ENDED_EVERY_S).start()
        Chore("a job's files are not saved yet", self._salvage, LOOK_EVERY_S).start()
        Chore("full tiers are not noticed", FullTiers(self._spool).look, WATCH_EVERY_S).start()
        self._trimmer.start()

    def _find_ended_jobs(self) -> None:
        notes = sorted(self._spool.running.iterdir())
        for has_ended in (_is_from_before_a_reboot, _is_no_longer_running):
            for path in notes:
                with suppress(FileNotFoundError):
                    if path.exists() and has_ended(path):
                        path.rename(self._spool.ended / path.name)

    def _salvage(self) -> None:
        """Each job gets its own process, so that one hung file system delays no other job."""
        unsaved = os.listdir(self._spool.written) + os.listdir(self._spool.completing)
        if unsaved != self._unsaved:
            self._unsaved = unsaved
            self._spool.on_post()  # the service must know soon, as dependent jobs wait for them
        for path in sorted(self._spool.ended.iterdir()):
            with self._complaints[path.name].caught():
                self._start_or_collect(path)

    def _start_or_collect(self, path: Path) -> None:
        if path.name not in self._salvages:
            self._salvages[path.name] = _Salvage(StagedJobNote.read(path))
        salvage = self._salvages[path.name]
        if salvage.process:
            self._collect(path, salvage, salvage.process.poll())
        elif time.monotonic() >= salvage.due and self._may_start(salvage.note.uid):
            note = salvage.note
            try:
                for point, image in self._volumes_of(path, note).items():
                    volumes.mount_again(point, image)
            except (OSError, StagingError):
                self._collect(path, salvage, 1)
                raise
            command = "salvage", f"job{path.name}", "\n".join(note.tiers)
            salvage.process = subprocess.Popen(**as_user(note.uid, note.gid, note.groups, *command))

    def _volumes_of(self, path: Path, note: StagedJobNote) -> dict[Path, Path | None]:
        return volumes.all_of(self._spool.volumes, note.tiers, f"job{path.name}")

    def _may_start(self, uid: int) -> bool:
        busy = [one for one in self._salvages.values() if one.process and one.note.uid == uid]
        return len(busy) < SALVAGES_A_USER

    def _collect(self, path: Path, salvage: _Salvage, status: int | None) -> None:
        attempt = StagedAttempt.of(f"job{path.name}")
        if status is not None:
            with suppress(OSError, StagingError):  # it is tried again, with or without the note
                for point, image in self._volumes_of(path, salvage.note).items():
                    volumes.shrink(point, image)
        if status == 0:
            self._spool.unsaved_marker(attempt).unlink(missing_ok=True)
            self._spool.completing_marker(attempt).unlink(missing_ok=True)
            (self._spool.full / path.name).unlink(missing_ok=True)
            path.unlink()
            del self._salvages[path.name], self._complaints[path.name]
            self._trimmer.wake()
        elif status is not None:
            log.warning("job %s is not saved yet; next try in %.0f s", path.name, salvage.pause_s)
            if salvage.pause_s > GIVE_UP_AFTER_S:  # the earlier pauses add up to this one
                self._spool.give_up(attempt)
            salvage.process, salvage.due = None, time.monotonic() + salvage.pause_s
            salvage.pause_s = min(2 * salvage.pause_s, LONGEST_RETRY_S)

    def _trim(self) -> None:
        for path in filter(os.path.isdir, self._tiers()):
            if freed := eviction.trim(Tier(Path(path))):
                log.info("evicted %.0f MB of idle inputs from %s", freed / MIB, path)
        self._look_after_volumes_with_no_note()

    def _look_after_volumes_with_no_note(self) -> None:
        """A reboot may empty the spool. Such a volume stays until its user has recovered it."""
        spool, failure = self._spool, None
        for point, image in sorted(volumes.all_of(spool.volumes, self._tiers()).items()):
            name = point.name.partition("+")[0].removeprefix("job")
            if not ((spool.running / name).exists() or (spool.ended / name).exists()):
                try:
                    volumes.mount_again(point, image)
                    eviction.trim(Tier(point))  # deletes the copies that hold nothing to save
                    volumes.shrink(point, image)
                except (OSError, StagingError) as error:
                    failure = StagingError(f"{image or point}: {cause(error)}")
        if failure:
            raise failure


def _is_from_before_a_reboot(path: Path) -> bool:
    with suppress(SfitError):  # a damaged note is reported once its job has ended
        return StagedJobNote.read(path).boot != linux.boot_id()
    return False


def _is_no_longer_running(path: Path) -> bool:
    attempt = StagedAttempt.of(f"job{path.name}")
    job = job_state.of(attempt.job_id)
    return not job or job.restarts > attempt.number or job.state in job_state.ENDED
