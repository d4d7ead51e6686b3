"""`sfit sync`."""

import json
import time
from datetime import datetime
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json


def command(
    ctx: typer.Context,
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"],
            metavar="DATE",
            help="Read from this date. By default: from the last sync, or 30 days ago.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Learn finished jobs from the cluster's accounting. Safe to repeat."""
    from predictor import History
    from slurm_plugins.controller.learning import sync
    from slurm_plugins.controller.ledger import Ledger
    from slurm_plugins.controller.staging_reports import StagingReports

    state_dir = ctx.obj.state_dir
    with History(state_dir) as history:
        start = int(since.timestamp()) if since else None
        added = sync(
            state_dir,
            history,
            Ledger(state_dir),
            StagingReports(state_dir),
            int(time.time()),
            start,
        )
        counts = {"added": added, "stored": len(history)}
    print(json.dumps(counts) if as_json else "{added:,} new, {stored:,} in all".format(**counts))
