"""The entry point of `sfit-node`."""

import os
import sys
from importlib import import_module
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.exits import status_of

USAGE = """\
usage: sfit-node [--config FILE] COMMAND

  agent   Let cut jobs grow, measure their memory, and save staged output. Run it as root.
  stage   Run a command on local copies of its folders. The same as sfit stage."""
# Only the SPANK plugin, the agent and a job's supervisor call the rest.
COMMANDS = {
    "agent": ("agent.daemon", "run"),
    "grow": ("growth.loop", "stand_in"),
    "mounter": ("staged.start", "run"),
    "survey": ("watching.survey", "run"),
    "finish": ("staged.salvage", "finish"),
    "wait": ("staged.waiting", "run"),
    "salvage": ("staged.salvage", "run"),
    "unchanged": ("agent.full_tiers", "stays_unchanged"),
    "cache": ("agent.eviction", "run_as_user"),
}


def main() -> int:
    return status_of(_run)


def _run() -> int:
    arguments = sys.argv[1:]
    if len(arguments) > 1 and arguments[0] == "--config":
        os.environ["SFIT_CONFIG"], arguments = str(Path(arguments[1]).absolute()), arguments[2:]
    if len(arguments) > 1 and arguments[0] == "--as":
        (uid, gid, *groups), arguments = map(int, arguments[1].split(",")), arguments[2:]
        import_module("slurm_plugins.node.users").become(uid, gid, groups)
    name, *rest = arguments or ["--help"]
    if name == "stage":
        return int(import_module("slurm_plugins.cli.main").main())
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return 0
    if name not in COMMANDS:
        raise SfitError(f"there is no command {name!r}; see sfit-node --help")
    module, function = COMMANDS[name]
    command = getattr(import_module(f"slurm_plugins.node.{module}"), function)
    needed, takes_more = command.__code__.co_argcount, name == "mounter"
    if len(rest) < needed or (len(rest) > needed and not takes_more):
        raise SfitError(f"wrong arguments for {name}; see sfit-node --help")
    return int(command(*rest))
