"""List the trained models, or go back to an earlier one."""

from dataclasses import asdict
from itertools import starmap
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.parser import Parser
from slurm_plugins.report.table import aligned

if TYPE_CHECKING:
    from predictor.store.model_files import Training

HEADINGS = ("", "Model", "Trained", "Jobs", "Error", "Encoder", "Check on recent jobs")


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
    uses = [(one, one.version == choice.version) for one in trainings]
    lines = list(aligned([HEADINGS, *starmap(_cells, uses)], "<><>><<")) if uses else []
    if hold := outcomes.of_hold(choice):
        lines.append(hold)
    elif not choice.version:
        lines.append("No model is in use; sfit train makes one.")
        lines.append("Until then, only scripts whose past runs used about the same memory are cut.")
    records = [asdict(one) | {"in_use": used, "held": used and choice.held} for one, used in uses]
    args.show(records, lines)


def _cells(one: "Training", is_in_use: bool) -> list[str]:
    error = f"{2 ** one.errors[one.label] - 1:.0%}" if one.errors else "-"
    facts = [moment(one.trained_at), f"{one.jobs:,}", error, one.label, _verdict(one)]
    return ["*" if is_in_use else " ", str(one.version), *facts]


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
    args.show({"version": version}, outcomes.of_hold(models.choice()) or [])


def resume(args: CommandLine) -> None:
    """Let nightly training replace the model again, after a rollback."""
    from predictor import Models

    was_held = Models(args.state_dir).resume()
    text = "Nightly training is on again." if was_held else "Nightly training was not paused."
    args.show({"was_held": was_held}, text)
