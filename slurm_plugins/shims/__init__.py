"""The code that runs inside Slurm's own daemons, and how to build it."""

import subprocess
from pathlib import Path

from slurm_plugins.errors import SfitError

SOURCES = Path(__file__).parent
JOB_SUBMIT = SOURCES / "job_submit.lua"


def build_spank_plugin(target: Path) -> None:
    """Compiles it against this machine's Slurm, the only release that will load it."""
    sources = sorted(SOURCES.glob("*.c"))
    options = ["-shared", "-fPIC", "-pthread", "-O2", "-Wall", "-Wextra"]
    try:
        done = subprocess.run(
            ["cc", *options, "-o", target, *sources], capture_output=True, text=True
        )
    except FileNotFoundError:
        raise SfitError("the SPANK plugin needs a C compiler; install gcc") from None
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "cc failed")
        raise SfitError(f"cannot build the SPANK plugin ({cause}); is libslurm-dev installed?")
