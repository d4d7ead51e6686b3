"""Measures a simulated queue while jobs wait in it: what they wait for, and what the cores do."""

from dataclasses import dataclass, field

import numpy as np

from slurm_plugins.simulation.scheduler import Queued, Scheduler

CAUSES = ("memory", "cores", "gpus")
# A sample is taken whenever the time with a queue has grown by this share.
SAMPLED_EVERY = 0.005
JOBS_A_SAMPLE = 8


@dataclass
class FullQueue:
    """Sums over the time in which a job waited, and over the nodes that it could have used."""

    seconds: float = 0
    node_s: float = 0
    core_s: float = 0
    working_core_s: float = 0
    stranded_core_s: float = 0
    """Idle only because a job lacked memory: one in the queue, or one that had started."""
    waited_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    """The jobs' time in the queue, by what they lacked."""


class Gauge:
    """Samples a scheduler's state."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.sums = FullQueue()
        self._scheduler, self._cpus = scheduler, scheduler.free_cpus.copy()
        self._uncounted_s = 0.0

    def note_wait(self, seconds: float) -> None:
        """Jobs are waiting, and nothing will change for this long."""
        self._uncounted_s += seconds
        if self._uncounted_s > SAMPLED_EVERY * self.sums.seconds:
            self._sample(self._uncounted_s)
            self._uncounted_s = 0

    def _sample(self, seconds: float) -> None:
        scheduler, sums, free_cpus = self._scheduler, self.sums, self._scheduler.free_cpus
        is_wanted, idle = np.zeros(len(free_cpus), bool), np.zeros_like(free_cpus)
        demand = 0.0
        for queue in scheduler.queues:
            sample, cause = queue.front[:: len(queue.front) // JOBS_A_SAMPLE + 1], "cores"
            for job in sample:
                stands_for = (len(queue.front) + len(queue.rest)) / len(sample)
                cause = self._lack_of(job) or cause  # or it waits behind the job before it
                sums.waited_s[cause] += seconds * stands_for
                is_wanted |= job.able
                if cause == "memory":
                    usable = job.able & (scheduler.free_gpus >= job.gpus)
                    idle = np.maximum(idle, usable * (free_cpus - free_cpus % job.cpus))
                    demand += job.cpus * job.nodes * stands_for
        gated = (scheduler.hosts[n] for n in np.flatnonzero(is_wanted & (scheduler.free_mb < 0)))
        paused = sum(run.owner.cpus for host in gated for run in host.waiting)
        cpus = int(self._cpus[is_wanted].sum())
        sums.seconds += seconds
        sums.node_s += seconds * int(is_wanted.sum())
        sums.core_s += seconds * cpus
        sums.working_core_s += seconds * (cpus - int(free_cpus[is_wanted].sum()) - paused)
        sums.stranded_core_s += seconds * (min(int(idle.sum()), demand) + paused)

    def _lack_of(self, job: Queued) -> str | None:
        """Memory is the cause only if the job could start without it."""
        scheduler, suits = self._scheduler, job.able
        for cause, has_enough in (
            ("gpus", scheduler.free_gpus >= job.gpus),
            ("cores", scheduler.free_cpus >= job.cpus),
            ("memory", scheduler.free_mb >= job.mb),
        ):
            suits = suits & has_enough
            if np.count_nonzero(suits) < job.nodes:
                return cause
        return None
