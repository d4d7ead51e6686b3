"""The loop that follows this host's cut jobs from start to end.

The agent runs it. While the agent is down, the plugin starts `sfit-node grow` as a stand-in. The
plugin also has a thread in each step, its guard, which kills a loop that hangs (shims/growth.c).
"""

import fcntl
import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from slurm_plugins.chores import Complaints
from slurm_plugins.node.agent import gauges
from slurm_plugins.node.growth import notes, probe
from slurm_plugins.node.growth.cgroup import CgroupLimits
from slurm_plugins.node.growth.growing_job import GrowingJob, MemoryControl
from slurm_plugins.node.growth.node import GrowthNode
from slurm_plugins.node.growth.notes import GrowthState, JobFolder, JobNote
from slurm_plugins.node.growth.polling import PolledLimits
from slurm_plugins.node.growth.readings import Readings
from slurm_plugins.node.spool import Spool
from staging import linux

log = logging.getLogger(__name__)

# The guards check the heartbeat once a second.
HEARTBEAT_S = 0.5
PROBE_AGAIN_S = 600
# A job that cannot start within this time is requeued uncut, as others here may wait for its
# booking.
START_TIMEOUT_S = 30
IDLE = {"jobs": 0, "waiting": 0, "held_mb": 0, "gated": False, "trouble": ""}


def stand_in(spool_dir: str) -> int:
    """`sfit-node grow`. The guard that starts it passes it the lock as its standard input."""
    spool = Spool(spool_dir)
    with suppress(OSError, ValueError):
        os.environ |= json.loads((spool.folder / notes.FOLDER / "environment").read_text())
    growth = Growth(spool)
    growth.run(0, until=lambda: spool.has_agent() or growth.is_idle())
    os._exit(0)  # it waits for no call to Slurm


