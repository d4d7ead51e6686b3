"""The `#SBATCH` lines that a script could change. Each would have held every stored run of it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from predictor import Job
from slurm_plugins.policy.attempts import SOURCES
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.report.job_figures import working_s
from slurm_plugins.report.job_text import duration, size
from slurm_plugins.slurm.accounting.steps import LONGEST_UNSAMPLED_S
from slurm_plugins.store.job_rows import StoredRun

LEAST_RUNS = 3
EVIDENCE_S = 90 * 86_400
# So many names, of this length, fit in one question to the service.
MOST_SCRIPTS, LONGEST_NAME = 20, 150
# Times the largest peak. Slurm's samples miss spikes, and peaks that vary may go higher yet.
AGENT_MARGIN, SAMPLED_MARGIN, VARIED_MARGIN, VARIED = 1.25, 1.5, 2, 1.5
LEAST_MB = 256
TIME_MARGIN, TIME_STEP_S = 2, 900
# A smaller change is not worth an edit.
MOST_OF_MEMORY, MOST_OF_TIME = 0.75, 0.5
# CPU time is rounded, and Slurm's own processes add a little.
ONE_CPU = 1.02
# sbatch's names for a job with no script file.
UNNAMED = ("wrap", "sbatch")

ScriptKey = tuple[str | None, str | None, int | None]


@dataclass(frozen=True, slots=True)
class SbatchLine:
    """One line to put in a script, and why."""

    line: str
    why: str


@dataclass(frozen=True, slots=True)
class Advice:
    """The lines for the script behind one user's jobs of one name."""

    user: str | None
    name: str | None
    job_id: str
    """The latest run, whose request the lines are compared with."""
    runs: int
    lines: list[SbatchLine]


def script_of(run: StoredRun) -> ScriptKey:
    return run.job.user, run.job.name, run.script_id if run.job.name in UNNAMED else None


def worth_a_look(runs: Iterable[StoredRun]) -> list[ScriptKey]:
    """Those that ran out of memory first, and then those that held most."""
    weights: dict[ScriptKey, float] = defaultdict(float)
    for run in runs:
        job, key = run.job, script_of(run)
        # A workflow manager writes its jobs' scripts itself.
        has_script = not job.task and (key[2] or job.name not in UNNAMED)
        if has_script and job.start and 0 < len(job.name or "") <= LONGEST_NAME:
            held = (job.req_mem_mb or 1) * (job.nodes or 1) * (working_s(job) + 1)
            weights[key] += math.inf if _outgrew_its_request(job) else held
    return sorted(weights, key=lambda key: -weights[key])[:MOST_SCRIPTS]


def advise(scripts: Sequence[ScriptKey], known: Iterable[StoredRun], now: int) -> list[Advice]:
    """`known` must not be narrowed by state, id or partition, or a large run could be missed."""
    by_script = defaultdict(list)
    running_s: dict[ScriptKey, float] = defaultdict(float)
    for run in known:
        key = script_of(run)
        if run.job.start and run.job.end:
            by_script[key].append(run)
        else:
            running_s[key] = max(running_s[key], working_s(run.job, now))
    advice = []
    for runs in filter(None, map(by_script.get, scripts)):
        latest = max(runs, key=lambda run: run.job.submit or 0)
        if lines := list(_lines(latest, runs, running_s[script_of(latest)])):
            job = latest.job
            advice.append(Advice(job.user, job.name, job.job_id, len(runs), lines))
    return advice


def _lines(latest: StoredRun, runs: list[StoredRun], running_s: float) -> Iterator[SbatchLine]:
    # A run that a cut stopped says nothing of the request. Its rerun does.
    jobs = [run.job for run in runs if not was_our_doing(run.job)]
    # Small runs end first, so one that is still going may need more than any of them.
    is_outlasted = running_s > max([LONGEST_UNSAMPLED_S, *map(working_s, jobs)])
    is_settled = sum(job.is_complete for job in jobs) >= LEAST_RUNS and not is_outlasted
    may_lower = is_settled and not any(run.depends_on_request for run in runs)
    memory = _memory(latest.job, jobs, may_lower)
    is_serial = is_settled and _is_serial(latest, jobs, has_memory_line=bool(memory))
    if memory and (option := _memory_option(latest, memory[0], is_serial)):
        yield SbatchLine(f"#SBATCH {option[0]}", f"{memory[1]}{option[1]}")
    if is_serial:
        why = f"now {latest.job.cpus} CPUs in all; no run kept more than one busy, on average"
        yield SbatchLine("#SBATCH --cpus-per-task=1", why)
    if is_settled and not any(run.depends_on_time_limit for run in runs):
        yield from _time(latest.job, jobs, is_serial)


