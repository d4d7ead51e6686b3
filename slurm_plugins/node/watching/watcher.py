"""Samples the jobs that the service wants watched, and reports each at its end."""

import json
import os
import pwd
import queue
import random
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.node.spool import StepNote
from slurm_plugins.node.users import as_user
from slurm_plugins.node.watching.call_sampler import Waits
from slurm_plugins.policy.staging_request import StagingRequest
from slurm_plugins.policy.watched_run import WatchedRun

# The shares of a core are for all of the node's jobs together. The second is for idle jobs.
CPU_SHARE, IDLE_CPU_SHARE, SHORTEST_REST_S, LONGEST_REST_S = 0.005, 0.001, 0.02, 1.0
IDLE_AFTER_S = 5
# A short job has few samples to show where it waits, so a job's first ones get a larger share.
FIRST_CPU_SHARE, FIRST_WAITS = 0.012, 300
# A job that waited less than this, or than this share of its time, has nothing to gain.
LEAST_WAIT_S, LEAST_SHARE = 1, 0.1
SURVEY_TIMEOUT_S, MOST_WAITING, MOST_ANSWER_BYTES = 120, 1000, 16_384


@dataclass
class _WatchedJob:
    """A job that is being sampled: what was seen so far, and when the next sample is due."""

    run: WatchedRun
    plan: StagingRequest
    stepds: Collection[int]
    waits: Waits = field(default_factory=Waits)
    sampled_at: float = field(default_factory=time.monotonic)
    due_at: float = 0
    active_at: float = field(default_factory=time.monotonic)
    """When it began, or was last seen waiting."""
    waits_seen: int = 0


class Watcher:
    """Two threads: one samples the watched jobs, and one reports each job that has ended."""

    def __init__(self, post: Callable[[dict[str, object]], None]) -> None:
        self._post = post
        self._jobs: dict[int, _WatchedJob] = {}
        self._ended = queue.Queue[_WatchedJob](MOST_WAITING)
        self._sampler = Chore("jobs' use of files is not watched", self._sample, 3600)

    def start(self) -> None:
        self._sampler.start()
        Chore("a watched job was not reported", self._report_next, 0).start()

    def begin(self, note: StepNote, stepds: Collection[int]) -> None:
        """Starts to watch the job, if its plan says so. The caller keeps `stepds` up to date."""
        with suppress(KeyError, ValueError):
            began, array_id, task, text = note.last_readings["plan"].split(" ")
            if (plan := StagingRequest.parse(text)).key.isalnum():
                run = WatchedRun(
                    kind="watched", key=plan.key[:16], uid=note.uid, job_id=note.job_id,
                    array_id=int(array_id) or note.job_id, task=int(task), began=float(began),
                    ended=0, status=0, may_stage=plan.may_stage, nodes=plan.nodes or 1,
                    arguments=tuple(one[:200] for one in plan.arguments[:9]),
                )  # fmt: skip
                self._jobs[note.stepd] = _WatchedJob(run, plan, stepds)
                self._sampler.wake()

    def end(self, note: StepNote) -> None:
        if (job := self._jobs.pop(note.stepd, None)) and "end" in note.last_readings:
            ended, status = note.last_readings["end"].split()
            job.run = replace(job.run, ended=float(ended), status=int(status))
            with suppress(queue.Full):
                self._ended.put_nowait(job)

    def _sample(self) -> None:
        """Samples at random intervals, or a job's regular cycle could hide its waits."""
        while jobs := list(self._jobs.values()):
            for job in (one for one in jobs if one.due_at <= time.monotonic()):
                began, now = time.thread_time(), time.monotonic()
                is_waiting = job.waits.sample(list(job.stepds), job.run.uid, now - job.sampled_at)
                job.sampled_at, job.active_at = now, now if is_waiting else job.active_at
                idle_s = now - job.active_at
                job.waits_seen += is_waiting
                share = FIRST_CPU_SHARE if 0 < job.waits_seen < FIRST_WAITS else CPU_SHARE
                share = share if idle_s < IDLE_AFTER_S else IDLE_CPU_SHARE
                rest_s = (time.thread_time() - began) * len(jobs) / share
                least_s = min(max(SHORTEST_REST_S, idle_s / 20), LONGEST_REST_S)
                job.due_at = now + max(rest_s, least_s) * random.uniform(0.5, 1.5)
            rest_s = min(one.due_at for one in jobs) - time.monotonic()
            time.sleep(min(max(rest_s, SHORTEST_REST_S * len(jobs) / 2), LONGEST_REST_S))

    def _report_next(self) -> None:
        job = self._ended.get()
        has_setuid = job.waits.has_setuid or job.plan.may_need_setuid
        run = replace(job.run, has_setuid=has_setuid)
        report, waited_s = asdict(run), sum(job.waits.seconds.values())
        if not job.plan.is_empty or waited_s >= max(LEAST_WAIT_S, LEAST_SHARE * run.seconds):
            with Complaints("a watched job's directories were not counted").caught():
                report |= self._survey(job)
        self._post(report)

    def _survey(self, job: _WatchedJob) -> dict[str, object]:
        """Runs `sfit-node survey` as the user.

        They could forge its answer, but only for their job.
        """
        waits, account = job.waits, pwd.getpwuid(job.run.uid)
        watched = {
            "plan": str(job.plan), "ids": job.run.ids,
            "began": job.run.began, "ended": job.run.ended,
            "seconds": [[*key, seconds] for key, seconds in waits.seconds.items()],
            "locked": [*waits.locked], "moves": [*waits.moves], "logs": [*waits.logs],
            "workdirs": [*waits.workdirs],
        }  # fmt: skip
        groups = os.getgrouplist(account.pw_name, account.pw_gid)
        options = as_user(account.pw_uid, account.pw_gid, groups, "survey")
        options["stdin"] = subprocess.PIPE
        reading, writing = os.pipe()  # a child that overfills this blocks until the timeout
        with open(reading, "rb", 0) as answer, open(writing, "wb") as output:
            surveyor = subprocess.Popen(stdout=output, **options)
            try:
                surveyor.communicate(json.dumps(watched).encode(), SURVEY_TIMEOUT_S)
            finally:
                surveyor.kill()
            os.set_blocking(reading, False)
            found = json.loads(answer.read(MOST_ANSWER_BYTES) or b"")
        return {key: found[key] for key in ("workdir", "directories")}
