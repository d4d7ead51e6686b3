"""Say what slurmfit would do to a job if you submitted it now.

No job is submitted.
"""

import os

from slurm_plugins.cli.explain import decision_lines
from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError


def define(parser: Parser) -> None:
    parser.runs(run)
    parser.pass_on("[SBATCH OPTIONS] SCRIPT [ARGUMENTS]", "As you would give them to sbatch.")
    parser.passes_unknown_options = True


def run(args: CommandLine) -> None:
    from slurm_plugins.slurm.submit import dry_run

    if not args.passed_on:
        raise SfitError("name a script, as in: sfit predict --mem=8G job.sh")
    ticket = os.urandom(8).hex()
    refusal = dry_run(args.passed_on, ticket)
    decision = args.ask({"predict": ticket})["decision"]
    if decision is None:
        raise SfitError(
            refusal or "slurmctld did not ask slurmfit, so the job would be submitted unchanged"
        )
    refused = [f"Slurm would refuse it: {refusal}"] if refusal else []
    args.show(decision | {"refused": refusal or None}, [*decision_lines(decision), *refused])