def _outgrew_its_request(job: Job) -> bool:
    return job.was_killed and not was_our_doing(job)


def _memory(latest: Job, jobs: list[Job], may_lower: bool) -> tuple[float, str] | None:
    """The size a node, and why."""
    if not (asked_mb := latest.req_mem_mb):
        return None
    killed_mb = max((job.limit_mb or 0 for job in jobs if _outgrew_its_request(job)), default=0)
    if killed_mb >= asked_mb:
        return 2 * killed_mb, f"now {size(asked_mb)}; a run ran out of memory at {size(killed_mb)}"
    peaks = [job.needed_mem_mb or job.peak_mem_mb or 0 for job in jobs]
    completed = [peak for peak, job in zip(peaks, jobs, strict=True) if peak and job.is_complete]
    lacks_a_peak = any(not job.peak_mem_mb and working_s(job) > LONGEST_UNSAMPLED_S for job in jobs)
    if not may_lower or lacks_a_peak or len(completed) < LEAST_RUNS:
        return None
    is_exact = all(job.peak_source in SOURCES for job in jobs if job.peak_mem_mb)
    margin = AGENT_MARGIN if is_exact else SAMPLED_MARGIN
    if max(peaks) > VARIED * median(completed):
        margin = VARIED_MARGIN
    size_mb = _rounded_up(max(margin * max(peaks), 2 * killed_mb, LEAST_MB))
    why = f"now {size(asked_mb)}; the most that a run needed was {size(max(*peaks, 1))}"
    return (size_mb, why) if size_mb <= MOST_OF_MEMORY * asked_mb else None


def _memory_option(latest: StoredRun, size_mb: float, is_serial: bool) -> tuple[str, str] | None:
    """In the request's own form, and a remark. Several nodes may get unequal shares of a job."""
    job = latest.job
    shares = {"cpu": job.cpus, "gpu": job.gpus}.get(latest.per or "")
    if shares and not is_serial:
        each = _as_option(size_mb * (job.nodes or 1) / shares)
        return f"--mem-per-{latest.per}={each}", ", for each node"
    if latest.per == "node":
        return f"--mem={_as_option(size_mb)}", ""
    if (job.nodes or 1) == 1:
        return f"--mem={_as_option(size_mb)}", "; remove any --mem-per-cpu"
    return None


def _is_serial(latest: StoredRun, jobs: list[Job], has_memory_line: bool) -> bool:
    """With fewer CPUs, a request by the CPU shrinks too, so that needs a `--mem` line."""
    job = latest.job
    keeps_memory = latest.per == "node" or has_memory_line
    if (job.cpus or 1) == 1 or job.nodes != 1 or job.gpus or not keeps_memory:
        return False
    long = [one for one in jobs if working_s(one) > LONGEST_UNSAMPLED_S]
    return (
        sum(one.is_complete for one in long) >= LEAST_RUNS
        and all(one.cpu_s and one.cpu_s <= ONE_CPU * working_s(one) for one in long)
        and max(map(_on_one_cpu_s, jobs)) <= (job.time_limit_s or math.inf)
    )


def _on_one_cpu_s(job: Job) -> float:
    """At worst, it did all its computing in one burst, on all its CPUs."""
    return working_s(job) + (job.cpu_s or 0)


def _time(latest: Job, jobs: list[Job], is_serial: bool) -> Iterator[SbatchLine]:
    if not latest.time_limit_s or any(job.state == "TIMEOUT" for job in jobs):
        return
    longest_s = max(map(working_s, jobs))
    needed_s = max(map(_on_one_cpu_s, jobs)) if is_serial else longest_s
    limit_s = max(math.ceil(TIME_MARGIN * needed_s / TIME_STEP_S), 1) * TIME_STEP_S
    if limit_s <= MOST_OF_TIME * latest.time_limit_s:
        why = f"now {duration(latest.time_limit_s)}; the longest run took {duration(longest_s)}"
        yield SbatchLine(f"#SBATCH --time={duration(limit_s)}", why)


def _rounded_up(size_mb: float) -> int:
    step_mb = 1024 if size_mb > 4000 else 100 if size_mb > LEAST_MB else 1
    return math.ceil(size_mb / step_mb) * step_mb


def _as_option(size_mb: float) -> str:
    whole_mb = math.ceil(size_mb)
    return f"{whole_mb}M" if whole_mb % 1024 else f"{whole_mb // 1024}G"
