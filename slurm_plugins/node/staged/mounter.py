"""All that root does for a staged job.

It enters the task's mount namespace only to mount. There, a path may lead to the user's copy, so
root must not import, run or write anything by it.

It opens files with only the user's rights, so it also works on an export that squashes root.
It trusts no path that it is told: it checks the open descriptors that each mount is made with.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.node.spool import Spool, StagedAttempt, StagedJobNote
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.node.volumes import JobVolumes
from slurm_plugins.node_config import Staging
from slurm_plugins.slurm import job_state
from staging import linux, view
from staging.descriptors import path_to
from staging.errors import StagingError
from staging.plan import Directory
from staging.tiers import AREA_PREFIX
from staging.view import Mount

MOST_MOUNTS = 10_000


class Guard:
    """Checks each request of a staged job, such as a mount, and then carries it out as root."""

    def __init__(self, job: JobStart, settings: Staging, home: linux.Place) -> None:
        """Called in the task's mount namespace. Moves to `home`, which is slurmstepd's."""
        self._job, self._uid, self._gid, self._settings = job, job.uid, job.gid, settings
        if os.geteuid() == 0:
            os.setgroups(job.groups)
        self.view, self._home = linux.Place.here(), home
        self._go_home()
        self._roots = [Path(os.path.realpath(root)) for root in settings.roots]
        self._spool = Spool(settings.spool_dir)
        self._noted = self._spool.tiers_noted(job.job_id, job.uid)
        self._in_reach = self._spool.tiers_shared_with_agent()
        self._tiers = self._noted or [os.path.realpath(tier) for tier in self._in_reach or []]
        self._mounts, self._mount_count = view.Mounts(self._check, str(self._spool.anchor)), 0
        self._attempt: StagedAttempt | None = None
        self._volumes: JobVolumes | None = None
        self._has_extended, self._began, self._repaid_minutes = False, time.monotonic(), 0
        self.allows_setuid = self.is_step = False
        self.saved: StagedAttempt | None = None

    def reason_not_to_stage(self) -> str | None:
        """A job that is already staged here stays so, even while the agent restarts."""
        if self._noted:
            return None
        if not self._settings.is_on:
            return "this node has no roots or no tiers under [staging] in slurmfit.toml"
        return "sfit-node agent is not running on this node" if self._in_reach is None else None

    def decide_on_setuid(self, directories: list[Directory]) -> None:
        """Allows setuid programs only if the user owns every staged directory.

        The user controls what a copy holds. Mounted over someone else's directory, that could fool
        a setuid program that reads there. In their own, they could have put anything anyway.
        """
        with self.as_user():
            paths = [one.path for one in directories if self._allows(one.path)]
            owners = {os.stat(path).st_uid for path in paths if os.path.exists(path)}
        self.allows_setuid = owners <= {self._uid}

    def as_user(self) -> AbstractContextManager[None]:
        return linux.acting_as(self._uid, self._gid, linux.CAP_SYS_ADMIN)

    def begin(self, run: str) -> dict[str, object]:
        try:
            attempt = StagedAttempt.of(run)
        except SfitError as error:
            raise StagingError(str(error)) from None
        if attempt.job_id != self._job.job_id:
            raise StagingError(f"{run} is not this job")
        if self._attempt:  # each note takes room in root's spool
            raise StagingError("this task has begun already")
        self._attempt = attempt
        self._spool.note(
            attempt, StagedJobNote(self._uid, self._gid, self._job.groups, self._tiers)
        )
        return {"tiers": self._tiers}

    def reserve(self, tier: str, size: int) -> str | None:
        if not self._attempt or tier not in self._tiers:
            raise StagingError(f"{tier} is not one of this job's tiers")
        self._volumes = self._volumes or JobVolumes(
            self._spool.volumes, self._attempt.run, self._uid, self.view, self.as_user
        )
        return self._volumes.reserve(tier, size)

    def release(self, tier: str) -> None:
        if self._volumes:
            self._volumes.release(tier)

    def mount(self, mounts: list[list[object]]) -> list[str]:
        self._mount_count += len(mounts)
        if self._mount_count > MOST_MOUNTS:
            raise StagingError("too many mounts")
        wanted = [
            Mount(str(a), str(b), bool(c), bool(d), str(e), bool(f)) for a, b, c, d, e, f in mounts
        ]
        if self._attempt and any(mount.is_written for mount in wanted):
            whose = {"uid": self._uid, "job_id": self._name(), "job_name": self._job.job_name}
            whose |= {"ticket": self._job.ticket} if self._job.ticket else {}
            (draft := self._spool.folder / f"draft-{os.getpid()}").touch(0o600)
            draft.write_text(json.dumps(whose))
            draft.replace(self._spool.unsaved_marker(self._attempt))
        with self._in_view():
            return self._mounts.mount(wanted)

    def _name(self) -> str:
        """Slurm does not tell a step's plugins which array it is in."""
        with suppress(SfitError):
            if self.is_step and (found := job_state.of(self._job.job_id)):
                return found.name
        return self._job.name

    def unmount(self, target: str) -> None:
        with self._in_view():
            self._mounts.unmount(str(target))

    def note_rename(self, old: str, new: str) -> None:
        self._mounts.note_rename(str(old), str(new))

    def note_saved(self) -> None:
        if self._attempt:
            with suppress(FileNotFoundError):
                self._spool.unsaved_marker(self._attempt).unlink()
                self.saved = self._attempt

    def extend(self) -> None:
        """Raises the time limit for the final save. Only once, as we cannot tell how it is used."""
        if self._settings.flush_minutes and not self._has_extended:
            self._has_extended = True
            self._add_minutes(self._settings.flush_minutes)

    def repay(self, most_s: float) -> int:
        """Adds the time since the job's start to its limit. Returns all the minutes added so far.

        Only our own worker may ask for this, since the job's user cannot control that process.
        """
        minutes = math.ceil(min(time.monotonic() - self._began, most_s) / 60)
        if minutes > self._repaid_minutes:
            self._add_minutes(minutes - self._repaid_minutes)
            self._repaid_minutes = minutes
        return self._repaid_minutes

    def _add_minutes(self, minutes: int) -> None:
        try:
            job_state.extend_time_limit(self._job.job_id, minutes)
        except SfitError as error:
            raise StagingError(str(error)) from None

    @contextmanager
    def _in_view(self) -> Iterator[None]:
        try:
            self.view.enter()
            with self.as_user():
                yield
        finally:
            self._go_home()

    def _go_home(self) -> None:
        try:
            self._home.enter()
        except OSError:
            os._exit(1)

    def _check(self, mount: Mount, source: int, target: int) -> None:
        source_path, target_path = (Path(os.readlink(path_to(one))) for one in (source, target))
        if not self._allows(target_path) or not _is_at(target, target_path):
            raise StagingError(f"{target_path} is not below a root that the admin lists")
        if self.allows_setuid and os.fstat(target).st_uid != self._uid:
            raise StagingError(f"{target_path} is no longer yours")
        if not mount.is_copy:
            if source_path != target_path or not mount.source == mount.target == str(target_path):
                raise StagingError(f"{source_path} can be shown only at its own path")
            return
        volumes = self._volumes.mounted.values() if self._volumes else ()
        areas = [Path(tier, f"{AREA_PREFIX}{self._uid}") for tier in (*self._tiers, *volumes)]
        is_in_area = any(area in source_path.parents for area in areas)
        if (
            not is_in_area
            or not _is_at(source, source_path)
            or os.fstat(source).st_uid != self._uid
        ):
            raise StagingError(f"{source_path} is not a copy of yours on one of this node's tiers")

    def _allows(self, path: Path) -> bool:
        return any(root in path.parents for root in self._roots)


def _is_at(descriptor: int, path: Path) -> bool:
    """A descriptor that came through /proc may belong to a tree in which its path means nothing."""
    return os.path.samestat(os.fstat(descriptor), os.lstat(path))
