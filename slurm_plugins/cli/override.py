"""Override slurmfit's decisions for chosen jobs."""

import re
import time
from argparse import ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from datetime import datetime
from typing import Any

from slurm_plugins.cli.options import NOTIFY_TIMEOUT_S, CommandLine, warn_if_unknown
from slurm_plugins.cli.override_text import as_options, moment, option_for
from slurm_plugins.cli.parser import Parser, positive, size_mb
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.printable import printable

SPAN_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
SELECTORS = {
    "user": "Only jobs of this user.",
    "account": "Only jobs of this account.",
    "partition": "Only jobs that name this partition.",
    "qos": "Only jobs of this QOS.",
    "name": "Only jobs of this name.",
    "script": "Only jobs of this script, by its file name or full path.",
}
SIZES = {
    "pin_mb": "Give exactly this much memory per node, such as 8G.",
    "floor_mb": "Never cut below this.",
    "ceiling_mb": "Cut any larger request down to this, even with no history.",
}
DIRECTORIES = {
    "stage_in": "Stage this input folder, if watched runs show that it is safe. May be repeated.",
    "stage_out": "The same for an output folder, whose changes are saved back.",
    "stage_scratch": "The same for a scratch folder, which is never saved.",
}
SWITCHES = {
    "exempt": "Leave the jobs exactly as they were submitted.",
    "allow_rerun": "Treat the jobs as safe to run twice, as if they had --requeue.",
    "allow_no_requeue": (
        "Cut --no-requeue jobs even where they cannot grow. One that is killed then fails, "
        "so use it only if a workflow manager retries them."
    ),
}
REASON = "Why, for the audit log."


def define(parser: Parser) -> None:
    _define_add(parser.command("add", add))
    parser.command("list", list_overrides)
    option = parser.command("remove", remove).option
    option("id", "ID", "Its number in sfit override list.", type=int)
    option("--reason", "TEXT", REASON, default="")
    parser.command("log", log).option(
        "--last", "N", "How many entries.", type=positive, default=100
    )


def _define_add(parser: Parser) -> None:
    option = parser.option
    option("--reason", "TEXT", REASON, required=True)
    for key, about in SELECTORS.items():
        option(option_for(key), "GLOB", about)
    option("--share", "FRACTION", "Only this share of the jobs, such as 0.1.", type=float)
    for key, about in SIZES.items():
        option(option_for(key), "SIZE", about, dest=key, type=size_mb)
    about = "The share of jobs that may run out of memory because of a cut, such as 0.01."
    option("--oom-budget", "FRACTION", about, type=float)
    option("--mode", "MODE", "observe, advise or enforce, in place of the site's mode.")
    for key, about in DIRECTORIES.items():
        option(option_for(key), "DIR", about, action="append")
    parser.switch("--no-staging", "Stage nothing, even if the job asks for it.")
    for key, about in SWITCHES.items():
        parser.add_argument(option_for(key), action=BooleanOptionalAction, help=about)
    about = "End it after 12h, 7d or 4w, or on a date such as 2027-03-31."
    option("--expires", "WHEN", about, type=_time)


def add(args: CommandLine) -> None:
    """Add an override.

    It applies to the jobs that match all the "Only" options, or to all jobs if
    none is given. A GLOB is a name or a shell pattern, such as 'align-*'.
    --no-exempt and the like take some jobs out of a wider override.
    """
    options = vars(args)
    has_directories = any(options[key] for key in DIRECTORIES)
    if args.no_staging and has_directories:
        raise SfitError("--no-staging contradicts --stage-in, --stage-out and --stage-scratch")
    unchanged = (*SELECTORS, "share", "mode", "oom_budget", *SIZES, *DIRECTORIES, *SWITCHES)
    fields = {
        "reason": args.reason.strip(),
        "expires": args.expires,
        "staging": "forbid" if args.no_staging else "force" if has_directories else None,
        **{key: options[key] for key in unchanged},
    }
    given = {key: value for key, value in fields.items() if value is not None}
    added = args.as_admin(action="add", override=given)
    _warn_of_typos(args)
    args.show(added, f"Override {added['id']}: {as_options(added)}")


def _warn_of_typos(args: CommandLine) -> None:
    from slurm_plugins import api

    given = {kind: getattr(args, kind) for kind in ("user", "account", "partition", "qos")}
    names = {kind: name for kind, name in given.items() if name and not set(name) & set("*?[")}
    warn_if_unknown(names.pop("user", None))
    if names:
        with suppress(SfitError):  # an override can be added while the service is down
            answer = api.ask(args.config.endpoint, {"unknown": names}, NOTIFY_TIMEOUT_S)
            for kind in answer["unknown"]:
                say(f"this cluster has no {kind} {names[kind]!r}; check the spelling")


def list_overrides(args: CommandLine) -> None:
    """List the overrides that are in force."""
    overrides = args.as_admin(action="list")["overrides"]
    args.show(overrides, map(_listed, overrides) if overrides else "No override is in force.")


def _listed(override: dict[str, Any]) -> str:
    origin = f"{override['author']}, {moment(override['created'])}: {override['reason']}"
    return f"{override['id']:4}  {as_options(override)}\n      {printable(origin)}"


def remove(args: CommandLine) -> None:
    """Remove an override, or end an automatic pause of cutting."""
    answer = args.as_admin(action="remove", id=args.id, reason=args.reason)
    args.show(answer, f"Override {args.id} is removed.")


def log(args: CommandLine) -> None:
    """Show who changed the overrides or the mode, when and why."""
    entries = args.as_admin(action="log", most=args.last)["log"]
    args.show(entries, map(_log_line, entries))


def _log_line(entry: dict[str, Any]) -> str:
    options = f" ({as_options(entry['override'])})" if entry["override"] else ""
    why = f": {entry['reason']}" if entry["reason"] else ""
    what = f"{entry['action']} {entry['subject']}{options}{why}"
    return printable(f"{moment(entry['time'])}  {entry['author']}  {what}")


def _time(text: str) -> int:
    if span := re.fullmatch(r"([0-9]{1,5})([smhdw])", text):
        return int(time.time()) + int(span[1]) * SPAN_S[span[2]]
    try:
        return int(datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError):
        raise ArgumentTypeError(f"{text!r} is not a time such as 12h, 7d or 2027-03-31") from None
