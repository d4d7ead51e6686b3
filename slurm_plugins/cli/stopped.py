"""`sfit stopped`: the scripts that are no longer cut."""

import json
import time
from contextlib import closing
from typing import Annotated, Any

import typer

from predictor.store.stopped_scripts import StoppedScripts
from slurm_plugins.cli.options import Json
from slurm_plugins.cli.override_text import moment
from slurm_plugins.printable import printable
from slurm_plugins.upkeep.state_folder import with_history


def command(
    ctx: typer.Context,
    lift: Annotated[
        int | None, typer.Option(metavar="ID", min=1, help="First let this script be cut again.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the scripts that are no longer cut, because they kept failing when they were."""
    with closing(StoppedScripts(with_history(ctx.obj.state_dir))) as store:
        if lift:
            store.lift(lift, int(time.time()))
        scripts = [one.as_json() for one in store.in_force()]
    if as_json:
        print(json.dumps({"stopped_scripts": scripts}))
        return
    lines = [f"Script {lift} may be cut again."] if lift else []
    lines += [f"{one['id']}: {described(one)}" for one in scripts] or ["No script is stopped."]
    print("\n".join(map(printable, lines)))


def described(script: dict[str, Any]) -> str:
    since = moment(script["since"])
    return f"{script['name']} of {script['user']}, since job {script['job_id']} at {since}"
