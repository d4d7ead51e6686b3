"""An attempt from accounting as its user asked for it, whatever we made of its request."""

from collections.abc import Sequence
from dataclasses import replace

from predictor import Job
from slurm_plugins.controller import peaks
from slurm_plugins.controller.decision import Decision, shares_a_node
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.node_reports import GrowthReport, Report
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import Cause, Per, State, Token


def as_asked(
    attempt: Attempt,
    decision: Decision | None = None,
    reports: Sequence[Report] = (),
    site: Site | None = None,
    growth: GrowthReport | None = None,
) -> Job:
    """With what we saw of it at submit, and the best peaks that there are."""
    attempt = peaks.with_best_peaks(attempt, reports, site)
    job, token = attempt.job, Token.find(attempt.admin_comment)
    per_cpu = attempt.mem_per_cpu
    if decision:
        seen = decision.job
        job = replace(
            job,
            script=seen.script,
            arguments=seen.arguments,
            cpus=seen.cpus,
            gpus=seen.gpus,
            input_bytes=seen.input_bytes,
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


def decision_behind(attempt: Attempt, ledger: Ledger) -> Decision | None:
    if token := Token.find(attempt.admin_comment):
        return ledger.decision(token.decision_id)
    # An empty comment was never ours: the job came while the service was away.
    return ledger.decision_of(attempt.job) if attempt.admin_comment else None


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
    if growth and job.peak_source not in peaks.SOURCES and growth.used_mb > (job.peak_mem_mb or 0):
        needed_mb = job.needed_mem_mb if (job.needed_mem_mb or 0) > growth.used_mb else None
        job = replace(
            job, peak_mem_mb=growth.used_mb, needed_mem_mb=needed_mb, peak_source="sampled"
        )
    # With no report, as in a saved file, it was given at least what it used.
    used_mb = job.peak_mem_mb if job.peak_source != peaks.WITH_CACHE else None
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


def _with_fate(job: Job, token: Token, decision: Decision | None, reports: Sequence[Report]) -> Job:
    was_rescued = _was_requeued_by_us(job, token)
    if was_rescued and job.was_cut and token.cause is Cause.NODE:  # its script never began
        job = replace(
            job, out_of_memory=False, peak_mem_mb=None, needed_mem_mb=None, peak_source=None
        )
    was_held_to_cut, asked_mb = job.was_cut and not job.could_grow, job.req_mem_mb or 0
    was_slowed = any(peaks.was_slowed(report, asked_mb, job.end or 0) for report in reports)
    if was_slowed and not was_held_to_cut:  # it needs all that it had, and a cut would slow it
        needed_mb = max(job.grown_mem_mb or asked_mb, job.needed_mem_mb or 0)
        job = replace(job, needed_mem_mb=needed_mb or None)
    was_moved = token.is_moved or bool(token.move and was_rescued)
    if was_moved and token.move and token.move.minutes:
        job = replace(job, time_limit_s=60 * token.move.minutes)
    return replace(
        job,
        decision_id=token.decision_id,
        slowed=was_held_to_cut and (was_slowed or (was_rescued and token.cause is Cause.SLOW)),
        # Accounting may have lost the row of the step that was killed.
        out_of_memory=job.out_of_memory
        or (was_held_to_cut and was_rescued and token.cause is Cause.MEMORY),
        rescued_late=token.late,
        given_vram_mb=decision.gpu.fits_mb if was_moved and decision and decision.gpu else None,
        out_of_vram=was_rescued and token.cause is Cause.GPU,
    )
