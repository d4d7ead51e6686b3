"""Runs sbatch: for a job of our own, or to put a user's script to the controller as a test."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.accounting.attempt import ENDED_STATES

# The longest pause between checks of a job. slurmctld forgets an ended job after five minutes.
LONGEST_GAP_S = 30
# slurmctld may be restarted while we wait.
SILENT_FOR_S = 1800


def submit(script: Path, options: Sequence[str]) -> str:
    """Returns the job's id."""
    return commands.run("sbatch", *options, "--parsable", str(script)).strip().partition(";")[0]


def wait(job_id: str) -> str:
    """The state that the job ended in, or UNKNOWN if Slurm has forgotten it."""
    began = answered = time.monotonic()
    while True:
        try:
            state = commands.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T").strip()
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return "UNKNOWN"
            if time.monotonic() > answered + SILENT_FOR_S:
                raise
        else:
            if not state or (state in ENDED_STATES and state != "REQUEUED"):
                return state or "UNKNOWN"
            answered = time.monotonic()
        time.sleep(min(1 + (time.monotonic() - began) / 20, LONGEST_GAP_S))


def cancel_own(name: str) -> None:
    """Cancels the caller's jobs of this name. It is no error if Slurm does not answer."""
    with suppress(SlurmError):
        commands.run("scancel", f"--name={name}", f"--user={os.geteuid()}")


def dry_run(sbatch_arguments: Sequence[str], ticket: str) -> str:
    """Runs `sbatch --test-only` and returns its complaint, if it refused the job.

    So options, #SBATCH lines and the site's own hook all count exactly as they would. The ticket
    tells the service where to keep its answer; SLURM_ variables travel even under --export=NONE.
    """
    env = {**os.environ, "SLURM_SFIT_PREDICT": ticket}
    done = commands.execute(["sbatch", "--test-only", *sbatch_arguments], env)
    lines = commands.as_text(done.stderr).strip().splitlines()
    # Some complaints run over several lines, such as that for a missing `#!`.
    said = [line.removeprefix("sbatch: error: ") for line in lines[1:4]]
    return " ".join([*lines[:1], *said]) if done.returncode else ""
