"""Install slurmfit on this host, or bring it up to date.

It restarts none of Slurm's daemons.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_plugins.cli import help_files
from slurm_plugins.cli.main import has_dependencies
from slurm_plugins.cli.options import CommandLine, add_host_options, print_plan
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from slurm_plugins.setup.host import Host

SWITCHES = {
    "--append-output": "Set JobFileAppend=1 for all jobs, so that a rerun keeps earlier output.",
    "--epilog": "Add slurmfit's Epilog to slurm.conf, for staging. Install on every node first.",
    "--force": "Go on even if nodes have not reported, or users other than root can edit the code.",
    "--backup-ready": "Confirm that you have run sfit install on each backup controller.",
}


def define(parser: Parser) -> None:
    add_host_options(parser)
    about = "Where the plugin and epilogs go, the same on each host. Usually /opt/slurmfit."
    parser.option("--prefix", "DIR", about, type=Path)
    about = "A slurmfit.so that was built on another host, if this one has no compiler."
    parser.option("--plugin", "FILE", about, type=Path)
    for flag, about in SWITCHES.items():
        parser.switch(flag, about)


def run(args: CommandLine) -> int:
    from slurm_plugins.setup.host import Host, HostRole
    from slurm_plugins.setup.install_plan import alone_as_root
    from slurm_plugins.setup.installing import Install, InstallOptions

    host = Host.survey(args.roles, args.config_path, args.root, args.prefix)
    if (args.append_output or args.epilog) and HostRole.CONTROLLER not in host.roles:
        raise SfitError("--append-output and --epilog edit slurm.conf; use them on the controller")
    options = InstallOptions(
        append_output=args.append_output,
        epilog=args.epilog,
        backup_ready=args.backup_ready,
        force=args.force,
        plugin=args.plugin,
        help_files=_help_files(host),
    )
    with nullcontext() if args.dry_run else alone_as_root(host):
        install = Install(host, options)
        install.prepare()
        if not args.dry_run:
            install.carry_out()
    return print_plan(install.plan, args)


def _help_files(host: "Host") -> dict[str, str]:
    if host.runs_slurmctld and not has_dependencies():
        raise SfitError("a controller needs slurmfit's dependencies; pip install without --no-deps")
    if host.roles == {"node"} or not has_dependencies():
        return {}
    return {
        "/usr/local/share/man/man1/sfit.1": help_files.man_page(),
        "/usr/local/share/bash-completion/completions/sfit": help_files.for_bash(),
        "/usr/local/share/zsh/site-functions/_sfit": help_files.for_zsh(),
        "/usr/local/share/fish/vendor_completions.d/sfit.fish": help_files.for_fish(),
    }
