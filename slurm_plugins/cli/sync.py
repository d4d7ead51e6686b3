"""`sfit sync`."""

import json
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
    from slurm_plugins.controller.learner import sync_once

    with History(ctx.obj.state_dir) as history:
        added = sync_once(ctx.obj.state_dir, history, int(since.timestamp()) if since else None)
        counts = {"added": added, "stored": len(history)}
    print(json.dumps(counts) if as_json else "{added:,} new, {stored:,} in all".format(**counts))
