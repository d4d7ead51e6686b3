"""Say what slurmfit would do to a job if you submitted it now.

No job is submitted.
"""

import os
import re

from slurm_plugins.cli.explain import decision_lines
from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError


def define(parser: Parser) -> None:
    parser.pass_on("[SBATCH OPTIONS] SCRIPT [ARGUMENTS]", "As you would give them to sbatch.")
    parser.passes_unknown_options = True


def run(args: CommandLine) -> None:
    from slurm_plugins.slurm.submit import dry_run

    if not args.passed_on:
        raise SfitError("name a script, as in: sfit predict --mem=8G job.sh")
    ticket = os.urandom(8).hex()
    refusal = dry_run(args.passed_on, ticket)
    decision = args.ask({"predict": ticket})["decision"]
    cause = re.sub(" ?allocation failure: ", "; ", refusal.removeprefix("sbatch: error: "))
    refused = f"Slurm would refuse this job: {cause.removeprefix('; ')}"
    if decision is None:
        unasked = "slurmctld did not ask slurmfit, so the job would be submitted unchanged"
        raise SfitError(refused if refusal else unasked)
    lines = [refused] if refusal else []
    is_mistyped_partition = refusal and decision["reason"] == "unknown_partition"
    if not is_mistyped_partition:
        lines += decision_lines(decision)
    args.show(decision | {"refused": refusal or None}, lines)