class Growth:
    """Admits cut jobs to their node's pool, reads their memory, and shares the pool among them."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._folder = spool, spool.folder / notes.FOLDER
        (self._folder / "jobs").mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        with suppress(FileExistsError):
            os.mkfifo(self._folder / "wake", 0o600)
        self._wake = os.open(self._folder / "wake", os.O_RDWR | os.O_NONBLOCK)
        self._readings = Readings(self._wake)
        self._nodes: dict[str, GrowthNode] = {}
        self._new_nodes: list[GrowthNode] = []
        self._jobs: dict[str, GrowingJob] = {}
        self._ending_stepds: set[int] = set()
        """The slurmstepd pids of ending jobs. Slurm frees a job's memory once they have gone."""
        self._probe, self._probed_at = probe.once_a_boot(self._folder / "probe"), time.monotonic()

    def status(self, node: str) -> dict[str, Any]:
        """The node's state, for the service. Any thread may call this."""
        if self._probe and time.monotonic() > self._probed_at + PROBE_AGAIN_S:
            self._probed_at = time.monotonic()
            self._probe = probe.once_a_boot(self._folder / "probe")
        return {"probe": self._probe} | (
            self._nodes[node].status() if node in self._nodes else IDLE
        )

    def is_idle(self) -> bool:
        is_booked = any(not node.booking.is_idle for node in self._nodes.values())
        return not (self._jobs or is_booked)

    def run_forever(self) -> None:
        """Waits until any stand-in has exited, and then runs the loop for ever."""
        shared = {name: os.environ[name] for name in ("PATH", "SLURM_CONF") if name in os.environ}
        with suppress(OSError):
            (self._folder / "environment").write_text(json.dumps(shared))
        lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.run(lock, until=lambda: False)

    def run(self, lock: int, until: Callable[[], bool]) -> None:
        """A pass that fails writes no heartbeat.

        If every pass fails, a guard kills this process.
        """
        os.pwrite(lock, self._heartbeat(), 0)
        with suppress(OSError):  # this loop must still run when the node is out of memory
            linux.keep_in_memory()
        for mark in self._folder.glob("booked.*"):
            self._node(mark.name.partition(".")[2])
        complaints, heartbeat_at = Complaints("cut jobs cannot grow"), 0.0
        while True:
            with complaints.caught():
                self._look()
                if time.monotonic() > heartbeat_at:
                    heartbeat_at = time.monotonic() + HEARTBEAT_S
                    os.pwrite(lock, self._heartbeat(), 0)
                    if until():
                        return

    def _heartbeat(self) -> bytes:
        return f"{os.getpid():<10}{time.monotonic():20.1f}\n".encode()

    def _look(self) -> None:
        has_waiters = any(node.pool.has_waiters for node in self._nodes.values())
        due, is_round = self._readings.wait(HEARTBEAT_S, has_waiters)
        began, named = time.thread_time(), self._read_fifo()
        if is_round:
            named |= set(os.listdir(self._folder / "jobs")) - self._jobs.keys()
        if named or due or self._ending_stepds or self._new_nodes:
            self._follow(named, due, is_round)
        if is_round and self._readings.node_has_run_out:
            self._kill_worst_job()
        self._readings.note_cost(time.thread_time() - began)

    def _kill_worst_job(self) -> None:
        """Kills in the job that is furthest over its share, when the node is out of memory.

        Otherwise the node would thrash for minutes, as the kernel only throttles that job.
        """
        jobs = (job for job in self._jobs.values() if job.is_past_its_limit and job.note.cgroup)
        job = max(jobs, key=lambda job: job.demand.used - job.state.backed_mb, default=None)
        if job and isinstance(job.limits, CgroupLimits):
            job.state.was_killed = True
            job.save()
            job.limits.kill_down_to(job.state.backed_mb)
            log.error(
                "the node ran out of memory, so job %s, which was over its share, lost a process",
                job.note.name,
            )

    def _read_fifo(self) -> set[str]:
        """Reads the FIFO.

        Returns the job folders named there, and notes the pids of ending steps.
        """
        with suppress(BlockingIOError):
            lines = set(os.read(self._wake, 1 << 16).decode().split())
            self._ending_stepds |= {int(line) for line in lines if line.isdecimal()}
            return {line for line in lines if not line.isdecimal()}
        return set()

    def _follow(self, named: set[str], due: set[GrowingJob], is_round: bool) -> None:
        for name in sorted(named - self._jobs.keys() - {"."}):
            self._admit(name)
        while self._new_nodes:  # only now, or booking would release memory that these jobs hold
            self._new_nodes.pop().chore.start()
        if gone := {pid for pid in self._ending_stepds if not gauges.is_stepd(pid)}:
            self._ending_stepds -= gone
            for node in self._nodes.values():
                node.booking.has_news = True
                node.chore.wake()
        changed = {job for name, job in self._jobs.items() if name in named or job.has_ended}
        for node in self._nodes.values():
            with node.pool.lock:
                self._update_pool(node, changed, due, is_round or bool(named))

    def _update_pool(
        self, node: GrowthNode, changed: set[GrowingJob], due: set[GrowingJob], must_share: bool
    ) -> None:
        """Reads the jobs that are due, and shares the pool out again if that may be needed."""
        now, pool = time.time(), node.pool
        for job in [job for job in pool.jobs if job in changed or job in due]:
            if job in changed or not job.folder.is_alive():
                self._read_folder(job, now)
            job.read(now)
            must_share |= job in changed or job.in_line_since <= now or job.is_blocked
            must_share |= job.demand.is_rising(now) or job.demand.lacks_cache(
                job.state.backed_mb, now
            )
            if job.has_ended and not job.stepds and job.state.is_dismissed:
                self._forget(job, node)
        if not must_share:
            return
        pool.share_out(now)
        for job in pool.jobs:
            self._report_and_dismiss(job, node, now)
            if not (job.state.backed_mb or job.has_ended) and job.waited_s(now) > START_TIMEOUT_S:
                self._refuse(
                    job.folder, "the node is too small, or other cut jobs may need all of it"
                )
                job.end(now)
                job.state.is_dismissed = True
        if pool.wanted_mb > node.booking.held_mb or pool.has_waiters or not pool.jobs:
            node.chore.wake()

    def _read_folder(self, job: GrowingJob, now: float) -> None:
        folder, steps = job.folder, job.folder.steps()
        job.stepds = [stepd for stepd in steps if gauges.is_stepd(stepd)]
        for stepd in set(steps).difference(job.stepds):
            folder.forget_step(stepd)
        job.note_new_steps()
        if not job.has_ended and (
            folder.has("ended") or folder.has("failed") or not folder.is_alive()
        ):
            job.end(now)
            self._ending_stepds.update(job.stepds)

    def _report_and_dismiss(self, job: GrowingJob, node: GrowthNode, now: float) -> None:
        may_go = job.has_ended and not job.state.is_dismissed and node.booking.covers_the_pool()
        if job.has_news(now) or may_go:
            with suppress(OSError):
                self._spool.post(job.report(now))
        if may_go:
            job.dismiss()

    def _admit(self, name: str) -> None:
        folder = JobFolder(self._folder / "jobs" / name)
        has_note = folder.has("job")  # asked first, as the plugin may be about to write it
        try:
            note, state = folder.note(), folder.state()
            if folder.is_alive():
                self._admit_living(folder, note, state)
                return
            PolledLimits(state.stopped, lambda: None).close()
        except (OSError, ValueError) as error:
            if folder.is_alive() and has_note and not folder.has("state"):
                self._refuse(folder, str(error))
        if not gauges.is_stepd(name.partition(".")[2]):
            folder.remove()

    def _admit_living(self, folder: JobFolder, note: JobNote, state: GrowthState) -> None:
        if note.cgroup and self._probe and not state.backed_mb:
            self._refuse(folder, self._probe)
            return
        node = self._node(note.node)
        if (node.pool.node_mb or 0) < note.request_mb:
            node.booking.needs_size = True
        save = partial(folder.save, state)
        limits: MemoryControl = (
            CgroupLimits(note, folder.path / "frozen")
            if note.cgroup
            else PolledLimits(state.stopped, save)
        )
        job = self._jobs[folder.path.name] = GrowingJob(folder, note, state, limits)
        self._readings.add(job)
        with node.pool.lock:
            node.pool.jobs.append(job)
            self._update_pool(node, {job}, set(), must_share=True)

    def _refuse(self, folder: JobFolder, why: str) -> None:
        log.warning("job %s cannot grow here: %s", folder.path.name.partition(".")[0], why)
        with suppress(OSError):
            folder.answer("refused", "")

    def _forget(self, job: GrowingJob, node: GrowthNode) -> None:
        node.pool.jobs.remove(job)
        node.booking.has_news = True
        node.chore.wake()
        self._readings.remove(job)
        del self._jobs[job.folder.path.name]
        job.limits.close()
        job.folder.remove()

    def _node(self, name: str) -> GrowthNode:
        if name not in self._nodes:
            self._nodes[name] = GrowthNode(name, self._folder, self._wake_up)
            self._new_nodes.append(self._nodes[name])
        return self._nodes[name]

    def _wake_up(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake, b".\n")
