"""Tells EpilogSlurmctld which jobs to keep COMPLETING, because their files are not saved yet.

Dependents wait for that script, but the job's nodes do not. The other end is etc/epilog-slurmctld.
The service locks the folder while it runs. In the folder:

JOB.ATTEMPT.NODE   empty; renewed at each report of that node, until the files are saved
slot-N             holds a job's id, and is locked while the script waits for that job
limit_s            the longest that it may wait
user-UID           the ids of that user's jobs with unsaved files, for job_submit.lua
"""

import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slurm_plugins.store.unsaved_jobs import Unsaved
from staging.descriptors import DIRECTORY, opened, try_lock

# The most scripts that wait at once, each with a thread in slurmscriptd. The script has this too.
SLOTS = 128


class Completing:
    """If the folder cannot be used, no job is held here, and each node's own epilog waits."""

    def __init__(self, submit_socket: Path) -> None:
        self._folder = Path(f"{submit_socket}.unsaved")
        self._by_node: dict[str, list[Unsaved]] = {}
        self._by_user: dict[int, str] = {}
        self._lock = threading.Lock()

    def start(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            if os.geteuid() == 0:
                os.chown(self._folder, self._folder.parent.stat().st_uid, -1)
            try_lock(os.open(self._folder, DIRECTORY), patience_s=1)
            for stale in self._folder.glob("user-*"):
                stale.unlink()

    def take(self, by_node: Mapping[str, list[Unsaved]], limit_s: int) -> list[str]:
        """Takes these nodes' whole lists. Returns the runs that the script keeps COMPLETING."""
        names = {_name(job.run) for jobs in by_node.values() for job in jobs if not job.is_given_up}
        with suppress(OSError):
            for name in set(os.listdir(self._folder)) - names:
                if name.partition(".")[2].partition(".")[2] in by_node:
                    (self._folder / name).unlink(missing_ok=True)
            if names:
                self._put("limit_s", f"{limit_s}\n")
            for name in names:
                (self._folder / name).touch()
            self._list_by_user(by_node)
        return [f"job{name}" for name in names if self._is_held(name.partition(".")[0])]

    def note_saved(self, run: str) -> None:
        with suppress(OSError):
            (self._folder / os.path.basename(_name(run))).unlink()

    def _list_by_user(self, by_node: Mapping[str, list[Unsaved]]) -> None:
        with self._lock:
            self._by_node = {
                node: jobs for node, jobs in {**self._by_node, **by_node}.items() if jobs
            }
            by_user: dict[int, str] = defaultdict(str)
            for job in (job for jobs in self._by_node.values() for job in jobs):
                by_user[job.uid] += f"{_name(job.run).partition('.')[0]}\n"
            for uid in self._by_user.keys() - by_user.keys():
                (self._folder / f"user-{uid}").unlink(missing_ok=True)
            for uid, ids in by_user.items() - self._by_user.items():
                self._put(f"user-{uid}", ids)
            self._by_user = by_user

    def _put(self, name: str, text: str) -> None:
        (draft := self._folder / f"{name}-{os.urandom(4).hex()}").write_text(text)
        draft.chmod(0o644)
        draft.replace(self._folder / name)

    def _is_held(self, job_id: str) -> bool:
        path = self._folder / f"slot-{int(job_id) % SLOTS}"
        with suppress(OSError), opened(path, os.O_RDONLY) as slot:
            return os.read(slot, 32) == f"{job_id}\n".encode() and not try_lock(slot, shared=True)
        return False


def _name(run: str) -> str:
    return run.removeprefix("job")
