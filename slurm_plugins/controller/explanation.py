"""A decision and what came of it, as the API's answer and as a line for sbatch's terminal."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from predictor.estimate import STOPPED, UNCUT_AFTER_FAILURE
from predictor.past.called_files import names_in
from slurm_plugins.config import Mode
from slurm_plugins.controller.learner import Learner, decision_behind
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.overrides import winners
from slurm_plugins.policy.staging_request import StagingRequest
from slurm_plugins.slurm import queue
from slurm_plugins.slurm.accounting import Attempt, attempts_of
from slurm_plugins.slurm.site import user_name
from slurm_plugins.slurm.token import Cause, Per, State, Token
from slurm_plugins.store.decisions import RequestChange
from slurm_plugins.store.overrides import OverrideStore

OPTION = {Per.NODE: "--mem", Per.CPU: "--mem-per-cpu", Per.GPU: "--mem-per-gpu"}
LAST_DEFENCE = {UNCUT_AFTER_FAILURE: "uncut_after_failure", STOPPED: "stopped"}
# An array may have a hundred thousand. Those that ran out of memory are shown first.
MOST_ROWS = 50
UNSEEN = "it was submitted while slurmfit was off or did not answer in time"
LOST = "the reason is not among the stored decisions"


def describe(decision: Decision, store: OverrideStore, is_admin: bool) -> dict[str, Any]:
    return {
        "mode": decision.mode,
        "action": _action(decision.state),
        "option": OPTION[decision.per],
        "asked_mb": decision.asked_mb,
        "given_mb": decision.given_mb,
        "safe_mb": decision.safe_mb,
        "grows": decision.grows,
        "reason": decision.reason and decision.reason.name.lower(),
        "last_defence": LAST_DEFENCE.get(decision.why),
        "why": decision.why,
        "input_bytes": decision.job.input_bytes,
        "called": names_in(decision.job.called),
        "task": decision.job.task,
        "gpu": decision.gpu and asdict(decision.gpu),
        "overrides": _overrides(decision, store, is_admin),
        "staging_mb": decision.staging_mb,
        "added": {
            role: paths
            for role, paths in StagingRequest.parse(decision.plan).by_role.items()
            if paths
        },
    }


def watching(
    decision: Decision, learner: Learner, is_auto: bool, attempts: Sequence[Attempt] = ()
) -> dict[str, Any]:
    """What is known now of staging its script unasked, in a job such as this one."""
    plan = StagingRequest.parse(decision.plan)
    verdict = learner.staged.watched.verdict(decision.job.user or "", plan.key or plan.about)
    if not verdict:
        return {"auto_staging": None}
    job = attempts[-1].job if attempts else decision.job
    verdict = verdict.for_job(job.nodes or 1, "_" in (job.job_id or ""), is_auto)
    facts = _picked(verdict, "state", "why", "gain_s", "unstaged_s", "staged_s")
    return {"auto_staging": facts | {"directories": [asdict(one) for one in verdict.choices]}}


def advice(decision: Decision) -> str:
    """It never holds the word `job` before a number, which submitit would take for the id."""
    if decision.mode in (Mode.OFF, Mode.OBSERVE):
        return ""
    return ". ".join(filter(None, (_memory_advice(decision), _gpu_advice(decision))))


def _gpu_advice(decision: Decision) -> str:
    if not (gpu := decision.gpu) or not gpu.fits:
        return ""
    if gpu.is_moved:
        return f"slurmfit: moved it to {gpu.fits}. If that is too small, it is rerun as you asked"
    return f"slurmfit: it needs about {gpu.need_mb} MB a GPU, so {gpu.fits} would hold it"


def _memory_advice(decision: Decision) -> str:
    if decision.why in LAST_DEFENCE:
        return f"slurmfit: {decision.why}"
    if decision.safe_mb is None:
        return ""
    asked, safe = (f"{OPTION[decision.per]}={mb}M" for mb in (decision.asked_mb, decision.safe_mb))
    if decision.state is State.CUT:
        remedy = "it grows, up to what you asked" if decision.grows else "it is rerun as you asked"
        return f"slurmfit: cut {asked} to {safe}. If that is too little, {remedy}"
    if decision.state is State.RAISED:
        return f"slurmfit: raised {asked} to {safe}, as {decision.why}"
    return f"slurmfit: you ask {asked}; earlier runs suggest {safe}"


def explain(
    job_id: str, uid: int, is_admin: bool, learner: Learner, store: OverrideStore, is_auto: bool
) -> dict[str, Any]:
    decisions, staged = learner.decisions, learner.staged
    attempts, queued = _look_up(job_id)
    if not is_admin:  # someone else's job and no job at all get the same answer
        attempts = [attempt for attempt in attempts if attempt.job.user == user_name(uid)]
        queued = [job for job in queued if job.uid == uid]
    if not attempts and not queued:
        raise SfitError(f"{'there is' if is_admin else 'you have'} no job {job_id}")
    tokens = [job.token for job in queued]
    tokens += filter(None, (Token.find(attempt.admin_comment) for attempt in reversed(attempts)))
    decision = (
        decisions.decision(tokens[0].decision_id)
        if tokens
        else decision_behind(attempts[-1], decisions)
    )
    answer: dict[str, Any] = {"action": "left", "why": LOST if tokens else UNSEEN}
    changes = []
    if decision:
        answer = describe(decision, store, is_admin)
        answer |= watching(decision, learner, is_auto, attempts)
        changes = [c for c in decisions.changes(decision.id) if _concerns(c, job_id)][-MOST_ROWS:]
    if tokens and tokens[0].asked_mb:  # the token is newer than the decision, and outlives it
        token = tokens[0]
        action = "left" if token.given_mb == token.asked_mb else _action(token.state)
        answer |= {"action": action, "option": OPTION[token.per]}
        answer |= {"asked_mb": token.asked_mb, "given_mb": token.given_mb, "grows": token.grows}
    if tokens and answer.get("gpu"):
        answer["gpu"]["is_moved"] = tokens[0].move is not None
    requeues = [token for token in tokens if token.state in (State.OOM, State.RESCUED)]
    rescues = [token for token in requeues if token.cause is not Cause.NODE]
    rerun_failed = _has_a_failed_rerun(attempts)
    owner = user_name(queued[0].uid) if queued else attempts[0].job.user or ""
    jobs = [attempt.job for attempt in attempts] + ([decision.job] if decision else [])
    first_submit = min((job.submit or 0 for job in jobs), default=0)
    attempts.sort(key=lambda attempt: not attempt.job.out_of_memory)
    return {
        "job_id": job_id,
        **answer,
        "rescued": bool(rescues),
        "rescued_for": rescues[0].cause if rescues else None,
        "rescued_late": any(token.late for token in tokens),
        "rerun_failed": rerun_failed,
        "given_back": len(requeues) > len(rescues),
        "changes": [_picked(c, "time", "job_id", "kind", "size_mb", "why") for c in changes],
        "attempts": [_attempt(attempt, decision, learner) for attempt in attempts[:MOST_ROWS]],
        "staged": staged.of(owner, job_id, first_submit, MOST_ROWS),
    }


def _look_up(job_id: str) -> tuple[list[Attempt], list[queue.QueuedJob]]:
    """The queue knows a new job seconds before accounting does, and while slurmdbd is away."""
    try:
        attempts = attempts_of(job_id)
    except SlurmError:
        attempts = []
        if not queue.jobs(job_id):
            raise
    return attempts, queue.jobs(job_id)


def _has_a_failed_rerun(attempts: list[Attempt]) -> bool:
    """`attempts` are oldest first. Each task of an array has its own."""
    last = {attempt.job.job_id: attempt for attempt in attempts}
    return any(attempt.job.has_failed and _is_a_rerun(attempt) for attempt in last.values())


def _is_a_rerun(attempt: Attempt) -> bool:
    token = Token.find(attempt.admin_comment)
    return token is not None and token.state is State.RESCUED and token.cause is not Cause.NODE


def _action(state: State) -> str:
    if state in (State.LEFT, State.OPEN):
        return "left"
    return "raised" if state is State.RAISED else "cut"


def _concerns(change: RequestChange, job_id: str) -> bool:
    is_one_task = "_" in change.job_id and "[" not in change.job_id
    return "_" not in job_id or not is_one_task or change.job_id == job_id


def _picked(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _overrides(decision: Decision, store: OverrideStore, is_admin: bool) -> list[dict[str, Any]]:
    """The winner first. A reason is the admins' own note, and may speak of other people."""
    matched = sorted(store.with_ids(decision.overrides), key=lambda one: one.rank, reverse=True)
    deciders = winners(matched)
    hidden = set() if is_admin else {"author", "reason"}
    return [
        {key: value for key, value in one.as_json().items() if key not in hidden}
        | {"outranked": {key: deciders[key] for key in one.settings if deciders[key] != one.id}}
        for one in matched
    ]


def _attempt(attempt: Attempt, decision: Decision | None, learner: Learner) -> dict[str, Any]:
    job, growth = learner.measure(attempt, decision), learner.growth_of(attempt)
    return {
        "job_id": job.job_id,
        "state": job.state,
        "limit_mb": job.limit_mb,
        "booked_mb": attempt.job.req_mem_mb,
        "could_grow": job.could_grow,
        "grown_mb": job.grown_mem_mb,
        "waited_s": job.waited_s,
        "is_waiting": bool(growth and growth.is_waiting and not attempt.has_ended),
        "repaid_minutes": growth.repaid_minutes if growth else 0,
        "failed_while_cut": job.was_cut and job.has_failed and not job.rescued_late,
        "peak_mem_mb": job.peak_mem_mb,
        "needed_mem_mb": job.needed_mem_mb,
        "peak_source": job.peak_source,
        "peak_vram_mb": job.peak_vram_mb,
        "out_of_memory": job.out_of_memory,
    }
