"""sfit model: the trained models, and which one is in use."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json

app = typer.Typer(help="List the trained models, or go back to an earlier one.")


@app.command("list")
def list_models(ctx: typer.Context, as_json: Json = False) -> None:
    """List the models that are kept. A star marks the one in use."""
    from predictor import Models

    models = Models(ctx.obj.state_dir)
    current, trainings = models.current(), models.trainings()
    if as_json:
        print(json.dumps([asdict(one) | {"in_use": one.version == current} for one in trainings]))
        return
    if trainings:
        print("  Model  Trained             Jobs  Error  Encoder")
    for one in trainings:
        star = "*" if one.version == current else " "
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.trained_at))
        error = f"{2 ** one.errors[one.label] - 1:.0%}" if one.errors else "-"
        print(f"{star} {one.version:5}  {when}  {one.jobs:6,}  {error:>5}  {one.label}")
    if not current:
        print("No model is in use, so only steady scripts are cut. sfit train makes one.")


@app.command()
def rollback(
    ctx: typer.Context,
    version: Annotated[
        int | None,
        typer.Argument(help="The model to use, or 0 for none. By default, the one before."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Go back to an earlier model, until the next training. A running service follows."""
    from predictor import Models

    version = Models(ctx.obj.state_dir).roll_back(version)
    if as_json:
        print(json.dumps({"version": version}))
    else:
        print(f"Model {version} is in use." if version else "No model is in use.")
