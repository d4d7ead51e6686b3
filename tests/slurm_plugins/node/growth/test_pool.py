"""The pool and its booking, under any order of starts, growth, ends, outages and crashes.

The real `Pool`, `Booking` and `GrowingJob` run here against a model of one node. That Slurm behaves
as the model does is shown in tests/cluster.
"""

from dataclasses import dataclass, field, replace
from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from slurm_plugins.errors import SlurmError
from slurm_plugins.node.growth.booking import Booking
from slurm_plugins.node.growth.demand import MemoryUsage
from slurm_plugins.node.growth.growing_job import GrowingJob
from slurm_plugins.node.growth.notes import GrowthState, JobNote
from slurm_plugins.node.growth.pool import Pool
from slurm_plugins.slurm.holders import Holder, NodeMemory

NODE_MB = 4000


class Crash(Exception):
    pass


@dataclass(eq=False)
class Job:
    """A job on the node, with its files and its limit."""

    booked: int
    request: int
    peak: int
    is_cut: bool
    used: int = 0
    limit: int = 0
    has_ended: bool = False
    saved: GrowthState = field(default_factory=GrowthState)
    margin_mb, overshoot_mb, grace_s, oom_score = 16, 64, 0, 0

    def read(self, stepds):
        return MemoryUsage(self.used)

    def allow(self, backed_mb):
        self.limit = backed_mb

    def hold(self, usage, stops_work):
        self.limit = min(self.limit, self.used)

    def save(self, state):
        self.saved = replace(state)

    def answer(self, *lines):
        pass

    def processes(self, stepds):
        return []

    def grow(self, mb):
        self.used = max(min(self.used + mb, self.peak, self.limit), self.used)


class Mark:
    is_there = False

    def exists(self):
        return self.is_there

    def touch(self):
        self.is_there = True

    def unlink(self, missing_ok):
        self.is_there = False


class Slurm:
    """One node, as `NodeCalls` shows it. A call may fail before or after it has had its effect."""

    def __init__(self):
        self.jobs, self.completing, self.held = [], [], {}
        self.is_gated, self.has_core, self.failure, self.ids = False, True, None, 0

    @property
    def unbooked(self):
        held = sum(holder.memory_mb for holder in self.held.values())
        return NODE_MB - held - sum(job.booked for job in self.jobs)

    def __getattr__(self, name):
        def call(*arguments):
            if self.failure == "down":
                raise SlurmError("down")
            result = getattr(Slurm, f"_{name}")(self, *arguments)
            if self.failure:
                raise self.failure
            return result

        return call

    def _memory(self):
        return NodeMemory(NODE_MB, self.unbooked, bool(self.completing), self.has_core)

    def _has_gate(self):
        return self.is_gated

    def _holders(self):
        return list(self.held.values())

    def _close_gate(self):
        if self.is_gated:
            raise SlurmError("duplicate name")
        self.is_gated = True

    def _renew_gate(self):
        assert self.is_gated

    def _open_gate(self):
        if not self.is_gated or any(holder.is_in_gate for holder in self.held.values()):
            raise SlurmError("not there, or in use")
        self.is_gated = False

    def _take_holder(self, memory_mb, minutes):
        assert self.is_gated
        if memory_mb > self.unbooked or self.completing or not self.has_core:
            return None
        self.ids += 1
        self.held[self.ids] = Holder(self.ids, "n", memory_mb, True, False)
        return self.held[self.ids]

    def _settle(self, holder):
        self.held[holder.job_id] = holder._replace(is_in_gate=False, is_suspended=True)
        return self.held[holder.job_id]

    def _cancel(self, holder):
        del self.held[holder.job_id]


