"""Stands in for the nodes' reports of waits, from which the booking rule learns during a replay."""

import math
from dataclasses import replace

from predictor import Job
from slurm_plugins.simulation.node import Clock, Node, Run

NODES = 4
# A node of unknown size holds this many average requests, or the largest one if that is more.
REQUESTS_A_NODE = 8
# Such nodes are resized when that estimate has moved by more than this share.
RESIZED_AT = 0.02


class FullNodes:
    """A few nodes whose queue is never empty and where only memory binds: the worst case.

    They keep their own time. Without `node_mb`, their size is estimated from the jobs so far.
    """

    def __init__(self, node_mb: int | None = None) -> None:
        self._known_mb = node_mb
        self._clock = Clock[Job]()
        self._nodes = [Node(node_mb or 0, self._clock) for _ in range(NODES)]
        self._largest_mb = self._mb_seconds = self._seconds = 0.0

    def node_mb_for(self, job: Job) -> int:
        """The size of the nodes, as this job is submitted. It reads only the job's request."""
        self._largest_mb = max(self._largest_mb, job.req_mem_mb or 0)
        usual_mb = self._mb_seconds / self._seconds if self._seconds else job.req_mem_mb or 0
        return math.ceil(max(self._known_mb or REQUESTS_A_NODE * usual_mb, self._largest_mb))

    def waits(self, job: Job) -> list[Job]:
        """Starts a job that has ended in the record, as soon as a node has room for it.

        Returns the jobs that finish meanwhile. Each that could grow has its `waited_s`, and an
        `end` that includes it.
        """
        seconds = (job.end or 0) - (job.start or math.inf) - (job.waited_s or 0)
        if not job.req_mem_mb or seconds <= 0 or (job.nodes or 1) > 1:
            return [job]
        self._mb_seconds += job.req_mem_mb * seconds
        self._seconds += seconds
        request = math.ceil(job.req_mem_mb)
        booked = min(math.ceil(job.given_mem_mb or request), request)
        peak = min(math.ceil(job.peak_mem_mb or booked), request)
        run = Run(job, request, booked, peak, seconds, job.could_grow and booked < request)
        return self._run_until([run], self.node_mb_for(job), to_the_end=False)

    def finish(self) -> list[Job]:
        """Lets the nodes run empty, and returns the jobs that were still on them."""
        return self._run_until([], max(node.memory_mb for node in self._nodes), to_the_end=True)

    def _run_until(self, queue: list[Run[Job]], node_mb: int, to_the_end: bool) -> list[Job]:
        finished = []
        while queue or (to_the_end and self._clock.due):
            if queue and self._start(queue[-1], node_mb):
                queue.pop()
                continue
            run, has_left = self._clock.advance()
            if run.is_given_back and has_left:
                queue.append(Run(run.owner, run.request, run.request, 0, run.seconds, False))
            elif has_left:
                finished.append(_reported(run))
        return finished

    def _start(self, run: Run[Job], node_mb: int) -> bool:
        node_mb = max(node_mb, run.request)
        for node in self._nodes:
            if abs(node.memory_mb - node_mb) > RESIZED_AT * node_mb or node.memory_mb < run.request:
                node.resize(node_mb)
            if run.booked <= node.free_mb:
                node.start(run)
                self._clock.begin_scripts()
                return True
        return False


def _reported(run: Run[Job]) -> Job:
    job = run.owner
    if not job.could_grow or job.waited_s == run.waited_s:
        return job
    end = (job.start or 0) + round(run.seconds + run.waited_s)
    return replace(job, waited_s=run.waited_s, end=end)
