"""All that root does for a staged job.

It enters the task's mount namespace only to mount. There, a path may lead to the user's copy, so
root must not import, run or write anything by it.

It opens files with the user's rights alone, which also gets it through on an export that squashes
root. It trusts nothing that it is told: a mount is judged by the descriptors that it is made with.
"""

import os
import socket
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.node import settings
from slurm_plugins.node.spool import Attempt, Note, Spool
from slurm_plugins.node.wishes import Wishes, merged
from staging import linux, view
from staging.descriptors import path_to
from staging.errors import StagingError, cause
from staging.tiers import AREA_PREFIX
from staging.view import Mount

LINK = 3
# To the SPANK plugin, which must act on the second before any code runs as the user.
READY, READY_WITHOUT_SETUID, REFUSED = b"R", b"N", b"E"
# Refused, and the job has staged nothing on this node, so a task misses nothing by going on.
NOT_HERE = b"U"
MOST_MOUNTS = 1000
FORBIDDEN = "an override of the admin's forbids it"


def run(job_id: str, uid: str, gid: str, groups: str, workdir: str, asked: str, added: str) -> int:
    link = socket.socket(fileno=LINK)
    link.set_inheritable(False)
    try:
        guard = Guard(int(job_id), int(uid), int(gid), [int(one) for one in groups.split()])
        if why := FORBIDDEN if Wishes.parse(added).forbidden else guard.reason_not_to_stage():
            link.send(NOT_HERE + why.encode())
            return 0
        guard.decide_on_setuid(Wishes.parse(asked), Wishes.parse(added), workdir)
    except (SfitError, OSError) as error:
        link.send(REFUSED + os.fsencode(cause(error)))
        return 0
    link.send(READY if guard.allows_setuid else READY_WITHOUT_SETUID)
    view.serve(link, {"begin": guard.begin, "mount": guard.mount, "extend": guard.extend})
    return 0


class Guard:
    def __init__(self, job_id: int, uid: int, gid: int, groups: list[int]) -> None:
        self._job_id, self._uid, self._gid, self._groups = job_id, uid, gid, groups
        self._settings = settings.load(None).staging
        self._roots = [Path(os.path.realpath(root)) for root in self._settings.roots]
        self._spool = Spool(self._settings.spool_dir)
        self._noted = self._spool.tiers_noted(job_id, uid)
        self._in_reach = self._spool.tiers_in_reach()
        self._tiers = self._noted or [os.path.realpath(tier) for tier in self._in_reach or []]
        self._mounts = 0
        self._attempt: Attempt | None = None
        self._has_extended = False
        self.allows_setuid = False
        if os.geteuid() == 0:
            os.setgroups(groups)
        self._view = linux.Place()
        linux.unshare(linux.CLONE_NEWNS)
        self._home = linux.Place()

    def reason_not_to_stage(self) -> str | None:
        """A job that is staged already goes on, as through a restart of the agent."""
        if self._noted:
            return None
        if not self._settings.roots or not self._settings.tiers:
            return "this node has no roots or no tiers under [staging] in slurmfit.toml"
        return "sfit-node agent is not running on this node" if self._in_reach is None else None

    def decide_on_setuid(self, asked: Wishes, added: Wishes, workdir: str) -> None:
        """The user chooses what a copy holds. Over someone else's directory, that could fool a
        setuid program that reads there. In their own they could have put anything anyway.
        """
        with linux.mounting_as(self._uid, self._gid):
            paths = [one.path for one in merged(asked, added, workdir) if self._allows(one.path)]
            owners = {os.stat(path).st_uid for path in paths if os.path.exists(path)}
        self.allows_setuid = owners <= {self._uid}

    def begin(self, run: str) -> dict[str, object]:
        try:
            attempt = Attempt.of(run)
        except SfitError as error:
            raise StagingError(str(error)) from None
        if attempt.job_id != self._job_id:
            raise StagingError(f"{run} is not this job")
        if self._attempt:  # each note takes room in root's spool
            raise StagingError("this task has begun already")
        self._attempt = attempt
        self._spool.note(attempt, Note(self._uid, self._gid, self._groups, self._tiers))
        return {"tiers": self._tiers, "pid": os.getpid()}

    def mount(self, mounts: list[list[object]]) -> None:
        self._mounts += len(mounts)
        if self._mounts > MOST_MOUNTS:
            raise StagingError("too many mounts")
        wanted = [Mount(str(a), str(b), bool(c), bool(d)) for a, b, c, d in mounts]
        if self._attempt and any(mount.is_written for mount in wanted):
            self._spool.witness(self._attempt).touch()
        try:
            self._view.enter()
            with linux.mounting_as(self._uid, self._gid):
                view.mount_all(wanted, self._check, str(self._spool.anchor))
        finally:
            self._go_home()

    def extend(self) -> None:
        """Once: it is for the final flush, but we cannot tell what the time is used for."""
        from slurm_plugins.slurm import standing

        if self._settings.flush_minutes and not self._has_extended:
            self._has_extended = True
            try:
                standing.extend_time_limit(self._job_id, self._settings.flush_minutes)
            except SfitError as error:
                raise StagingError(str(error)) from None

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
        areas = [Path(tier, f"{AREA_PREFIX}{self._uid}") for tier in self._tiers]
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