class OneNode:
    def __init__(self, random):
        self.choose = random.choice
        self.slurm, self.mark, self.now = Slurm(), Mark(), 1000.0
        self.restart_agent()

    @property
    def cut_jobs(self):
        return [job for job in self.slurm.jobs if job.is_cut]

    def restart_agent(self):
        self.pool = Pool()
        self.booking = Booking(self.pool, self.slurm, self.mark, lambda: self.now)
        self.booking.needs_size = True
        self.look()

    def start_a_job(self):
        request, is_cut = self.choose([500, 1000, 1500, 3000, NODE_MB]), self.choose([1, 1, 1, 0])
        booked = self.choose([100, 256, 450]) if is_cut else request
        peak = round(request * self.choose([1, 0.6, 0.05]))
        if not (self.slurm.is_gated or self.slurm.completing) and booked <= self.slurm.unbooked:
            self.slurm.jobs.append(Job(booked, request, peak, is_cut))

    def grow_or_shrink(self):
        for job in self.cut_jobs:
            mb = self.choose([2000, 100, 0, 0, 0, 0, 0, -500])
            job.used = max(job.used + min(mb, 0), 0)
            job.grow(mb * (not job.has_ended))

    def end_a_job(self):
        if self.slurm.jobs:
            self.finish(self.choose(self.slurm.jobs))

    def finish(self, job):
        job.has_ended, job.used = True, 0
        if not job.is_cut:
            self.leave(job)

    def leave(self, job):
        self.slurm.jobs.remove(job)
        self.slurm.completing.append(job)
        self.booking.has_news = True

    def complete(self):
        self.slurm.completing.clear()
        self.slurm.has_core = self.choose([True, True, False])

    def look(self):
        """As `Growth` does."""
        self.now += self.choose([0.1, 0.1, 0.5, 2, 12])
        known = {one.limits: one for one in self.pool.jobs}
        for job in self.cut_jobs:
            if job not in known:
                note = JobNote(1, job.booked, job.request, "1", "n", 0, 0, 0, "", 0)
                self.pool.jobs.append(GrowingJob(job, note, replace(job.saved), job))
        for one in self.pool.jobs:
            if one.limits.has_ended and not one.has_ended:
                one.end(self.now)
            one.read(self.now)
        self.pool.share_out(self.now)
        for one in [one for one in self.pool.jobs if one.has_ended]:
            if self.booking.covers_the_pool():
                self.pool.jobs.remove(one)
                self.leave(one.limits)

    def book(self, failure=None):
        self.slurm.failure = failure
        try:
            self.booking.step()
        except SlurmError:
            pass
        except Crash:
            self.restart_agent()

    def fail_to_book(self):
        self.book(self.choose(["down", SlurmError("timed out"), Crash()]))

    def what_is_backed_is_booked(self):
        slurm, running = self.slurm, [job for job in self.cut_jobs if not job.has_ended]
        booked = sum(job.booked for job in self.cut_jobs)
        booked += sum(holder.memory_mb for holder in slurm.held.values())
        booked += slurm.unbooked * slurm.is_gated
        backed = sum(max(job.limit, job.used) for job in running)
        assert backed <= booked
        # A job that is COMPLETING has no booking, and may still hold its memory.
        uncut = sum(job.booked for job in slurm.jobs + slurm.completing if not job.is_cut)
        assert backed + uncut <= NODE_MB

    def run_out(self):
        """Left alone, every job reaches its peak and ends, and nothing of ours stays behind."""
        for _ in range(1000):
            for job in list(self.slurm.jobs):
                job.grow(NODE_MB * (not job.has_ended))
                if not job.is_cut or job.used == job.peak:
                    self.finish(job)
            self.look()
            self.book()
            self.what_is_backed_is_booked()
            self.complete()
            if not self.slurm.jobs and self.booking.is_idle:
                break
        assert (self.slurm.jobs, self.slurm.held, self.slurm.is_gated) == ([], {}, False)


EVENTS = {
    OneNode.start_a_job: 4,
    OneNode.grow_or_shrink: 4,
    OneNode.end_a_job: 1,
    OneNode.complete: 3,
    OneNode.look: 8,
    OneNode.book: 12,
    OneNode.fail_to_book: 2,
    OneNode.restart_agent: 0.3,
}


@pytest.mark.slow
@settings(max_examples=200, deadline=None, phases=[Phase.generate])
@given(seed=st.integers())
def test_what_is_backed_is_always_booked_and_every_job_finishes(seed):
    node = OneNode(random := Random(seed))
    for event in random.choices(list(EVENTS), list(EVENTS.values()), k=600):
        event(node)
        node.what_is_backed_is_booked()
    node.run_out()
