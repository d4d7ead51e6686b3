"""Say what one of your jobs asked for, what it was given, and why."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.override_text import as_options, option_for
from slurm_plugins.cli.parser import Parser
from slurm_plugins.printable import printable

NOTICED_WAIT_S = 1
ROLES = {"in": "input", "out": "output", "scratch": "scratch directory"}
BY_HAND = {"sized": "its memory was set by hand", "reshaped": "it was changed by hand"}
RESCUED_FOR = {
    "memory": "it needed more memory than slurmfit gave it",
    "gpu": "it failed on the GPU that slurmfit moved it to",
    "slow": "the cut left it too little memory to cache its files",
}


def define(parser: Parser) -> None:
    parser.option("job_id", "JOBID", "Such as 1234, or 1234_5 for a task of a job array.")


def run(args: CommandLine) -> None:
    answer = args.ask({"explain": args.job_id[:64]})
    args.show(answer, [*decision_lines(answer), *_outcome_lines(answer)])


def decision_lines(decision: dict[str, Any]) -> Iterator[str]:
    def size(key: str) -> str:
        return f"{decision['option']}={decision[key]}M"

    is_left = decision["action"] == "left"
    if decision.get("asked_mb") is not None:
        yield f"Asked:   {size('asked_mb')}"
    if decision["action"] == "cut" and decision.get("grows"):
        yield f"Booked:  {size('given_mb')}; it may grow in place, up to what it asked for"
    else:
        yield f"Given:   {'what it asked for' if is_left else size('given_mb')}"
    if is_left and decision.get("safe_mb") and not decision.get("changes"):
        mode = "" if decision["mode"] == "enforce" else f" (slurmfit is in {decision['mode']} mode)"
        yield f"Advice:  {size('safe_mb')}{mode}"
    yield f"Why:     {decision['why']}"
    if decision.get("last_defence") == "stopped":
        yield "         If the failures had another cause, an admin can run sfit stopped --lift."
    if task := decision.get("task"):
        yield printable(f"Task:    {task}")
    if called := decision.get("called"):
        yield printable(f"Read:    {', '.join(called)} (as they were at sbatch)")
    if (decision.get("input_bytes") or 0) >= 2**20:
        yield f"Inputs:  {decision['input_bytes'] / 2**20:,.1f} MB in the files that the job names"
    if gpu := decision.get("gpu"):
        yield _gpu_line(gpu)
    for one in decision.get("overrides", ()):
        lost = (
            f"; its {option_for(key)} gives way to {by}'s" for key, by in one["outranked"].items()
        )
        note = f" ({one['author']}: {one['reason']})" if "reason" in one else ""
        yield printable(f"Override {one['id']}: {as_options(one)}{note}{''.join(lost)}")
    if decision.get("staging_mb") and decision["action"] != "left":
        yield f"Staging: {decision['staging_mb']}M per node of the booking is for staging files"
    for role, paths in decision.get("added", {}).items():
        added = f"--stage-{role}={','.join(paths)}"
        yield printable(f"Rule:    an admin's rule adds {added}, if earlier runs show it is safe")
    if watched := decision.get("auto_staging"):
        is_staged = any(not row["unstaged"] for row in decision.get("staged", ()))
        # If it was staged on request, "not staged automatically" would read as a contradiction.
        if not is_staged or watched["state"] in ("chosen", "stopped"):
            yield from map(printable, _watching_lines(watched, decision["mode"]))


def _watching_lines(watched: dict[str, Any], mode: str) -> Iterator[str]:
    if watched["state"] != "chosen":
        until = " until it is edited" * (watched["state"] == "stopped")
        yield f"Script:  it is not staged automatically{until}: {watched['why']}"
    elif watched["staged_s"]:
        times = (
            f"{watched['staged_s']:,.1f} s with staging and {watched['unstaged_s']:,.1f} s without"
        )
        yield f"Script:  it takes {times}"
    else:
        verb = "should" if mode == "enforce" else f"is off in {mode} mode, but would"
        saving = f"{watched['gain_s']:,.0f} s of its {watched['unstaged_s']:,.0f} s"
        yield f"Script:  staging {verb} save {saving}"
    for one in watched["directories"]:
        # Files are counted after the run. By then the job may have renamed or removed them all.
        files = f"{one['files']:,} file{'s' * (one['files'] != 1)}"
        held = f"{files}, {_amount(int(one['bytes']))}, " if one["files"] else ""
        waited = f"{one['waited_s']:,.1f} s spent waiting"
        verdict = f"; not staged: {one['obstacle']}" if one["obstacle"] else ""
        path = _readable_path(one["template"])
        yield f"         {ROLES[one['role']]} {path}: {held}{waited}{verdict}"


def _readable_path(template: str) -> str:
    path = re.sub(r"%([1-9])s", r"$\1", template)
    return f"{path} (each such folder that the job makes)" if path.endswith("*") else path


def _gpu_line(gpu: dict[str, Any]) -> str:
    what = "left as it is"
    if gpu["is_moved"]:
        time_limit = f", with {gpu['minutes']} minutes" if gpu["minutes"] else ""
        what = f"moved to {gpu['fits']}{time_limit}"
    elif gpu["fits"]:
        what = f"{gpu['fits']} would hold it"
    return f"GPU:     asked for {gpu['asked']}; {what}: {gpu['why']}"


def _outcome_lines(answer: dict[str, Any]) -> Iterator[str]:
    for change in answer["changes"]:
        ours = f"sized again, to {change['size_mb']}M" if change["size_mb"] else "restored"
        what = BY_HAND.get(change["kind"]) or f"{ours}: {change['why']}"
        yield f"Then:    {datetime.fromtimestamp(change['time']):%b %d %H:%M:%S}, {what}"
    for attempt in answer["attempts"]:
        yield f"Attempt: {attempt['job_id']} {', '.join(_attempt_facts(attempt))}"
        if attempt["is_waiting"] or (attempt["waited_s"] or 0) >= NOTICED_WAIT_S:
            yield _wait_line(attempt)
    yield from map(printable, (line for row in answer["staged"] for line in _staging_lines(row)))
    yield from _rescue_lines(answer)
    is_pinned = any(one.keys() & {"pin_mb", "ceiling_mb"} for one in answer.get("overrides", ()))
    if not is_pinned and any(attempt["failed_while_cut"] for attempt in answer["attempts"]):
        yield "Note:    it failed while cut, so the next run of its script is not cut."


def _attempt_facts(attempt: dict[str, Any]) -> Iterator[str]:
    yield attempt["state"]
    if attempt["out_of_memory"]:
        where = " at the full size that it asked for" if attempt["could_grow"] else ""
        yield f"out of memory{where}"
    if attempt["peak_mem_mb"]:
        yield f"peak {attempt['peak_mem_mb']:.0f}M per node ({attempt['peak_source']})"
    if attempt["peak_vram_mb"]:
        yield f"{attempt['peak_vram_mb']:.0f}M per GPU"
    if attempt["could_grow"]:
        yield f"booked {attempt['booked_mb']:.0f}M"
    if attempt["grown_mb"]:
        yield f"grew to {attempt['grown_mb']:.0f}M"
    if attempt["limit_mb"]:
        yield f"limit {attempt['limit_mb']:.0f}M"


def _wait_line(attempt: dict[str, Any]) -> str:
    waited = f"{attempt['waited_s'] or 0:,.0f} s"
    if attempt["is_waiting"]:
        return f"Now:     it is waiting for memory on its node, {waited} so far"
    repaid = f"; its time limit was raised by {attempt['repaid_minutes']} min"
    return f"Waited:  {waited} for memory on its node{repaid * bool(attempt['repaid_minutes'])}"


def _rescue_lines(answer: dict[str, Any]) -> Iterator[str]:
    if answer["given_back"]:
        yield "Note:    its node could not let it grow. So before its script began, it went back"
        yield "         to the queue with the memory that it asked for."
    elif answer["rerun_failed"]:
        yield f"Failed:  {RESCUED_FOR[answer['rescued_for'] or 'memory']}, and its rerun failed."
        yield "         Files that its first attempt left may be the cause."
    elif answer["rescued"]:
        late = " It had ended by then, so it may have shown as failed." * answer["rescued_late"]
        why = RESCUED_FOR[answer["rescued_for"]]
        yield f"Rescued: {why}, so it was requeued with what it asked for.{late}"
    elif answer["action"] == "cut" and any(
        attempt["out_of_memory"] and not attempt["could_grow"] for attempt in answer["attempts"]
    ):
        yield "Note:    it ran out of memory after the cut, and was not rerun. Submit it again."


def _amount(size: int) -> str:
    if size < 2**10:
        return f"{size:,} byte{'s' * (size != 1)}"
    return f"{size / 2**10:,.0f} KB" if size < 2**20 else f"{size / 2**20:,.1f} MB"


def _duration(seconds: float) -> str:
    return "under 0.1 s" if seconds < 0.1 else f"{seconds:,.1f} s"


def _copying_facts(row: dict[str, Any]) -> Iterator[str]:
    tier, size, took = row["tier"], _amount(row["bytes_in"]), _duration(row["seconds_in"])
    if row.get("waited_s"):
        yield f"waited {row['waited_s']:,.0f} s for another job to save it"
    if row["cached"]:
        yield f"{size} was already in {tier}, and checking it took {took}"
    else:
        yield f"copied {size} to {tier} in {took}" if row["bytes_in"] else f"began empty in {tier}"
    if row["seconds_out"]:
        size, took = _amount(row["bytes_out"]), _duration(row["seconds_out"])
        saved = f"saved {size} to the shared directory"
        if row["saved_by"] == "agent":
            yield f"{saved} after the job ended, in {took}"
        else:
            last = f"{saved}, and the last save took {took}"
            yield last if row["bytes_out"] else "no new data to save"


def _staging_lines(row: dict[str, Any]) -> Iterator[str]:
    attempt = f", attempt {row['attempt'] + 1}" if row["attempt"] else ""
    what = f"{ROLES[row['role']]} {row['path']} (job {row['job_id']} on {row['node']}{attempt})"
    if not row["tier"]:
        why = f"was not staged: {row['unstaged']}" if row["unstaged"] else "is not copied yet"
        yield f"Staging: {what} {why}"
        return
    yield f"Staged:  {what}: {'; '.join(_copying_facts(row))}"
    yield from (f"         {remark}" for remark in row["remarks"] if remark)
    if row.get("crossed") and not row["is_asked"] and not row["remarks"]:
        yield f"         a local copy was not enough: {row['crossed']}"
    if row["unsaved"]:
        yield f"         not fully saved: {row['unsaved']}"
