"""An attempt from accounting as its user asked for it, with the best peaks that were measured."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from predictor import Job, Resource
from slurm_plugins.policy.decision import Decision, shares_a_node
from slurm_plugins.policy.node_reports import GrowthReport, PeakReport
from slurm_plugins.policy.submission import bytes_in
from slurm_plugins.slurm import jobstats
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.hostlist import hosts_in
from slurm_plugins.slurm.site import Counted, Site
from slurm_plugins.slurm.token import Cause, Per, State, Token

# The least exact of an attempt's nodes names its source.
SOURCES = ("kernel", "sampled", "proc")
WITH_CACHE = "sacct+cache"
MEANINGS = {
    Counted.RESIDENT: "MaxRSS is the resident memory of processes, sampled; it misses spikes",
    Counted.ANONYMOUS: "MaxRSS is anonymous memory, sampled; it misses spikes and tmpfs",
    Counted.CACHE: "MaxRSS includes page cache, so with no agent, jobs that read much look full",
}
# Programs and their libraries are cache too. The margin on a size has room for this much.
SMALL_WORKING_SET_MB = 64
# A job that has read its whole request again was slowed, and twice that is thrashing. Half as much
# is enough for either if it has spent this share of its time waiting for memory.
SLOWED_REQUESTS, THRASHING_REQUESTS, STALLED_SHARE = 1, 2, 0.1


def as_asked(
    attempt: Attempt,
    decision: Decision | None = None,
    reports: Sequence[PeakReport] = (),
    site: Site | None = None,
    growth: GrowthReport | None = None,
) -> Job:
    """With what we saw of it at submit, and the best peaks that there are."""
    attempt = with_best_peaks(attempt, reports, site)
    job, token = attempt.job, Token.find(attempt.admin_comment)
    per_cpu = attempt.mem_per_cpu
    if decision:
        seen = decision.job
        job = replace(
            job,
            script=seen.script,
            arguments=seen.arguments,
            called=seen.called,
            task=seen.task or job.task,
            is_worker=seen.is_worker or job.is_worker,
            cpus=seen.cpus,
            gpus=seen.gpus,
            input_bytes=_input_bytes(job.job_id, decision),
            req_vram_mb=seen.req_vram_mb,
            # A short job's end can reach accounting first, in a row that is named "allocation".
            name=seen.name or job.name,
            partition=job.partition or seen.partition,
            workdir=job.workdir or seen.workdir,
        )
        token = token or decision.token
        per_cpu = decision.per is Per.CPU
    if token and token.asked_mb:
        per_cpu = token.per is Per.CPU
        asked_mb = token.asked_mb * _shares(attempt, job, token)
        given_mb = job.req_mem_mb if job.req_mem_mb != asked_mb else None
        job = replace(job, req_mem_mb=asked_mb, given_mem_mb=given_mb)
    if per_cpu and attempt.peak_per_cpu_mb and job.peak_mem_mb:
        needed_mb = attempt.peak_per_cpu_mb * (job.cpus or 1) / (job.nodes or 1)
        if needed_mb > max(job.peak_mem_mb + 1, job.needed_mem_mb or 0):
            job = replace(job, needed_mem_mb=needed_mb)
    if not token:
        return job
    if _could_grow(job, token, growth):
        job = _with_growth(job, growth, attempt.oom_is_inferred)
    if token.grows or job.could_grow:
        job = replace(job, time_limit_s=_own_time_limit_s(job, decision, growth))
    return _with_fate(job, token, decision, reports)


def _input_bytes(job_id: str, decision: Decision) -> int | None:
    """An array's task has its own, unless sbatch did not get as far as that task."""
    if not decision.task_inputs:
        return decision.job.input_bytes
    after = f" {decision.task_inputs}".partition(f" {job_id.partition('_')[2]}:")[2]
    return bytes_in(after.partition(" ")[0])


def _shares(attempt: Attempt, job: Job, token: Token) -> float:
    """What the token's sizes are multiplied by, to give MB a node."""
    gpus = attempt.job.gpus or job.gpus
    if token.per is Per.GPU and not gpus and job.req_mem_mb:
        # Accounting counts GPUs only if AccountingStorageTRES names them. The booking tells too.
        is_rerun = token.state is State.RESCUED and job.state != "REQUEUED"
        return job.req_mem_mb / (token.asked_mb if is_rerun else token.given_mb or token.asked_mb)
    return shares_a_node(token.per, attempt.alloc_cpus or job.cpus, job.nodes, gpus)


