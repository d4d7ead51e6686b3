"""Run a command on fast local copies of its folders.

It needs neither Slurm nor root. Compute nodes have it as sfit-node stage.
"""

import argparse
import json
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser, size_mb
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.printable import printable
from staging import used_tiers
from staging.errors import StagingError

if TYPE_CHECKING:  # these are slow to load, and `sfit --help` does not need them
    from staging.journal import Journal
    from staging.plan import Plan
    from staging.tiers import Tier

FLUSH_EVERY_S = 10  # as in `Plan`
ROLES = {
    "in": "An input folder. It is copied to the node, and is read-only. May be repeated.",
    "out": "An output folder. It is copied to the node, and changes are saved back.",
    "scratch": "A scratch folder. It starts empty, and is never saved.",
}
SWITCHES = {
    "--prefetch": "Start the command at once, and copy the inputs while it runs.",
    "--sealed": "Promise that no input file is edited in place. Cached copies are checked faster.",
    "--separate": "Promise that jobs which share an output folder write different files, "
    "so that they need not wait for each other.",
    "--always": "Stage even if the shared storage is as fast as the local storage.",
    "--json": "At the end, print what was staged as JSON, on stderr.",
}


def define(parser: Parser) -> None:
    run = parser.command("run", _run, json=False)
    for role, about in ROLES.items():
        run.option(f"--{role}", "DIR", about, action="append", default=[])
    run.option("--skip", "GLOB", "Do not save files that match this.", action="append", default=[])
    run.option("--room", "SIZE", "How much each output or scratch folder may grow.", type=size_mb)
    about = "How often changes are saved while the command runs."
    run.option("--flush-every", "SECONDS", about, type=_seconds, default=FLUSH_EVERY_S)
    for flag, about in SWITCHES.items():
        run.switch(flag, about)
    run.option("command", "-- CMD", "The command and its arguments.", nargs=argparse.REMAINDER)
    for command in (run, parser.command("status", _status), parser.command("recover", _recover)):
        about = "A folder on local storage, for the copies. If you give several, fastest first."
        command.option("--tier", "DIR", about, action="append", default=[])


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 10**7:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _run(args: CommandLine) -> NoReturn:
    """Run a command on local copies of folders, under their usual paths.

    It exits with the command's status, or with 74 if the output could not be saved.
    """
    if not (command := args.command[args.command[:1] == ["--"] :]):
        raise SfitError("name a command after --, as in: sfit stage run --out results -- ./job.sh")
    # While it is ignored, our children vanish as they end, and their exit statuses with them.
    ignores_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL) is signal.SIG_IGN
    from dataclasses import asdict

    from staging import launching

    plan = _plan(args)
    for tier in filterfalse(os.path.isdir, args.tier):  # no error: only some nodes may have it
        say(f"--tier {tier} is not a folder, so it is not used")
    used_tiers.add(map(str, plan.tiers))
    status, outcomes = launching.run(plan, command, say, ignores_sigchld)
    if args.json:
        print(json.dumps([asdict(outcome) for outcome in outcomes]), file=sys.stderr, flush=True)
    os._exit(status)  # Python's own clean-up would add 10 ms to every job


def _plan(args: CommandLine) -> "Plan":
    from dataclasses import replace

    from staging.plan import Directory, Plan, Role, Rules

    rules = Rules.skipping(args.skip)
    directories = tuple(
        Directory(
            Role(role),
            _directory(role, path),
            rules,
            args.prefetch,
            is_sealed=args.sealed,
            is_separate=args.separate,
        )
        for role in ROLES
        for path in getattr(args, role)
    )
    if directories:
        plan = Plan(directories, () if args.tier else _usual_tiers(args), writes_in_ram=False)
    elif home := os.environ.get("SEA_HOME"):
        from staging import sea

        plan = sea.read_plan(Path(home))
    else:
        raise SfitError("name a directory with --in, --out or --scratch, or set SEA_HOME")
    if args.tier:
        plan = replace(plan, tiers=tuple(Path(t).absolute() for t in args.tier), writes_in_ram=True)
    if args.room is not None:
        plan = replace(plan, room_mb=args.room, writes_in_ram=True)
    return replace(plan, always=args.always, flush_every_s=args.flush_every)


