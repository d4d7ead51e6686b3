"""List scripts that are no longer cut, after repeated failures."""

import time
from contextlib import closing
from typing import Any

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.parser import Parser, positive
from slurm_plugins.printable import printable


def define(parser: Parser) -> None:
    about = "Let the script with this number in the list be cut again."
    parser.option("--lift", "ID", about, type=positive)


def run(args: CommandLine) -> None:
    from predictor.store.stopped_scripts import StoppedScripts
    from slurm_plugins.upkeep.state_folder import with_history

    with closing(StoppedScripts(with_history(args.state_dir))) as store:
        if lift := args.lift:
            store.lift(lift, int(time.time()))
        scripts = [one.as_json() for one in store.in_force()]
    lines = [f"Script {lift} may be cut again."] if lift else []
    lines += [printable(f"{one['id']}: {described(one)}") for one in scripts]
    if not scripts:
        lines.append("Cutting is not stopped for any script.")
    args.show({"stopped_scripts": scripts}, lines)


def described(script: dict[str, Any]) -> str:
    since = moment(script["since"])
    return f"{script['name']} of {script['user']}, since job {script['job_id']} at {since}"
