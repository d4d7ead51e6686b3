"""sfit upkeep: the nightly work."""

import json
import signal
from dataclasses import asdict

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.exits import say
from slurm_plugins.upkeep.state_folder import config_file


def command(ctx: typer.Context, as_json: Json = False) -> None:
    """Sync, prune, retrain and back up. Cron or a timer runs it each night."""
    from slurm_plugins.upkeep import nightly
    from slurm_plugins.upkeep.state_folder import Busy

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up
    steps = []
    try:
        for step in nightly.run(
            ctx.obj.state_dir, ctx.obj.config, config_file(ctx.obj.config_path)
        ):
            steps.append(step)
            if step.failed:
                say(f"{step.name} failed: {step.outcome}")
            elif not as_json:
                print(f"{step.name}: {step.outcome}", flush=True)
    except Busy as busy:  # that run does the work, but the admin should hear if it is stuck
        say(str(busy))
    if as_json:
        print(json.dumps([asdict(step) for step in steps]))
    if any(step.failed for step in steps):
        raise typer.Exit(1)
