"""Print the man page.

To read it: sfit manual | man -l -
"""

import sys

from slurm_plugins.cli.help_files import man_page
from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser


def define(parser: Parser) -> None:
    parser.runs(run, json=False)


def run(args: CommandLine) -> None:
    sys.stdout.write(man_page())
