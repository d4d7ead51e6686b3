"""An attempt from accounting as its user asked for it, whatever we made of its request."""

from collections.abc import Sequence
from dataclasses import replace

from predictor import Job
from slurm_plugins.controller import peaks
from slurm_plugins.controller.decision import Decision, shares_a_node
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.node_reports import Report
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import Cause, Per, State, Token


def as_asked(
    attempt: Attempt,
    decision: Decision | None = None,
    reports: Sequence[Report] = (),
    site: Site | None = None,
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
        shares = shares_a_node(token.per, attempt.alloc_cpus or job.cpus, job.nodes, job.gpus)
        asked_mb = token.asked_mb * shares
        given_mb = job.req_mem_mb if job.req_mem_mb != asked_mb else None
        job = replace(job, req_mem_mb=asked_mb, given_mem_mb=given_mb)
    if per_cpu and attempt.peak_per_cpu_mb and job.peak_mem_mb:
        needed_mb = attempt.peak_per_cpu_mb * (job.cpus or 1) / (job.nodes or 1)
        if needed_mb > max(job.peak_mem_mb + 1, job.needed_mem_mb or 0):
            job = replace(job, needed_mem_mb=needed_mb)
    return _with_fate(job, token, decision, reports) if token else job


def decision_behind(attempt: Attempt, ledger: Ledger) -> Decision | None:
    if token := Token.find(attempt.admin_comment):
        return ledger.decision(token.decision_id)
    # An empty comment was never ours: the job came while the service was away.
    return ledger.decision_of(attempt.job) if attempt.admin_comment else None


def _with_fate(job: Job, token: Token, decision: Decision | None, reports: Sequence[Report]) -> Job:
    """Each attempt may show the job's latest token. The one that was rescued is requeued."""
    was_rescued = job.state == "REQUEUED" and token.state in (State.OOM, State.RESCUED)
    was_cut = (job.given_mem_mb or 0) < (asked_mb := job.req_mem_mb or 0) and bool(job.given_mem_mb)
    was_slowed = any(peaks.was_slowed(report, asked_mb, job.end or 0) for report in reports)
    if was_slowed and not was_cut:  # a cut would only have it rescued, to be as slow again
        job = replace(job, needed_mem_mb=asked_mb or None)
    was_moved = token.is_moved or bool(token.move and was_rescued)
    if was_moved and token.move and token.move.minutes:
        job = replace(job, time_limit_s=60 * token.move.minutes)
    return replace(
        job,
        decision_id=token.decision_id,
        slowed=was_cut and (was_slowed or (was_rescued and token.cause is Cause.SLOW)),
        # Accounting may have lost the row of the step that was killed.
        out_of_memory=job.out_of_memory
        or (was_cut and was_rescued and token.cause is Cause.MEMORY),
        rescued_late=token.late,
        given_vram_mb=decision.gpu.fits_mb if was_moved and decision and decision.gpu else None,
        out_of_vram=was_rescued and token.cause is Cause.GPU,
    )
