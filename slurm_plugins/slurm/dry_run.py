"""Puts a script before the controller without submitting it."""

import os
import subprocess
from collections.abc import Sequence

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm.commands import TIMEOUT_S, as_text


def dry_run(sbatch_arguments: Sequence[str], ticket: str) -> str:
    """Runs `sbatch --test-only` and returns its complaint, if it refused the job.

    So options, #SBATCH lines and the site's own hook all count exactly as they would. The ticket
    tells the service where to keep its answer; SLURM_ variables travel even under --export=NONE.
    """
    try:
        done = subprocess.run(
            ["sbatch", "--test-only", *sbatch_arguments],
            env={**os.environ, "SLURM_SFIT_PREDICT": ticket},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
        )
    except OSError as error:
        raise SlurmError(f"cannot run sbatch: {error.strerror}; is Slurm on the PATH?") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"sbatch gave no answer in {TIMEOUT_S} s") from None
    lines = as_text(done.stderr).strip().splitlines()
    return lines[0] if done.returncode and lines else ""
