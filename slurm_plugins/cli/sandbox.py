"""Run a small, real Slurm cluster in a folder, to try slurmfit on."""

import os
from pathlib import Path

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError


def define(parser: Parser) -> None:
    start = parser.command("up", up, json=False)
    stop = parser.command("down", down, json=False)
    enter = parser.command("run", run_inside, json=False)
    for command in (start, stop, enter):
        command.option("folder", "DIR", "The folder that holds the cluster.", type=Path)
    start.switch("--stock", "Start plain Slurm, without slurmfit.")
    start.switch(
        "--over-memory-kill", "Have Slurm kill jobs that exceed their booking, so none can grow."
    )
    enter.switch("--admin", "Run it as the admin, and not as the test user.")
    enter.pass_on("-- CMD", "The command and its arguments.")


def up(args: CommandLine) -> None:
    """Start a cluster of two nodes, with all its files under DIR.

    That is munge, MariaDB, slurmdbd, slurmctld, two slurmd and slurmfit.
    """
    from slurm_plugins.sandbox.cluster import Sandbox
    from slurm_plugins.sandbox.files import Enforcement

    enforcement = Enforcement.OVER_MEMORY_KILL if args.over_memory_kill else Enforcement.NONE
    Sandbox(args.folder).up(stock=args.stock, enforcement=enforcement)
    print(f"Up. Try: sfit sandbox run {args.folder} -- sinfo")


def down(args: CommandLine) -> None:
    """Stop the cluster. Its files stay, so that up can start it again."""
    from slurm_plugins.sandbox.cluster import Sandbox

    print("Down." if Sandbox(args.folder).down() else f"Nothing is up in {args.folder}.")


def run_inside(args: CommandLine) -> None:
    """Run CMD in the cluster, in DIR/home, with sfit on the PATH."""
    from slurm_plugins.sandbox.cluster import Sandbox

    if not args.passed_on:
        raise SfitError(f"name a command after --, as in: sfit sandbox run {args.folder} -- sinfo")
    sandbox = Sandbox(args.folder)
    argv = sandbox.command(*args.passed_on, user=sandbox.admin if args.admin else sandbox.user)
    os.execvp(argv[0], argv)
