"""Chooses the best figure that there is for an attempt's peaks, and says where it came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from predictor import Job
from slurm_plugins.controller.node_reports import Report
from slurm_plugins.slurm import jobstats
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.hostlist import hosts_in
from slurm_plugins.slurm.site import Counted, Site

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


def steps_by_node(attempt: Attempt) -> Counter[str]:
    return Counter(node for nodes in attempt.step_nodes for node in hosts_in(nodes))


def are_complete(reports: Sequence[Report], attempt: Attempt) -> bool:
    """Whether they cover every step on every node."""
    reported = Counter[str]()
    for report in reports:
        reported[report.node] += report.steps
    return bool(reports) and reported >= steps_by_node(attempt)


def with_best_peaks(attempt: Attempt, reports: Sequence[Report], site: Site | None) -> Attempt:
    """`site` is None for a saved file, of which we cannot know what MaxRSS meant."""
    job, summary = attempt.job, jobstats.summary_in(attempt.admin_comment)
    slurms_mb = job.peak_mem_mb or 0
    is_cache_free = site is not None and site.counted is not Counted.CACHE
    if slurms_mb and site and not is_cache_free:
        job = replace(job, peak_source=WITH_CACHE)
    if summary and summary.peak_mem_mb and not (is_cache_free and slurms_mb > summary.peak_mem_mb):
        job = replace(job, peak_mem_mb=summary.peak_mem_mb, peak_source="jobstats")
    if summary and summary.peak_vram_mb:
        job = replace(job, peak_vram_mb=summary.peak_vram_mb, vram_source="jobstats")
    if are_complete(reports, attempt):
        job = _as_measured(job, reports, slurms_mb if site and site.polls_memory else 0)
    if job.peak_source in (None, "sacct", WITH_CACHE):
        return attempt if job is attempt.job else replace(attempt, job=job)
    return replace(attempt, job=job, peak_per_cpu_mb=_per_cpu_mb(attempt, job))


def was_slowed(report: Report, asked_mb: float, end: float) -> bool:
    return _has_refaulted(report, SLOWED_REQUESTS * asked_mb, end)


def thrashes(report: Report, asked_mb: float, now: float) -> bool:
    return _has_refaulted(report, THRASHING_REQUESTS * asked_mb, now)


def _has_refaulted(report: Report, least_mb: float, now: float) -> bool:
    """Against the request, since one pass over files that another job dropped also refaults."""
    is_stalled = report.stalled_s > STALLED_SHARE * max(now - report.began, 1)
    return report.refaulted_mb > (least_mb / 2 if is_stalled else least_mb)


def _as_measured(job: Job, reports: Sequence[Report], killed_by_mb: float) -> Job:
    """`killed_by_mb` is Slurm's figure, where that is what it holds the job to."""
    is_whole = all(report.is_whole for report in reports)
    if is_whole and (vram_mb := max((mb for one in reports for mb in one.vram_mb), default=0)):
        reserves = any(report.reserves_vram for report in reports)
        job = replace(job, peak_vram_mb=vram_mb, vram_source="nvml", reserves_vram=reserves)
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