def _was_requeued_by_us(job: Job, token: Token) -> bool:
    """Each attempt may show the job's latest token. The one that we stopped is requeued."""
    return job.state == "REQUEUED" and token.state in (State.OOM, State.RESCUED)


def _could_grow(job: Job, token: Token, growth: GrowthReport | None) -> bool:
    """A job that may be rerun grows too, if its node lets it."""
    was_held_to_cut = _was_requeued_by_us(job, token) and token.cause is not Cause.GPU
    return job.was_cut and (token.grows or growth is not None) and not was_held_to_cut


def _with_growth(job: Job, growth: GrowthReport | None, oom_is_inferred: bool) -> Job:
    job = replace(job, could_grow=True, out_of_memory=job.out_of_memory and not oom_is_inferred)
    if growth and job.peak_source not in SOURCES and growth.used_mb > (job.peak_mem_mb or 0):
        needed_mb = job.needed_mem_mb if (job.needed_mem_mb or 0) > growth.used_mb else None
        job = replace(
            job, peak_mem_mb=growth.used_mb, needed_mem_mb=needed_mb, peak_source="sampled"
        )
    # With no report, as in a saved file, it was given at least what it used.
    used_mb = job.peak_mem_mb if job.peak_source != WITH_CACHE else None
    most_mb = min(growth.backed_mb if growth else used_mb or 0, job.req_mem_mb or 0)
    return replace(
        job,
        grown_mem_mb=most_mb if most_mb > (job.given_mem_mb or 0) + 1 else None,
        waited_s=growth.waited_s if growth else None,
    )


def _own_time_limit_s(
    job: Job, decision: Decision | None, growth: GrowthReport | None
) -> int | None:
    """Without the minutes that were added for its waits."""
    if not job.time_limit_s:
        return None
    if decision and decision.job.time_limit_s:
        return min(job.time_limit_s, decision.job.time_limit_s)
    return max(job.time_limit_s - 60 * (growth.repaid_minutes if growth else 0), 60)


def _with_fate(
    job: Job, token: Token, decision: Decision | None, reports: Sequence[PeakReport]
) -> Job:
    was_rescued = _was_requeued_by_us(job, token)
    if was_rescued and job.was_cut and token.cause is Cause.NODE:  # its script never began
        job = replace(
            job, out_of_memory=False, peak_mem_mb=None, needed_mem_mb=None, peak_source=None
        )
    was_held_to_cut, asked_mb = job.was_cut and not job.could_grow, job.req_mem_mb or 0
    reread_files = any(was_slowed(report, asked_mb, job.end or 0) for report in reports)
    if reread_files and not was_held_to_cut:  # it needs all that it had, and a cut would slow it
        needed_mb = max(job.grown_mem_mb or asked_mb, job.needed_mem_mb or 0)
        job = replace(job, needed_mem_mb=needed_mb or None)
    was_moved = token.is_moved or bool(token.move and was_rescued)
    if was_moved and token.move and token.move.minutes:
        job = replace(job, time_limit_s=60 * token.move.minutes)
    return replace(
        job,
        decision_id=token.decision_id,
        slowed=was_held_to_cut and (reread_files or (was_rescued and token.cause is Cause.SLOW)),
        # Accounting may have lost the row of the step that was killed.
        out_of_memory=job.out_of_memory
        or (was_held_to_cut and was_rescued and token.cause is Cause.MEMORY),
        rescued_late=token.late,
        given_vram_mb=decision.gpu.fits_mb if was_moved and decision and decision.gpu else None,
        out_of_vram=was_rescued and token.cause is Cause.GPU,
    )


def steps_by_node(attempt: Attempt) -> Counter[str]:
    return Counter(node for nodes in attempt.step_nodes for node in hosts_in(nodes))


