"""The rows of `sfit report --jobs`: one for each job, or for an array. formats.md has the keys."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from predictor import Job
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.slurm.queue import count_tasks
from slurm_plugins.store.job_rows import StoredRun

_GOES_ON = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")

Attempts = Sequence[StoredRun]
"""Those of one job, oldest first."""


@dataclass(slots=True, kw_only=True)
class JobRow:
    """One job, as of its last attempt; or several, by their largest sizes. None is unknown."""

    job_id: str
    name: str | None
    user: str | None
    account: str | None
    partition: str | None
    tasks: int
    states: dict[str, int]
    submit: int | None
    start: int | None
    end: int | None
    elapsed_s: float | None
    time_limit_s: float | None
    time_efficiency: float | None
    cpus: float | None
    cpu_efficiency: float | None
    gpus: float | None
    gpu_efficiency: float | None
    peak_vram_mb: float | None
    asked_mb: float | None
    booked_mb: float | None
    grown_mb: float | None
    used_mb: float | None
    memory_efficiency: float | None
    grew: int
    waited_s: float
    delayed: int
    reruns: int
    """Attempts that slurmfit stopped, because a cut or a move left too little."""
    requeues: int
    """The other earlier attempts."""
    out_of_memory: int
    staged: int
    staging_saved_s: float | None
    file: str | None = None


def by_job(runs: Iterable[StoredRun]) -> list[Attempts]:
    """Slurm gives an id again once its counter wraps, so an id alone does not make one job."""
    jobs: list[list[StoredRun]] = []
    latest: dict[tuple[str, str | None], list[StoredRun]] = {}
    for run in sorted(runs, key=lambda run: run.job.submit or run.job.start or 0):
        earlier = latest.get(key := (run.job.job_id, run.job.user))
        if earlier and _continues(run.job, earlier[-1].job):
            earlier.append(run)
        else:
            latest[key] = [run]
            jobs.append(latest[key])
    return list(jobs)


def _continues(job: Job, earlier: Job) -> bool:
    if job.decision_id and earlier.decision_id:
        return job.decision_id == earlier.decision_id
    return earlier.state in _GOES_ON


def job_rows(jobs: Iterable[Attempts], group_by: str | None, now: int) -> list[JobRow]:
    """`group_by` is `array`, `name`, or None for a row for each task."""
    groups: dict[object, list[Attempts]] = defaultdict(list)
    for number, attempts in enumerate(jobs):
        job = attempts[-1].job
        array_id, is_task, _ = job.job_id.partition("_")
        keys = {"array": (job.user, array_id) if is_task else number, "name": (job.user, job.name)}
        groups[keys.get(group_by or "", number)].append(attempts)
    return [_row(group, now) for group in groups.values()]


def working_s(job: Job, now: int = 0) -> float:
    """Its run time, less any wait for memory."""
    return max((job.end or now) - job.start - (job.waited_s or 0), 0) if job.start else 0


def _row(group: list[Attempts], now: int) -> JobRow:
    last = [attempts[-1].job for attempts in group]
    runs = [run for attempts in group for run in attempts]
    earlier = [run.job for attempts in group for run in attempts[:-1]]
    reruns = sum(map(was_our_doing, earlier))
    states = Counter[str]()
    for job in last:
        states[job.state or "UNKNOWN"] += count_tasks(job.job_id.partition("_")[2])

    def most(value: Callable[[Job], float | None]) -> float | None:
        return max((known for job in last if (known := value(job)) is not None), default=None)

    def same(name: str) -> str | None:
        values = {getattr(job, name) for job in last}
        return values.pop() if len(values) == 1 else "(several)"

    def busy(seconds: str, devices: Callable[[Job], int | None]) -> float | None:
        known = [job for job in last if getattr(job, seconds) is not None and devices(job)]
        held_s = sum((devices(job) or 0) * working_s(job) for job in known)
        return _share(sum(getattr(job, seconds) for job in known), held_s)

    savings = [run.staging_saved_s for run in runs if run.staging_saved_s is not None]
    return JobRow(
        job_id=_shared_id(last),
        name=same("name"),
        user=same("user"),
        account=same("account"),
        partition=same("partition"),
        tasks=states.total(),
        states=dict(states.most_common()),
        submit=min(filter(None, (run.job.submit for run in runs)), default=None),
        start=min(filter(None, (job.start for job in last)), default=None),
        end=max(job.end or 0 for job in last) if all(job.end for job in last) else None,
        elapsed_s=most(lambda job: job.start and max((job.end or now) - job.start, 0)),
        time_limit_s=most(lambda job: job.time_limit_s),
        time_efficiency=most(
            lambda job: job.start and _share(working_s(job, now), job.time_limit_s)
        ),
        cpus=most(lambda job: job.given_cpus or job.cpus),
        cpu_efficiency=busy("cpu_s", lambda job: job.given_cpus or job.cpus),
        gpus=most(lambda job: job.gpus),
        gpu_efficiency=busy("gpu_busy_s", lambda job: job.gpus),
        peak_vram_mb=most(lambda job: job.peak_vram_mb),
        asked_mb=most(lambda job: job.req_mem_mb),
        booked_mb=most(lambda job: job.given_mem_mb or job.req_mem_mb),
        grown_mb=most(lambda job: job.grown_mem_mb),
        used_mb=most(lambda job: job.peak_mem_mb),
        memory_efficiency=most(lambda job: _share(job.peak_mem_mb, job.req_mem_mb)),
        grew=sum(bool(job.grown_mem_mb) for job in last),
        waited_s=sum(run.job.waited_s or 0 for run in runs),
        delayed=sum(run.job.was_delayed for run in runs),
        reruns=reruns,
        requeues=len(earlier) - reruns,
        out_of_memory=sum(job.was_killed for job in last),
        staged=sum(any(run.is_staged for run in attempts) for attempts in group),
        staging_saved_s=sum(savings) if savings else None,
    )


def _share(part: float | None, whole: float | None) -> float | None:
    return round(part / whole, 4) if whole and part is not None else None


def _shared_id(jobs: list[Job]) -> str:
    """An array's is `12_*`. Jobs that only share a name have the first one's id and `...`."""
    arrays = {job.job_id.partition("_")[0] for job in jobs}
    if len(jobs) == 1:
        return jobs[0].job_id
    return f"{arrays.pop()}_*" if len(arrays) == 1 else f"{jobs[0].job_id}..."
