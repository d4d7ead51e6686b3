"""`sfit mode`."""

import json
import time
from enum import StrEnum
from typing import Annotated

import typer

from slurm_plugins.cli import ordering
from slurm_plugins.cli.options import Json
from slurm_plugins.errors import SfitError

# By then the service has stopped cutting, and its last cut is in the queue.
SERVICE_LAG_S = 0.6


class Choice(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ADVISE = "advise"
    ENFORCE = "enforce"
    DEFAULT = "default"


def command(
    ctx: typer.Context,
    mode: Annotated[
        Choice | None,
        typer.Argument(
            help="`default` hands the choice back to slurmfit.toml.", show_default=False
        ),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the audit log.")] = "",
    as_json: Json = False,
) -> None:
    """Show or set the site's mode. `off` stops all cutting at once, and restores pending jobs."""
    answer = ordering.give(ctx.obj, action="mode", mode=mode and mode.value, reason=reason)
    lines, failed = [f"The mode is {answer['mode']}."], list[str]()
    if answer["mode"] != answer["configured"]:
        lines.append(f"slurmfit.toml says {answer['configured']}; sfit mode default returns to it.")
    elif mode not in (None, Choice.DEFAULT, answer["mode"]):
        lines.append("slurmfit.toml says off, which wins.")
    if mode is Choice.OFF:
        answer["running"], failed = _restore()
        lines.append(
            f"Pending jobs have their own requests. Running jobs that we changed, which can still "
            f"be rescued: {answer['running']}."
        )
    if failed:
        raise SfitError(f"the mode is off, but {'; '.join(failed[:3])}")
    print(json.dumps(answer) if as_json else "\n".join(lines))


def _restore() -> tuple[int, list[str]]:
    """Here too, as the service may be down. A failure counts only if the job still waits."""
    from slurm_plugins.controller import restore_request
    from slurm_plugins.slurm import queue

    time.sleep(SERVICE_LAG_S)
    restore_request.restore_pending(queue.jobs())
    jobs = [job for job in queue.jobs() if restore_request.is_changed(job)]
    return sum(not job.is_pending for job in jobs), restore_request.restore_pending(jobs)[1]
