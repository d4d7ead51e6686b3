"""sfit restore: go back to a backup."""

import json
from pathlib import Path
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.upkeep.state_folder import config_file


def command(
    ctx: typer.Context,
    backup: Annotated[Path, typer.Argument(metavar="BACKUP", help="What sfit backup wrote.")],
    check: Annotated[
        bool, typer.Option("--check", help="Only check that the backup is whole.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Replace the state with a backup. Stop the service first. What is replaced is kept."""
    from slurm_plugins.upkeep import backups
    from slurm_plugins.upkeep.backups import restore

    if check:
        files = backups.check(backup)
        print(json.dumps({"files": files}) if as_json else f"All {len(files)} files are whole.")
        return
    replaced = restore(ctx.obj.state_dir, backup, ctx.obj.config.slurm_user)
    saved, present = backup / backups.CONFIG, config_file(ctx.obj.config_path)
    differs = saved.exists() and (not present or present.read_bytes() != saved.read_bytes())
    if as_json:
        print(json.dumps({"replaced": replaced and str(replaced), "config_differs": differs}))
        return
    print("Restored. Start the service, and it catches up with accounting.")
    print("Overrides and any sfit mode are now the backup's; see sfit override list.")
    if replaced:
        print(f"The files that were replaced are in {replaced}.")
    if differs:
        print(f"The configuration was left as it is, and differs from {saved}.")
