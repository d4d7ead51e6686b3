"""`sfit stage run`, `status` and `recover`."""

import argparse
import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from slurm_plugins.errors import SfitError
from slurm_plugins.node.staged.task import say
from slurm_plugins.printable import printable
from staging import launching, recovery, sea
from staging.cache import Cache
from staging.contents import Mover
from staging.errors import StagingError
from staging.journal import Journal
from staging.linux import on_interrupt
from staging.plan import MIB, Directory, Plan, Role, Rules, megabytes
from staging.supervisor import UNSAVED_STATUS
from staging.tiers import Tier

ROLES = {
    Role.IN: "copy it in, and show it read-only",
    Role.OUT: "copy it in, and save the changes back",
    Role.SCRATCH: "start it empty, and never save it",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SfitError(f"{message}; see {self.prog} --help")


def run(argv: list[str], config: Path | None) -> int:
    options = parser().parse_args(argv or ["--help"])
    options.config = config
    status: int = options.action(options)
    return status


def parser() -> Parser:
    top = Parser(prog="sfit stage", description="Work on node-local copies of directories.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name, action in {"run": _run, "status": _status, "recover": _recover}.items():
        command = commands.add_parser(
            name, help=action.__doc__, description=action.__doc__, allow_abbrev=False
        )
        command.set_defaults(action=action)
        if action is _run:
            _add_run_options(command)
        tier_help = "local storage; repeat it, fastest first"
        command.add_argument("--tier", action="append", default=[], metavar="DIR", help=tier_help)
        json_help = "at the end, say what was staged on stderr" if action is _run else "print JSON"
        command.add_argument("--json", action="store_true", help=json_help)
    return top


def _add_run_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    for role, what in ROLES.items():
        add(f"--{role}", action="append", default=[], metavar="DIR", help=what)
    add("--skip", action="append", default=[], metavar="GLOB", help="do not save what matches")
    add("--room", type=_size, metavar="SIZE", help="what each written directory may grow by")
    add("--prefetch", action="store_true", help="copy inputs while the command starts")
    sealed_help = "no input is ever rewritten in place, so check a cached one by its directories"
    add("--sealed", action="store_true", help=sealed_help)
    separate_help = "other jobs that use an output write separate files, so do not wait for them"
    add("--separate", action="store_true", help=separate_help)
    add("--always", action="store_true", help="stage even from storage as fast as the tier")
    every_help = "how often changes are saved while it runs (%(default)s)"
    add("--flush-every", type=_seconds, default=Plan.flush_every_s, metavar="S", help=every_help)
    add("command", nargs=argparse.REMAINDER, metavar="-- CMD ...")


def _size(text: str) -> int:
    if (size_mb := megabytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 20G")
    return size_mb


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 10**7:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _run(options: argparse.Namespace) -> int:
    """Run a command on local copies, and exit with its status unless saving failed."""
    if not (command := options.command[options.command[:1] == ["--"] :]):
        raise SfitError("name a command after --, as in: sfit stage run --out results -- ./job.sh")
    plan = _plan(options)
    _remember(plan.tiers)
    status, outcomes = launching.run(plan, command, say)
    if options.json:
        print(json.dumps([asdict(outcome) for outcome in outcomes]), file=sys.stderr)
    return status


def _plan(options: argparse.Namespace) -> Plan:
    rules = Rules.skipping(options.skip)
    directories = tuple(
        Directory(
            role,
            _directory(role, path),
            rules,
            options.prefetch,
            is_sealed=options.sealed,
            is_separate=options.separate,
        )
        for role in ROLES
        for path in getattr(options, role)
    )
    if directories:
        plan = Plan(
            directories, () if options.tier else tuple(_usual_tiers(options)), writes_in_ram=False
        )
    elif home := os.environ.get("SEA_HOME"):
        plan = sea.read_plan(Path(home))
    else:
        raise SfitError("name a directory with --in, --out or --scratch, or set SEA_HOME")
    if options.tier:
        plan = replace(
            plan, tiers=tuple(Path(t).absolute() for t in options.tier), writes_in_ram=True
        )
    if options.room is not None:
        plan = replace(plan, room_mb=options.room, writes_in_ram=True)
    return replace(plan, always=options.always, flush_every_s=options.flush_every)


def _directory(role: Role, path: str) -> Path:
    if not path or (not os.path.isdir(path) and (role is Role.IN or os.path.lexists(path))):
        raise SfitError(f"--{role} {path}: not a directory")
    return Path(os.path.realpath(path))


def _usual_tiers(options: argparse.Namespace) -> list[Path]:
    from slurm_plugins import node_config  # a short job is the quicker for not needing it

    tiers = node_config.load(options.config).staging.tiers
    return [Path(tier) for tier in tiers or ("/dev/shm", os.environ.get("TMPDIR") or "/tmp")]


def _memory_of_tiers() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "slurmfit", "tiers")


def _remembered() -> list[Path]:
    with suppress(OSError):
        return [Path(os.fsdecode(one)) for one in _memory_of_tiers().read_bytes().split(b"\0")[:-1]]
    return []


def _remember(tiers: tuple[Path, ...]) -> None:
    """So that `status` and `recover` need not be told where to look."""
    known = _remembered()
    if new := [tier for tier in tiers if tier not in known]:
        with suppress(OSError):
            _memory_of_tiers().parent.mkdir(parents=True, exist_ok=True)
            with _memory_of_tiers().open("ab") as file:
                file.write(b"".join(bytes(tier) + b"\0" for tier in new))


def _tiers(options: argparse.Namespace) -> list[Tier]:
    found = [path for path in (*_usual_tiers(options), *_remembered()) if os.path.isdir(path)]
    tiers = map(Tier, map(Path, options.tier) if options.tier else found)
    return list({tier.path: tier for tier in tiers if tier.is_ours()}.values())


def _status(options: argparse.Namespace) -> int:
    """List your staged directories on this node, and your idle inputs."""
    rows: list[dict[str, Any]] = []
    for tier in _tiers(options):
        rows += filter(None, map(_row, Journal.all_on(tier)))
        if idle := Cache(tier).idle():
            what = f"{len(idle)} idle, {sum(one.size for one in idle) / MIB:,.0f} MB"
            rows.append({"status": "cached", "role": "in", "path": what, "local": str(tier.cache)})
    if options.json:
        print(json.dumps(rows))
        return 0
    for row in rows:
        print(printable("{status:8} {role:8} {path}  ({local})".format(**row)))
    if not rows:
        print("Nothing of yours is staged on this node.")
    return 0


def _row(journal: Journal) -> dict[str, Any] | None:
    try:
        status, header = recovery.status(journal), journal.header
    except StagingError as error:
        return {"status": "damaged", "role": "", "path": str(error), "local": str(journal.data)}
    if not header or status is recovery.Status.SPENT:
        return None
    return {
        "status": status,
        "role": header.role,
        "path": header.shared,
        "local": str(journal.data),
    }


def _recover(options: argparse.Namespace) -> int:
    """Save what killed jobs of yours left on this node."""
    outcomes, problems, mover = [], [], Mover()
    on_interrupt(mover.cancelled.set)
    runs = defaultdict(list)
    for journal in (one for tier in _tiers(options) for one in Journal.all_on(tier)):
        try:
            if recovery.status(journal) is not recovery.Status.RUNNING:
                runs[journal.run].append(journal)
            elif journal.header and journal.header.role is Role.OUT:
                say(f"{journal.header.shared} is left alone, as its job is still running")
        except StagingError as error:
            problems.append(str(error))
    for journals in runs.values():
        outcomes += recovery.recover(journals, mover)
    for line in problems + [line for outcome in outcomes for line in outcome.lines()]:
        say(line)
    if options.json:
        print(json.dumps([asdict(outcome) for outcome in outcomes]))
    else:
        saved = [
            f"Saved {one.path}: {one.bytes_out / MIB:,.1f} MB"
            for one in outcomes
            if not one.unsaved
        ]
        for line in saved if outcomes or problems else ["Nothing to recover."]:
            print(printable(line))
    return UNSAVED_STATUS if problems or any(outcome.unsaved for outcome in outcomes) else 0
