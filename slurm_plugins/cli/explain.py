"""`sfit explain`."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import typer

from slurm_plugins.cli.options import Json

BY_HAND = {"sized": "its memory was set by hand", "reshaped": "it was changed by hand"}


def command(
    ctx: typer.Context,
    job_id: Annotated[str, typer.Argument(metavar="JOBID", help="1234, or 1234_5 for a task.")],
    as_json: Json = False,
) -> None:
    """Say what one of your jobs asked for, what it was given, and why."""
    from slurm_plugins.controller import api

    answer = api.ask(ctx.obj.config, {"explain": job_id[:64]})
    lines = [*decision_lines(answer), *_outcome_lines(answer)]
    print(json.dumps(answer) if as_json else "\n".join(lines))


def decision_lines(decision: dict[str, Any]) -> Iterator[str]:
    def size(key: str) -> str:
        return f"{decision['option']}={decision[key]}M"

    is_left = decision["action"] == "left"
    if decision.get("asked_mb") is not None:
        yield f"Asked:   {size('asked_mb')}"
    yield f"Given:   {'what it asked' if is_left else size('given_mb')}"
    if is_left and decision.get("safe_mb") and not decision.get("changes"):
        mode = "" if decision["mode"] == "enforce" else f" (slurmfit is in {decision['mode']} mode)"
        yield f"Advice:  {size('safe_mb')}{mode}"
    yield f"Why:     {decision['why']}"


def _outcome_lines(answer: dict[str, Any]) -> Iterator[str]:
    for change in answer["changes"]:
        what = (
            BY_HAND.get(change["kind"]) or f"sized again, to {change['size_mb']}M: {change['why']}"
        )
        yield f"Then:    {datetime.fromtimestamp(change['time']):%b %d %H:%M:%S}, {what}"
    for attempt in answer["attempts"]:
        facts = [attempt["state"]]
        if attempt["out_of_memory"]:
            facts.append("out of memory")
        if attempt["peak_mem_mb"]:
            facts.append(f"peak {attempt['peak_mem_mb']:.0f}M a node")
        if attempt["limit_mb"]:
            facts.append(f"limit {attempt['limit_mb']:.0f}M")
        yield f"Attempt: {attempt['job_id']} {', '.join(facts)}"
    if answer["rescued"]:
        late = " It had ended by then, so it may have shown as failed." * answer["rescued_late"]
        yield f"Rescued: our cut was too small, so it was requeued at its own request.{late}"
    elif answer["action"] == "cut" and any(
        attempt["out_of_memory"] for attempt in answer["attempts"]
    ):
        yield "Note:    it ran out of memory at our cut and has not been rerun. Submit it again."
