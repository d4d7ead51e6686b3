"""`sfit predict`."""

import json
import secrets
from typing import Annotated

import typer

from slurm_plugins.cli.explain import decision_lines
from slurm_plugins.cli.options import Json
from slurm_plugins.errors import SfitError

CONTEXT = {"ignore_unknown_options": True}


def command(
    ctx: typer.Context,
    sbatch_arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[SBATCH OPTIONS] SCRIPT [ARGUMENTS]", help="As you would give them to sbatch."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Say what would happen to a script's request if you submitted it now."""
    from slurm_plugins import api
    from slurm_plugins.slurm.submit import dry_run

    config = ctx.obj.config
    ticket = secrets.token_hex(8)
    refusal = dry_run(sbatch_arguments, ticket)
    decision = api.ask(config.endpoint, {"predict": ticket})["decision"]
    if decision is None:
        raise SfitError(
            refusal or "slurmctld did not ask slurmfit, so the job would go in as written"
        )
    if as_json:
        print(json.dumps(decision | {"refused": refusal or None}))
        return
    print("\n".join(decision_lines(decision)))
    if refusal:
        print(f"Slurm would refuse it: {refusal}")
