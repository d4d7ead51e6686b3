"""`sfit install`."""

from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

from slurm_plugins.cli import hosts
from slurm_plugins.errors import SfitError
from slurm_plugins.node.staged.stage_command import Parser
from slurm_plugins.setup.host import Host, HostRole, Options
from slurm_plugins.setup.install_plan import alone_as_root
from slurm_plugins.setup.installing import Install, InstallOptions

ABOUT = "Put slurmfit on this host, or bring it up to date. It restarts none of Slurm's daemons."
SWITCHES = {
    "--append-output": "set JobFileAppend=1 for all jobs, so that a rerun keeps earlier output",
    "--epilog": "add our Epilog to slurm.conf, for staging, once every node has it",
    "--force": "go on though nodes have not reported, or others than root can change the code",
    "--backup-ready": "each backup controller has had sfit install",
}


def parser() -> Parser:
    parser = hosts.new_parser("install", ABOUT)
    hosts.add_roles(parser)
    hosts.add_dry_run(parser)
    prefix_help = "where the plugin and the epilogs go, the same on each host (/opt/slurmfit)"
    parser.add_argument("--prefix", type=Path, metavar="DIR", help=prefix_help)
    plugin_help = "a slurmfit.so from another host, where there is no compiler"
    parser.add_argument("--plugin", type=Path, metavar="FILE", help=plugin_help)
    for name, what in SWITCHES.items():
        parser.add_argument(name, action="store_true", help=what)
    return parser


def run(argv: list[str], config: Path | None) -> int:
    options = parser().parse_intermixed_args(argv)
    host = Host.survey(Options(tuple(options.roles), config, options.root, options.prefix))
    if (options.append_output or options.epilog) and HostRole.CONTROLLER not in host.roles:
        raise SfitError("--append-output and --epilog edit slurm.conf; use them on the controller")
    wishes = InstallOptions(
        append_output=options.append_output,
        epilog=options.epilog,
        backup_ready=options.backup_ready,
        force=options.force,
        plugin=options.plugin,
        help_files=_help_files(host),
    )
    with nullcontext() if options.dry_run else alone_as_root(host):
        install = Install(host, wishes)
        install.prepare()
        if not options.dry_run:
            install.carry_out()
    return hosts.report(install.plan, options)


def _help_files(host: Host) -> dict[str, str]:
    if host.runs_slurmctld and not find_spec("typer"):
        raise SfitError("a controller needs slurmfit's dependencies; pip install without --no-deps")
    if host.roles == {HostRole.NODE} or not find_spec("typer"):
        return {}
    from slurm_plugins.cli import completion, manual, outline

    sfit = outline.of_sfit()
    return {
        "/usr/local/share/man/man1/sfit.1": manual.as_roff(sfit),
        "/usr/local/share/bash-completion/completions/sfit": completion.for_bash(sfit),
        "/usr/local/share/zsh/site-functions/_sfit": completion.for_zsh(sfit),
        "/usr/local/share/fish/vendor_completions.d/sfit.fish": completion.for_fish(sfit),
    }
