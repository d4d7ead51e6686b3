"""sfit train: fit a model to the stored history."""

import json
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.cli.progress import progress_bar
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep import outcomes

if TYPE_CHECKING:
    from predictor.store.model_files import Training


def command(
    ctx: typer.Context,
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- OPTION...]", help="With --sbatch: more options for sbatch."),
    ] = None,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Also tune the encoder on this site's scripts (LoRA).")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Use the new model even if it does worse.")
    ] = False,
    sbatch: Annotated[
        bool, typer.Option("--sbatch", help="Do the work in a Slurm job, and wait for it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a model, and swap it in if it does no worse on the latest jobs than the one in use."""
    from predictor import Models, train
    from slurm_plugins.upkeep.training_job import train_by_sbatch

    if options and not sbatch:
        raise SfitError(f"{options[0]!r} is not expected; options for sbatch need --sbatch")
    state_dir, config = ctx.obj.state_dir, ctx.obj.config
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up
    if sbatch:
        training = train_by_sbatch(
            state_dir, config, options or (), adapt=adapt, force=force, on_submit=_announce
        )
    else:
        with progress_bar("Training") as progress:
            training = train(state_dir, config.sizing, adapt, progress, force=force)
    choice = Models(state_dir).choice()
    if as_json:
        print(json.dumps(asdict(training) | {"in_use": choice.version == training.version}))
    else:
        print(outcomes.of_training(training, choice))
        _print_details(training)


def _announce(job_id: str) -> None:
    if sys.stderr.isatty():
        print(f"Waiting for job {job_id}. Ctrl-C cancels it.", file=sys.stderr)


def _print_details(training: "Training") -> None:
    for encoder, error in training.errors.items():
        verdict = " (kept)" if encoder == training.label else ""
        print(f"  typical error on the latest jobs {2**error - 1:4.0%}, encoder {encoder}{verdict}")
    if not (trial := training.trial):
        return
    who = "neither model" if trial.unseen else "both models"
    print(f"Replayed on {trial.jobs:,} recent jobs that {who} had seen:")
    for version, score in ((training.version, trial.score), (trial.rival, trial.rival_score)):
        share = score.held_gb_hours / trial.asked_gb_hours
        print(f"  model {version} held {share:.1%} of the memory asked, and killed {score.kills:,}")
