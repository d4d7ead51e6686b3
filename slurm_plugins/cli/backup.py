"""sfit backup: copy the state while the service runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep.state_folder import config_file


def command(
    ctx: typer.Context,
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Where to put it. By default, backup_dir."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Back up the databases, the models and the configuration, to a new folder in DIR."""
    from slurm_plugins.upkeep.backups import back_up

    if not (into := folder or ctx.obj.config.backup_dir):
        raise SfitError("name a folder for the backup, or set backup_dir in slurmfit.toml")
    backup = back_up(ctx.obj.state_dir, into, config_file(ctx.obj.config_path), keep=None)
    print(json.dumps({"backup": str(backup)}) if as_json else backup)
