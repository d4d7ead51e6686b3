"""sfit prune: apply the retention settings now."""

import json
import time
from dataclasses import asdict

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.upkeep import outcomes
from slurm_plugins.upkeep.state_folder import with_history


def command(ctx: typer.Context, as_json: Json = False) -> None:
    """Delete the jobs and scripts that are older than keep_jobs_days and keep_scripts_days."""
    from slurm_plugins.upkeep.prune import prune

    removed = prune(with_history(ctx.obj.state_dir), ctx.obj.config, int(time.time()))
    print(
        json.dumps(asdict(removed)) if as_json else f"{outcomes.of_pruning(removed).capitalize()}."
    )
