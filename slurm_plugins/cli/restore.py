"""Replace the databases and the models with a backup.

Stop the service first. The files that are replaced are kept.
"""

from pathlib import Path

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser


def define(parser: Parser) -> None:
    parser.option("backup", "BACKUP", "A folder that sfit backup wrote.", type=Path)
    parser.switch("--check", "Only check that the backup is complete and undamaged.")


def run(args: CommandLine) -> None:
    from slurm_plugins.upkeep import backups
    from slurm_plugins.upkeep.state_folder import config_file

    if args.check:
        files = backups.check(args.backup)
        args.show({"files": files}, f"All {len(files)} files are intact.")
        return
    replaced = backups.restore(args.state_dir, args.backup, args.config.slurm_user)
    saved, present = args.backup / backups.CONFIG, config_file(args.config_path)
    differs = saved.exists() and (not present or present.read_bytes() != saved.read_bytes())
    lines = [
        "Restored. Start the service; it will read newer jobs from Slurm's accounting.",
        "The overrides and the mode are now as in the backup; see sfit override list.",
    ]
    if replaced:
        lines.append(f"The files that were replaced are in {replaced}.")
    if differs:
        lines.append(f"The configuration was left as it is, and differs from {saved}.")
    args.show({"replaced": replaced and str(replaced), "config_differs": differs}, lines)
