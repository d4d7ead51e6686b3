"""`sfit sweep`."""

import json
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.errors import SfitError, SlurmError


def command(
    ending: Annotated[
        str | None,
        typer.Option(metavar="JOBID", help="For EpilogSlurmctld: only this job, which is ending."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Restore jobs that slurmfit requeued, and free leftover holders. Needs no service."""
    from slurm_plugins.controller import rerun
    from slurm_plugins.slurm import holders, queue

    if ending:
        for job in queue.jobs(ending):
            rerun.requeue_if_killed(job, rerun.ACCOUNTING_LAG_S)
        return
    done, failed = rerun.sweep(queue.jobs())
    try:
        done += holders.remove_leftovers()
    except SlurmError as error:
        failed.append(f"holders or gates may be left: {error}")
    if as_json:
        print(json.dumps({"done": done, "failed": failed}))
    elif done:
        print("\n".join(done))
    if failed:
        raise SfitError("; ".join(failed))
