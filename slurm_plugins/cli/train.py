"""sfit train: fit a model to the stored history."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.cli.progress import progress_bar


def command(
    ctx: typer.Context,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Also tune the encoder on this site's scripts (LoRA).")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a model on the stored history. A running service swaps it in."""
    from predictor import train

    with progress_bar("Training") as progress:
        training = train(ctx.obj.state_dir, ctx.obj.config.sizing, adapt, progress)
    if as_json:
        print(json.dumps(asdict(training)))
        return
    print(f"Model {training.version} is in use. It learned from {training.jobs:,} jobs.")
    for encoder, error in training.errors.items():
        verdict = " (kept)" if encoder == training.label else ""
        print(f"  typical error on the latest jobs {2**error - 1:4.0%}, encoder {encoder}{verdict}")