def are_complete(reports: Sequence[PeakReport], attempt: Attempt) -> bool:
    """Whether they cover every step on every node."""
    reported = Counter[str]()
    for report in reports:
        reported[report.node] += report.steps
    return bool(reports) and reported >= steps_by_node(attempt)


def with_best_peaks(attempt: Attempt, reports: Sequence[PeakReport], site: Site | None) -> Attempt:
    """`site` is None for a saved file, of which we cannot know what MaxRSS meant."""
    job, summary = attempt.job, jobstats.summary_in(attempt.admin_comment)
    slurms_mb = job.peak_mem_mb or 0
    is_cache_free = site is not None and site.counted is not Counted.CACHE
    if slurms_mb and site and not is_cache_free:
        job = replace(job, peak_source=WITH_CACHE)
    if summary and summary.peak_mem_mb and not (is_cache_free and slurms_mb > summary.peak_mem_mb):
        job = job.with_use(Resource.RAM, peak=summary.peak_mem_mb, source="jobstats")
    if summary and summary.peak_vram_mb:
        job = job.with_use(Resource.VRAM, peak=summary.peak_vram_mb, source="jobstats")
    if summary and summary.busy_gpus is not None and job.start and job.end:
        job = replace(job, gpu_busy_s=summary.busy_gpus * max(job.end - job.start, 0))
    if are_complete(reports, attempt):
        job = _as_measured(job, reports, slurms_mb if site and site.polls_memory else 0)
    if job.peak_source in (None, "sacct", WITH_CACHE):
        return attempt if job is attempt.job else replace(attempt, job=job)
    return replace(attempt, job=job, peak_per_cpu_mb=_per_cpu_mb(attempt, job))


def was_slowed(report: PeakReport, asked_mb: float, end: float) -> bool:
    return _has_refaulted(report, SLOWED_REQUESTS * asked_mb, end)


def thrashes(report: PeakReport, asked_mb: float, now: float) -> bool:
    return _has_refaulted(report, THRASHING_REQUESTS * asked_mb, now)


def _has_refaulted(report: PeakReport, least_mb: float, now: float) -> bool:
    """Against the request, since one pass over files that another job dropped also refaults."""
    is_stalled = report.stalled_s > STALLED_SHARE * max(now - report.began, 1)
    return report.refaulted_mb > (least_mb / 2 if is_stalled else least_mb)


def _as_measured(job: Job, reports: Sequence[PeakReport], killed_by_mb: float) -> Job:
    """`killed_by_mb` is Slurm's figure, where that is what it holds the job to."""
    is_whole = all(report.is_whole for report in reports)
    if is_whole and (vram_mb := max((mb for one in reports for mb in one.vram_mb), default=0)):
        reserves = any(report.reserves_vram for report in reports)
        job = replace(job, peak_vram_mb=vram_mb, vram_source="nvml", reserves_vram=reserves)
    busy_s = [report.gpu_busy_s for report in reports if report.gpu_busy_s is not None]
    if is_whole and job.gpus and len(busy_s) == len(reports):
        job = replace(job, gpu_busy_s=sum(busy_s))
    peak_mb = max(report.peak_mb for report in reports)
    source = max((report.source for report in reports), key=SOURCES.index)
    if not peak_mb or not (is_whole or source == "kernel"):
        return job
    needed_mb = max(report.needed_mb for report in reports)
    needed_mb = max(needed_mb if needed_mb > peak_mb + SMALL_WORKING_SET_MB else 0, killed_by_mb)
    return replace(
        job,
        peak_mem_mb=peak_mb,
        needed_mem_mb=needed_mb if needed_mb > peak_mb + 1 else None,
        peak_source=source,
    )


def _per_cpu_mb(attempt: Attempt, job: Job) -> float | None:
    """A node's peak may all be in its narrowest step, unless Slurm's figures say otherwise."""
    needed_mb = job.needed_mem_mb or job.peak_mem_mb or 0
    bounds = [needed_mb / attempt.fewest_cpus_a_node] if attempt.fewest_cpus_a_node else []
    if attempt.peak_per_cpu_mb and attempt.job.peak_mem_mb:
        bounds.append(attempt.peak_per_cpu_mb * max(needed_mb / attempt.job.peak_mem_mb, 1))
    return min(bounds, default=None)
