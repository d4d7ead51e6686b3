"""Print the script for Tab completion in a shell.

sfit install puts each script where its shell finds it.
"""

from slurm_plugins.cli import help_files
from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser

SHELLS = {"bash": help_files.for_bash, "zsh": help_files.for_zsh, "fish": help_files.for_fish}


def define(parser: Parser) -> None:
    parser.option("shell", None, "The shell.", choices=SHELLS)


def run(args: CommandLine) -> None:
    print(SHELLS[args.shell](), end="")
