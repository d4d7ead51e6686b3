"""The entry point of `sfit`."""

import sys

from slurm_plugins.exits import status_of


def main() -> int:
    return status_of(_run)


def _run() -> int:
    if sys.argv[1:2] == ["stage"]:  # it wraps every job, so it does not wait for Typer to load
        from slurm_plugins.node import stage_command

        return stage_command.run(sys.argv[2:], None)
    from slurm_plugins.cli import app

    return app.run(sys.argv[1:])
