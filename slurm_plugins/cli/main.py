"""The entry point of `sfit`."""

import gc
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.exits import status_of

# These need the standard library alone, as compute nodes have no more, and `stage` wraps every job.
# Each module has `parser()` and `run(argv, config)`.
WITHOUT_TYPER = ("stage", "install", "doctor", "uninstall")


def main() -> int:
    gc.set_threshold(50_000)  # or a tenth of a short command goes on collecting during imports
    return status_of(_run)


def _run() -> int:
    arguments, config = sys.argv[1:], os.environ.get("SFIT_CONFIG")
    if arguments[:1] == ["--config"] and len(arguments) > 2:
        config, arguments = arguments[1], arguments[2:]
    if arguments and arguments[0] in WITHOUT_TYPER:
        module = import_module(f"slurm_plugins.cli.{arguments[0]}")
        return int(module.run(arguments[1:], Path(config) if config else None))
    if not find_spec("typer"):
        raise SfitError(
            f"installed without its dependencies, it has only {', '.join(WITHOUT_TYPER)}"
        )
    from slurm_plugins.cli import app

    return app.run(sys.argv[1:])
