"""Check this host and the cluster, and say how to fix each problem."""

import os
from collections import Counter
from dataclasses import asdict

from slurm_plugins.cli.options import CommandLine, add_host_options
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable


def define(parser: Parser) -> None:
    add_host_options(parser, dry_run=False)
    parser.switch("--quiet", "Show only problems.")


def run(args: CommandLine) -> int:
    from slurm_plugins.setup.doctor import Level, examine
    from slurm_plugins.setup.host import Host, HostRole

    host, uid = Host.survey(args.roles, args.config_path, args.root, prefix=None), os.geteuid()
    if uid and host.roles != {HostRole.LOGIN} and uid != host.slurm_account.pw_uid:
        raise SfitError("on a controller or a compute node, run this as root")
    counts, rows = Counter[Level](), []
    for check, finding in examine(host):
        counts[finding.level] += 1
        if args.quiet and finding.level is not Level.PROBLEM:
            continue
        rows.append({"check": check, **asdict(finding)})
        if not args.json:
            level = finding.level.upper() if finding.level is Level.PROBLEM else finding.level
            print(printable(f"{level:8} {check:15}{finding.says}"), flush=True)
            if finding.fix:
                print(printable(f"{'Fix:':>22}  {finding.fix}"))
    roles = [role for role in HostRole if role in host.roles]
    totals = ", ".join(f"{level}: {counts[level]}" for level in reversed(Level))
    summary = f"\nChecked this host as {' and '.join(roles)}. {totals.capitalize()}."
    args.show({"roles": roles, "findings": rows}, [] if args.quiet else summary)
    return int(counts[Level.PROBLEM] > 0)
