"""Remove slurmfit from this host.

Run it on the controller first. It gives pending jobs their own requests back.
It waits for running jobs that were cut, and for staged output to be saved.
"""

import math
from contextlib import nullcontext

from slurm_plugins.cli.options import CommandLine, add_host_options, print_plan
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

SWITCHES = {
    "--reconfigure": "Have Slurm reread slurm.conf if that is needed, so that one run is enough.",
    "--purge": "Also delete the configuration, the backups, the history and the models.",
    "--force": "Do not wait, even if slurmctld is down. What growing jobs still need is kept.",
}


def define(parser: Parser) -> None:
    add_host_options(parser, roles=False)
    parser.option("--wait", "SECONDS", "Wait at most this long. Run it again to go on.", type=int)
    for flag, about in SWITCHES.items():
        parser.switch(flag, about)


def run(args: CommandLine) -> int:
    from slurm_plugins.setup.host import Host, config_path
    from slurm_plugins.setup.install_plan import alone_as_root
    from slurm_plugins.setup.manifest import Manifest
    from slurm_plugins.setup.uninstalling import Uninstall, UninstallOptions

    if not Manifest.read(folder := config_path(args.config_path, args.root).parent).files:
        raise SfitError(f"{folder} has no record of an install; if it is elsewhere, add --config")
    wait_s = math.inf if args.wait is None else args.wait
    options = UninstallOptions(args.reconfigure, args.purge, args.force, wait_s)
    host = Host.survey([], args.config_path, args.root, prefix=None)
    with nullcontext() if args.dry_run else alone_as_root(host):
        uninstall = Uninstall(host, options)
        uninstall.preview() if args.dry_run else uninstall.carry_out()
    return print_plan(uninstall.plan, args)
