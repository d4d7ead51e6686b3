"""List the trained models, or go back to an earlier one."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.parser import Parser

if TYPE_CHECKING:
    from predictor.store.model_files import Training


def define(parser: Parser) -> None:
    parser.command("list", list_models)
    about = "The model to use, or 0 for none. By default, the one that was in use before."
    parser.command("rollback", rollback).option("version", "VERSION", about, nargs="?", type=int)
    parser.command("resume", resume)


def list_models(args: CommandLine) -> None:
    """List the models that are kept. A star marks the one in use."""
    from predictor import Models
    from slurm_plugins.upkeep import outcomes

    models = Models(args.state_dir)
    choice, trainings = models.choice(), models.trainings()
    if args.json:
        uses = ((one, one.version == choice.version) for one in trainings)
        rows = [asdict(one) | {"in_use": used, "held": used and choice.held} for one, used in uses]
        print(json.dumps(rows))
        return
    width = max([len("Encoder"), *(len(one.label) for one in trainings)])
    if trainings:
        print(
            f"  Model  Trained             Jobs  Error  {'Encoder':{width}}  Check on recent jobs"
        )
    for one in trainings:
        star = "*" if one.version == choice.version else " "
        when = moment(one.trained_at)
        error = f"{2 ** one.errors[one.label] - 1:.0%}" if one.errors else "-"
        facts = f"{when}  {one.jobs:6,}  {error:>5}  {one.label:{width}}  {_verdict(one)}"
        print(f"{star} {one.version:5}  {facts}")
    if hold := outcomes.of_hold(choice):
        print(hold)
    elif not choice.version:
        print("No model is in use; sfit train makes one.")
        print("Until then, only scripts whose past runs used about the same memory are cut.")


def _verdict(training: "Training") -> str:
    if not (trial := training.trial):
        return "-"
    if trial.objection:
        return f"worse than model {trial.rival}: {trial.objection}"
    return f"no worse than model {trial.rival}"


def rollback(args: CommandLine) -> None:
    """Go back to an earlier model, and pause nightly training.

    The service switches to that model without a restart.
    """
    from predictor import Models
    from slurm_plugins.upkeep import outcomes

    models = Models(args.state_dir)
    version = models.roll_back(args.version)
    print(json.dumps({"version": version}) if args.json else outcomes.of_hold(models.choice()))


def resume(args: CommandLine) -> None:
    """Let nightly training replace the model again, after a rollback."""
    from predictor import Models

    was_held = Models(args.state_dir).resume()
    text = "Nightly training is on again." if was_held else "Nightly training was not paused."
    args.show({"was_held": was_held}, text)
