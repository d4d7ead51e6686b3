"""`sfit uninstall`."""

import math
from contextlib import nullcontext
from pathlib import Path

from slurm_plugins.cli import hosts
from slurm_plugins.errors import SfitError
from slurm_plugins.node.staged.stage_command import Parser
from slurm_plugins.setup.host import Host, Options, config_path
from slurm_plugins.setup.install_plan import alone_as_root
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.setup.uninstalling import Uninstall, UninstallOptions

ABOUT = (
    "Take slurmfit off this host, the controller first. It restores pending jobs, and waits for "
    "running ones that are cut and for staged data that is not saved."
)
SWITCHES = {
    "--reconfigure": "have Slurm read slurm.conf again if need be, and so finish in one run",
    "--purge": "also delete the configuration, the backups, the history and the models",
    "--force": "wait for nothing, even if slurmctld is down; what growing jobs need is kept",
}


def parser() -> Parser:
    parser = hosts.new_parser("uninstall", ABOUT)
    hosts.add_dry_run(parser)
    wait_help = "wait no longer than this; run it again to go on"
    parser.add_argument("--wait", type=int, metavar="SECONDS", help=wait_help)
    for name, what in SWITCHES.items():
        parser.add_argument(name, action="store_true", help=what)
    return parser


def run(argv: list[str], config: Path | None) -> int:
    options = parser().parse_args(argv)
    where = Options(config=config, root=options.root)
    if not Manifest.read(folder := config_path(where).parent).files:
        raise SfitError(f"{folder} has no record of an install; if it is elsewhere, add --config")
    wait_s = math.inf if options.wait is None else options.wait
    wishes = UninstallOptions(options.reconfigure, options.purge, options.force, wait_s)
    host = Host.survey(where)
    with nullcontext() if options.dry_run else alone_as_root(host):
        uninstall = Uninstall(host, wishes)
        uninstall.preview() if options.dry_run else uninstall.carry_out()
    return hosts.report(uninstall.plan, options)