def _directory(role: str, path: str) -> Path:
    if not path or (not os.path.isdir(path) and (role == "in" or os.path.lexists(path))):
        raise SfitError(f"--{role} {path}: not a directory")
    return Path(os.path.realpath(path))


def _usual_tiers(args: CommandLine) -> tuple[Path, ...]:
    from slurm_plugins import node_config  # with --tier, the job starts sooner without it

    tiers = node_config.load(args.config_path).staging.tiers
    return tuple(map(Path, tiers or ("/dev/shm", os.environ.get("TMPDIR") or "/tmp")))


def _tiers(args: CommandLine) -> list["Tier"]:
    from slurm_plugins import node_config
    from slurm_plugins.node.spool import Spool
    from staging.tiers import Tier, Volume

    found = [
        path for path in (*_usual_tiers(args), *map(Path, used_tiers.read())) if os.path.isdir(path)
    ]
    tiers = {one.path: one for one in map(Tier, map(Path, args.tier) if args.tier else found)}
    volumes = Volume.all_in(Spool(node_config.load(args.config_path).staging.spool_dir).volumes)
    volumes = [one for one in volumes if one.listed in tiers or not args.tier]
    return [*filter(Tier.is_ours, tiers.values()), *volumes]


def _where(args: CommandLine) -> str:
    named = f"in {' or '.join(args.tier)}; leave --tier out to look in all that you have used"
    return printable(named) if args.tier else "on this node"


def _status(args: CommandLine) -> None:
    """List your staged folders on this node, and cached inputs not in use."""
    from staging.cache import Cache
    from staging.journal import Journal
    from staging.plan import MIB

    rows: list[dict[str, Any]] = []
    for tier in _tiers(args):
        rows += filter(None, map(_row, Journal.all_on(tier)))
        if idle := Cache(tier).idle():
            kept_mb = sum(one.size for one in idle) / MIB
            what = f"{kept_mb:,.1f} MB of earlier jobs' inputs, kept for reuse"
            rows.append({"status": "cached", "role": "in", "path": what, "local": str(tier.cache)})
    lines = [printable("{status:8} {role:8} {path}  ({local})".format(**row)) for row in rows]
    args.show(rows, lines or f"Nothing of yours is staged {_where(args)}.")


def _row(journal: "Journal") -> dict[str, Any] | None:
    from staging import recovery

    local = str(journal.data)
    try:
        status, header = recovery.status(journal), journal.header
    except StagingError as error:
        return {"status": "damaged", "role": "", "path": str(error), "local": local}
    if not header or status is recovery.Status.SPENT:
        return None
    return {"status": status, "role": header.role, "path": header.shared, "local": local}


def _recover(args: CommandLine) -> int:
    """Save the output that your killed jobs left on this node."""
    from dataclasses import asdict

    from slurm_plugins.node.staged import salvage
    from staging import recovery
    from staging.contents import Mover
    from staging.journal import Journal
    from staging.linux import on_interrupt
    from staging.plan import MIB, Role
    from staging.supervisor import UNSAVED_STATUS

    outcomes, problems, mover = [], [], Mover()
    on_interrupt(mover.cancelled.set)
    runs = defaultdict(list)
    for journal in (one for tier in _tiers(args) for one in Journal.all_on(tier)):
        try:
            if recovery.status(journal) is not recovery.Status.RUNNING:
                runs[journal.run].append(journal)
            elif journal.header and journal.header.role is Role.OUT:
                say(f"{journal.header.shared} is left alone, as its job is still running")
        except StagingError as error:
            problems.append(str(error))
    for run, journals in runs.items():
        outcomes += (of_run := recovery.recover(journals, mover))
        if of_run:
            salvage.report_recovery(run, of_run, args.config_path)
    for line in problems + [line for outcome in outcomes for line in outcome.lines()]:
        say(line)
    saved = [one for one in outcomes if not one.unsaved]
    lines = [printable(f"Saved {one.path}: {one.bytes_out / MIB:,.1f} MB") for one in saved]
    nothing = f"Nothing to recover {_where(args)}."
    args.show(list(map(asdict, outcomes)), lines if outcomes or problems else nothing)
    return UNSAVED_STATUS if problems or any(outcome.unsaved for outcome in outcomes) else 0
