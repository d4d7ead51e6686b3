"""sfit model: the trained models, and which one is in use."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.upkeep import outcomes

if TYPE_CHECKING:
    from predictor.store.model_files import Training

app = typer.Typer(help="List the trained models, or go back to an earlier one.")


@app.command("list")
def list_models(ctx: typer.Context, as_json: Json = False) -> None:
    """List the models that are kept. A star marks the one in use."""
    from predictor import Models

    models = Models(ctx.obj.state_dir)
    choice, trainings = models.choice(), models.trainings()
    if as_json:
        uses = ((one, one.version == choice.version) for one in trainings)
        rows = [asdict(one) | {"in_use": used, "held": used and choice.held} for one, used in uses]
        print(json.dumps(rows))
        return
    width = max([len("Encoder"), *(len(one.label) for one in trainings)])
    if trainings:
        print(f"  Model  Trained             Jobs  Error  {'Encoder':{width}}  Trial")
    for one in trainings:
        star = "*" if one.version == choice.version else " "
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.trained_at))
        error = f"{2 ** one.errors[one.label] - 1:.0%}" if one.errors else "-"
        facts = f"{when}  {one.jobs:6,}  {error:>5}  {one.label:{width}}  {_verdict(one)}"
        print(f"{star} {one.version:5}  {facts}")
    if hold := outcomes.of_hold(choice):
        print(hold)
    elif not choice.version:
        print("No model is in use, so only steady scripts are cut. sfit train makes one.")


def _verdict(training: "Training") -> str:
    if not (trial := training.trial):
        return "-"
    if trial.objection:
        return f"worse than {trial.rival}: {trial.objection}"
    return f"no worse than {trial.rival}"


@app.command()
def rollback(
    ctx: typer.Context,
    version: Annotated[
        int | None,
        typer.Argument(help="The model to use, or 0 for none. By default, the one in use before."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Go back to an earlier model, and pause nightly training. A running service follows."""
    from predictor import Models

    models = Models(ctx.obj.state_dir)
    version = models.roll_back(version)
    print(json.dumps({"version": version}) if as_json else outcomes.of_hold(models.choice()))


@app.command()
def resume(ctx: typer.Context, as_json: Json = False) -> None:
    """Let nightly training replace the model again, after a rollback."""
    from predictor import Models

    was_held = Models(ctx.obj.state_dir).resume()
    if as_json:
        print(json.dumps({"was_held": was_held}))
    else:
        print("Nightly training is on again." if was_held else "Nightly training was not paused.")
