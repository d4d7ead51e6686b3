"""What `sfit install`, `uninstall` and `doctor` share.

They run on compute nodes, which have no Typer, so like `sfit stage` they parse with argparse.
"""

import argparse
from pathlib import Path

from slurm_plugins.node.staged.stage_command import Parser
from slurm_plugins.setup.host import HostRole
from slurm_plugins.setup.install_plan import InstallPlan

ROLES = "controller, backup, node or login"


def new_parser(name: str, description: str | None) -> Parser:
    parser = Parser(prog=f"sfit {name}", description=description, allow_abbrev=False)
    root_help = (
        "put DIR before /etc, /opt, /usr and /var, for a trial; Slurm's files stay where they are"
    )
    parser.add_argument("--root", type=Path, metavar="DIR", help=root_help)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def add_roles(parser: Parser) -> None:
    what = f"{ROLES}; by default, as at the last install, or else as slurm.conf says"
    parser.add_argument("roles", nargs="*", type=_role, metavar="ROLE", help=what)


def add_dry_run(parser: Parser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show each change, and make none")


def report(plan: InstallPlan, options: argparse.Namespace) -> int:
    print((plan.as_json if options.json else plan.as_text)(dry_run=options.dry_run))
    return int(bool(plan.obstacles) or not plan.is_finished)


def _role(name: str) -> HostRole:
    if name not in list(HostRole):
        raise argparse.ArgumentTypeError(f"{name!r} is not {ROLES}")
    return HostRole(name)
