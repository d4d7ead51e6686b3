"""Back up the databases, the models and the configuration.

The backup goes to a new folder in DIR. The service may keep running.
"""

from pathlib import Path

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError


def define(parser: Parser) -> None:
    parser.option("folder", "DIR", "By default, backup_dir in slurmfit.toml.", nargs="?", type=Path)


def run(args: CommandLine) -> None:
    from slurm_plugins.upkeep.backups import back_up
    from slurm_plugins.upkeep.state_folder import config_file

    if not (into := args.folder or args.config.backup_dir):
        raise SfitError("name a folder for the backup, or set backup_dir in slurmfit.toml")
    backup = back_up(args.state_dir, into, config_file(args.config_path), keep=None)
    args.show({"backup": str(backup)}, str(backup))
