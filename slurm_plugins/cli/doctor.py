"""`sfit doctor`."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from slurm_plugins.cli import hosts
from slurm_plugins.errors import SfitError
from slurm_plugins.node.staged.stage_command import Parser
from slurm_plugins.printable import printable
from slurm_plugins.setup.host import Host, HostRole, Options

ABOUT = "Check all that slurmfit assumes of this host and the cluster, and say how to fix each."


def parser() -> Parser:
    parser = hosts.new_parser("doctor", ABOUT)
    hosts.add_roles(parser)
    parser.add_argument("--quiet", action="store_true", help="show only problems")
    return parser


def run(argv: list[str], config: Path | None) -> int:
    from slurm_plugins.setup.doctor import Level, examine

    options = parser().parse_intermixed_args(argv)
    host = Host.survey(Options(tuple(options.roles), config, options.root))
    if (
        os.geteuid()
        and host.roles != {HostRole.LOGIN}
        and os.geteuid() != host.slurm_account.pw_uid
    ):
        raise SfitError("on a controller or a compute node, run this as root")
    counts, rows = Counter[Level](), []
    for check, finding in examine(host):
        counts[finding.level] += 1
        if options.quiet and finding.level is not Level.PROBLEM:
            continue
        rows.append({"check": check, **asdict(finding)})
        if not options.json:
            level = finding.level.upper() if finding.level is Level.PROBLEM else finding.level
            print(printable(f"{level:8} {check:15}{finding.says}"), flush=True)
            if finding.fix:
                print(printable(f"{'Fix:':>22}  {finding.fix}"))
    roles = [role for role in HostRole if role in host.roles]
    if options.json:
        print(json.dumps({"roles": roles, "findings": rows}))
    elif not options.quiet:
        tally = ", ".join(f"{level}: {counts[level]}" for level in reversed(Level))
        print(f"\nThis host, as {' and '.join(roles)}. {tally.capitalize()}.")
    return int(counts[Level.PROBLEM] > 0)
