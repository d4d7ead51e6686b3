"""Train a new model on the history.

It replaces the model in use if it does no worse on the latest jobs.
"""

import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine, progress_bar
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from predictor.store.model_files import Training


def define(parser: Parser) -> None:
    parser.switch("--adapt", "Also fine-tune the script encoder on this site's scripts (LoRA).")
    parser.switch("--force", "Use the new model even if it does worse.")
    parser.switch("--sbatch", "Train in a Slurm job, and wait for it.")
    parser.pass_on("[-- OPTION...]", "With --sbatch: more options for sbatch.")


def run(args: CommandLine) -> None:
    from predictor import Models, train
    from slurm_plugins.upkeep import outcomes
    from slurm_plugins.upkeep.training_job import train_by_sbatch

    options, adapt, force = args.passed_on, args.adapt, args.force
    if options and not args.sbatch:
        raise SfitError(f"{options[0]!r} is not expected; options for sbatch need --sbatch")
    state_dir, config = args.state_dir, args.config
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    if args.sbatch:
        training = train_by_sbatch(
            state_dir, config, options, adapt=adapt, force=force, on_submit=_announce
        )
    else:
        with progress_bar("Training") as progress:
            training = train(state_dir, config.sizing, adapt, progress, force=force)
    choice = Models(state_dir).choice()
    record = asdict(training) | {"in_use": choice.version == training.version}
    args.show(record, [outcomes.of_training(training, choice), *_details(training)])


def _announce(job_id: str) -> None:
    if sys.stderr.isatty():
        print(f"Waiting for job {job_id}. Ctrl-C cancels it.", file=sys.stderr)


def _details(training: "Training") -> Iterator[str]:
    for encoder, error in training.errors.items():
        verdict = " (kept)" if encoder == training.label else ""
        yield f"  typical error on the latest jobs {2**error - 1:4.0%}, encoder {encoder}{verdict}"
    if not (trial := training.trial):
        return
    who = "neither model" if trial.unseen else "both models"
    yield f"Replayed on {trial.jobs:,} recent jobs that {who} had seen:"
    for version, score in ((training.version, trial.score), (trial.rival, trial.rival_score)):
        share = score.held_gb_hours / trial.asked_gb_hours
        booked = f"booked {share:.1%} of the memory asked for"
        yield f"  model {version} {booked}, and too little for {score.kills:,} jobs"
