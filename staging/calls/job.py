"""A job's processes as the listener sees them, and what they use."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from staging import linux, processes
from staging.calls.numbers import start_of
from staging.calls.requests import JobDirectory, owner_of
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.listing import scan

# These fail if a folder that they are in gets another inode.
WALKERS = ("find", "tar", "rm", "grep", "du", "chmod", "chown", "chgrp")


class Job:
    """The processes in our mount namespace, the job's tasks, and their children."""

    def __init__(self, uid: int, besides: list[int]) -> None:
        """`besides` are our own processes in the view."""
        self.uid, self._besides = uid, {os.getpid(), *besides}
        self._view = processes.mount_namespace(os.getpid())
        self._tasks: set[int] = set()

    def add_task(self, pid: int, *, is_ours: bool) -> None:
        (self._besides if is_ours else self._tasks).add(pid)

    def pids(self) -> list[int]:
        self._tasks = {pid for pid in self._tasks if os.path.exists(f"/proc/{pid}")}
        in_view = [p for p in processes.all_pids() if processes.mount_namespace(p) == self._view]
        members = processes.with_descendants(self._tasks.union(in_view) - self._besides)
        return [
            pid for pid in members if pid not in self._besides and processes.mount_namespace(pid)
        ]

    def pausable(self) -> list[int]:
        job = self.pids()
        for pid in job:
            with suppress(FileNotFoundError):
                if not self.is_users(pid):
                    raise StagingError("a setuid program is running")
        return job

    def may_ask(self, thread: int) -> bool:
        """Nothing is done for a setuid program, or in a container."""
        return self.is_users(thread) and processes.mount_namespace(thread) == self._view

    def is_users(self, thread: int) -> bool:
        return os.stat(f"/proc/{thread}/cwd", follow_symlinks=False).st_uid == self.uid

    def as_the_user(self) -> AbstractContextManager[None]:
        """Drops our capabilities, as a path could lead through another user's /proc/PID.

        They are kept for root's jobs, whose /proc/PID cannot be read without them.
        """
        return linux.with_only() if self.uid else nullcontext()

    def staged_path(
        self, thread: int, descriptor: int, places: Sequence[JobDirectory]
    ) -> tuple[JobDirectory, str] | None:
        """The copy that holds a thread's open file, and the file's path outside any container."""
        path = os.readlink(start_of(thread, descriptor)) if self.may_ask(thread) else ""
        if not path and self.is_users(thread):
            theirs, tops = processes.path_on_device(thread, descriptor), {p.path for p in places}
            for shown, at in processes.mounts_of(os.getpid()).values():
                if at in tops and theirs.is_relative_to(shown):
                    path = str(at / theirs.relative_to(shown))
        owner = owner_of(f"{path}/", places)
        return (owner, path) if owner and not owner.leaves_shared(path) else None

    def has_containers(self) -> bool:
        """Whether the job runs a container, whose own mounts would not follow our changes."""
        return any(processes.mount_namespace(p) not in (self._view, None) for p in self.pids())

    def is_in(self, place: JobDirectory) -> bool:
        """Whether a process has its working directory there."""
        return any(processes.works_in(pid, place.path) for pid in self.pids())

    def is_watched(self, place: JobDirectory) -> bool:
        """Whether a program such as `tail -f` waits for changes to the copy, and would get none."""
        if not (watched := {one for pid in self.pids() for one in processes.watched_inodes(pid)}):
            return False
        with opened(place.path, DIRECTORY) as top:
            return any(entry.inode in watched for entry in scan(top, 1).values())

    def has_files_open(self, place: JobDirectory) -> bool:
        """Whether it could change the copy with no call that we hold. A container may."""
        inside = [p for p in self.paths_in_use() if place.holds(p) and not place.leaves_shared(p)]
        with self.as_the_user():
            is_open = not all(map(os.path.isdir, inside))
        return is_open or self.has_containers()

    def has_folders_open(self, top: str, programs: Sequence[str] = ()) -> bool:
        for pid in self.pids():
            for link in Path(f"/proc/{pid}/fd").glob("*"):
                with suppress(OSError):
                    is_open = f"{os.readlink(link)}/".startswith(f"{top}/") and link.is_dir()
                    if is_open and (not programs or processes.program_of(pid) in programs):
                        return True
        return False

    def would_notice_a_switch(self, top: str) -> bool:
        """At any moment. cp skips a file whose inode changes between its stat and its open."""
        is_copying = any(processes.program_of(pid) == "cp" for pid in self.pids())
        return is_copying or self.has_folders_open(top) or self.has_containers()

    def uses(self, top: str, but: Sequence[str] = ()) -> bool:
        return any(f"{path}/".startswith(f"{top}/") for path in self.paths_in_use().difference(but))

    def paths_in_use(self) -> set[str]:
        return {path for pid in self.pids() for path in processes.paths_in_use(pid)}
