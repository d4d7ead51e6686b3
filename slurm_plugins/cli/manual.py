"""Print the man page.

To read it: sfit manual | man -l -
"""

from slurm_plugins.cli.help_files import man_page
from slurm_plugins.cli.options import CommandLine


def run(args: CommandLine) -> None:
    print(man_page(), end="")
