"""The entry point of `sfit`: finds the command, reads its options and runs it.

Each command is a module of this folder. Its docstring is its help, and the first line of that is
its summary. `run(args)` runs it. `define(parser)` declares its options or subcommands, if it has
any. Slow imports go inside functions, so that `--help` is quick and works on a compute node.
"""

import gc
import os
import sys
from importlib import import_module

from slurm_plugins import __version__
from slurm_plugins.errors import SfitError

TYPE_CHECKING = False  # nothing slow, not even `typing`, is loaded before inputs are read ahead
if TYPE_CHECKING:
    from slurm_plugins.cli.parser import Parser

ABOUT = """Book less memory for Slurm jobs, let them grow in place, and stage their files.

A job is "cut" if Slurm books less memory for it than it asked for. Files are
"staged" if the job works on copies of them, on the node's own storage.
Every command takes --help."""
GROUPS = {
    "For people who run jobs": ("predict", "explain", "status", "report", "stage", "feed"),
    "To try slurmfit": ("replay", "sandbox"),
    "For admins: setting up": ("install", "doctor", "uninstall", "completion", "manual"),
    "For admins: choosing which jobs are changed": ("mode", "override", "stopped"),
    "For admins: history and models": (
        "history", "sync", "import", "train", "model", "prune", "forget", "backup", "restore",
    ),
    "Run by systemd, cron or Slurm": ("serve", "sweep", "upkeep"),
}  # fmt: skip
COMMANDS = [name for names in GROUPS.values() for name in names]
# These need the standard library alone, because compute nodes have no more.
NODE_COMMANDS = ("stage", "install", "doctor", "uninstall")
WITHOUT_JSON = ("completion", "manual", "serve")


def main() -> int:
    gc.set_threshold(50_000)  # or a short command spends a tenth of its time collecting garbage
    if sys.argv[1:3] == ["stage", "run"]:
        from staging import read_ahead

        read_ahead.start(sys.argv)
    from slurm_plugins.exits import status_of

    return status_of(lambda: run(sys.argv[1:]))


def run(words: list[str]) -> int:
    from slurm_plugins.cli.options import CommandLine

    args = CommandLine()
    try:
        parser().parse([*words, "--help"] if words in ([], ["stage"]) else words, args)
    except SystemExit:  # after --help or --version
        return 0
    if args.names[0] not in NODE_COMMANDS:
        if not has_dependencies():
            raise SfitError(
                f"installed without its dependencies, it has only {', '.join(NODE_COMMANDS)}"
            )
        # Or OpenMP's threads would spin while they wait for one another, on cores that others need.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # The terminal's encoding may lack the letters of a user's name.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return args.run(args) or 0
    except Exception as error:
        errors = sys.modules.get("predictor.errors")  # most commands never load the predictor
        if errors and isinstance(error, errors.PredictorError):
            raise SfitError(str(error)) from None
        raise


def has_dependencies() -> bool:
    from importlib.util import find_spec

    return find_spec("pydantic") is not None


def parser() -> "Parser":
    from pathlib import Path

    from slurm_plugins.cli.parser import Parser

    sfit = Parser("sfit", ABOUT)
    for flag, dest, metavar, about in (
        ("--state", "state_override", "DIR", "The folder that holds the history and the models."),
        ("--config", "config_path", "FILE", "Read this in place of /etc/slurmfit/slurmfit.toml."),
    ):
        variable = f"SFIT_{flag[2:].upper()}"
        about += f" Or set {variable}."
        sfit.option(flag, metavar, about, dest=dest, type=Path)
        sfit.set_defaults(**{dest: os.environ.get(variable) or None})
    version = f"slurmfit {__version__}"
    sfit.add_argument("--version", action="version", version=version, help="Print the version.")
    sfit.groups = GROUPS
    sfit.commands = dict.fromkeys(COMMANDS, _load)
    return sfit


def _load(name: str) -> "Parser":
    from slurm_plugins.cli.parser import Parser

    module = import_module(f"slurm_plugins.cli.{'import_' if name == 'import' else name}")
    command = Parser(f"sfit {name}", module.__doc__)
    if hasattr(module, "run"):
        command.runs(module.run, json=name not in WITHOUT_JSON)
    if hasattr(module, "define"):
        module.define(command)
    return command
