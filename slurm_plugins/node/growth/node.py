"""One Slurm node's pool, and the thread that makes its calls to slurmctld."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.errors import SlurmError
from slurm_plugins.node.growth.booking import Booking
from slurm_plugins.node.growth.pool import Pool
from slurm_plugins.slurm import holders

# Limits on messages to slurmctld: a second from all nodes together, a second from one node, and in
# one burst.
CLUSTER_MESSAGES_A_SECOND, NODE_MESSAGES_A_SECOND, SAVED_MESSAGES = 200, 10, 60
COUNT_NODES_EVERY_S = 86_400
LOOK_EVERY_S, FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 0.25, 2
REPAY_AGAIN_S = 8
# slurmctld may be restarting, so a failure is reported only once it has lasted this long.
TROUBLE_LASTS_S = 60


class CallBudget:
    """Limits one node to its share of the cluster's messages to slurmctld."""

    def __init__(self, count_nodes: Callable[[], int]) -> None:
        self._count_nodes = count_nodes
        self._rate: float = 0
        self._left: float = SAVED_MESSAGES
        self._at, self._counted_at = time.monotonic(), -float("inf")

    def spend(self, messages: int) -> None:
        """Waits until they may be sent."""
        now = time.monotonic()
        if self._left < messages and now > self._counted_at + COUNT_NODES_EVERY_S:
            share = CLUSTER_MESSAGES_A_SECOND / self._count_nodes()
            self._rate, self._counted_at = min(share, NODE_MESSAGES_A_SECOND), now
        self._left = min(self._left + (now - self._at) * self._rate, SAVED_MESSAGES) - messages
        self._at = now
        if self._left < 0:
            time.sleep(-self._left / self._rate)


class GrowthNode:
    """One Slurm node's pool and booking, with the thread that calls slurmctld for them.

    The caller starts `chore` once `pool` has the jobs that are already running. That thread calls
    `on_change` after each change to what is booked.
    """

    def __init__(self, name: str, folder: Path, on_change: Callable[[], None]) -> None:
        self.pool = Pool()
        self._slurm = holders.NodeCalls(name, CallBudget(holders.count_nodes).spend)
        self.booking = Booking(self.pool, self._slurm, folder / f"booked.{name}", time.time)
        self._on_change = on_change
        self._failure, self._failing_since = "", 0.0
        self.chore = Chore(f"cut jobs on {name} may wait for memory", self._work, LOOK_EVERY_S)

    def status(self) -> dict[str, Any]:
        jobs = list(self.pool.jobs)
        is_lasting = self._failure and time.time() > self._failing_since + TROUBLE_LASTS_S
        return {
            "jobs": len(jobs),
            "waiting": sum(job.is_waiting for job in jobs),
            "held_mb": self.booking.held_mb,
            "gated": self.booking.is_gated,
            "trouble": self._failure if is_lasting else self.booking.holder_trouble,
        }

    def _work(self) -> None:
        try:
            while self._give_time_back() | self.booking.step():
                self._on_change()
        except SlurmError as error:
            self._failing_since = self._failing_since if self._failure else time.time()
            self._failure = str(error)
            time.sleep(min(max(time.time() - self._failing_since, FIRST_PAUSE_S), LONGEST_PAUSE_S))
            raise
        self._failure = ""

    def _give_time_back(self) -> bool:
        """Raises the time limit of the job that is nearest to it, by the time that it waited.

        After a crash of the agent, a job may get that time twice.
        """
        now = time.time()
        owed = [job for job in list(self.pool.jobs) if job.minutes_owed(now) and now > job.ask_at]
        if not owed:
            return False
        job = min(owed, key=lambda job: job.note.deadline + 60 * job.state.repaid_minutes)
        minutes, job.ask_at = job.minutes_owed(now), now + REPAY_AGAIN_S
        with Complaints("the time limit of a job that waited was not raised").caught():
            self._slurm.give_time_back(job.note.name, minutes)
            with self.pool.lock:
                job.state.repaid_minutes += minutes
                job.save()
        return True
