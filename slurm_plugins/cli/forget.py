"""sfit forget: delete what is known of one user."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from slurm_plugins.upkeep import outcomes
from slurm_plugins.upkeep.state_folder import with_history


def command(
    ctx: typer.Context,
    user: Annotated[str, typer.Argument(metavar="USER", help="The name, as sacct prints it.")],
    as_json: Json = False,
) -> None:
    """Delete a user's jobs, scripts and decisions. No sync or import brings them back."""
    from slurm_plugins.upkeep.prune import forget

    if not user.strip():
        raise SfitError("the user's name is empty")
    removed = forget(with_history(ctx.obj.state_dir), user, int(time.time()))
    if as_json:
        print(json.dumps(asdict(removed)))
    elif any(asdict(removed).values()):
        print(f"Forgot {printable(user)}: {outcomes.of_pruning(removed)}.")
        print("The next model is trained without them. Backups keep them until they are replaced.")
    else:
        print(f"Nothing was stored of {printable(user)}, and no earlier job of theirs will be.")
