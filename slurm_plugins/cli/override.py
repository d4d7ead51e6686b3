"""`sfit override`."""

import json
import re
import time
from datetime import datetime
from typing import Annotated, Any

import typer

from slurm_plugins.cli import ordering
from slurm_plugins.cli.options import Json
from slurm_plugins.cli.override_text import as_options, moment
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from staging.plan import megabytes

app = typer.Typer(help="Overrule slurmfit for some jobs.", rich_markup_mode=None)

SPAN_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


Text = str | None
Paths = list[str] | None


@app.command()
def add(
    ctx: typer.Context,
    reason: Annotated[str, _option("TEXT", "Why, for the audit log.")],
    user: Annotated[Text, _option("GLOB", "Only this user's jobs.")] = None,
    account: Annotated[Text, _option("GLOB", "Only this account's.")] = None,
    partition: Annotated[Text, _option("GLOB", "Only those that name this partition.")] = None,
    qos: Annotated[Text, _option("GLOB", "Only those of this QOS.")] = None,
    name: Annotated[Text, _option("GLOB", "Only those of this job name.")] = None,
    script: Annotated[Text, _option("GLOB", "Only this script, by file name or full path.")] = None,
    share: Annotated[float | None, _option("0.1", "Only this share of the jobs.")] = None,
    exempt: Annotated[bool | None, typer.Option(help="Change nothing about them.")] = None,
    pin: Annotated[Text, _option("SIZE", "Give exactly this, a node, such as 8G.")] = None,
    floor: Annotated[Text, _option("SIZE", "Cut no lower than this.")] = None,
    ceiling: Annotated[Text, _option("SIZE", "Cut at least down to this.")] = None,
    oom_budget: Annotated[float | None, _option("0.01", "The share that cuts may kill.")] = None,
    mode: Annotated[Text, _option("MODE", "observe, advise or enforce.")] = None,
    stage_in: Annotated[Paths, _option("DIR", "Propose staging this for reading.")] = None,
    stage_out: Annotated[Paths, _option("DIR", "Propose staging this, and saving it.")] = None,
    stage_scratch: Annotated[Paths, _option("DIR", "Propose staging this scratch space.")] = None,
    no_staging: Annotated[
        bool, typer.Option("--no-staging", help="Stage nothing, even if the job asks.")
    ] = False,
    allow_rerun: Annotated[
        bool | None, typer.Option(help="They are safe to rerun, as if they had --requeue.")
    ] = None,
    allow_no_requeue: Annotated[
        bool | None,
        typer.Option(help="Cut --no-requeue jobs that cannot grow: their manager retries them."),
    ] = None,
    expires: Annotated[Text, _option("WHEN", "After 12h, 7d or 4w, or on 2027-03-31.")] = None,
    as_json: Json = False,
) -> None:
    """Add an override. With no selector, it is for all jobs."""
    directories = {"stage_in": stage_in, "stage_out": stage_out, "stage_scratch": stage_scratch}
    if no_staging and any(directories.values()):
        raise SfitError("--no-staging contradicts --stage-in, --stage-out and --stage-scratch")
    fields = {
        "reason": reason.strip(),
        "expires": _time(expires),
        **{"user": user, "account": account, "partition": partition, "qos": qos},
        **{"name": name, "script": script, "share": share},
        **{"exempt": exempt, "mode": mode, "oom_budget": oom_budget},
        "pin_mb": _size("--pin", pin),
        "floor_mb": _size("--floor", floor),
        "ceiling_mb": _size("--ceiling", ceiling),
        "staging": "forbid" if no_staging else "force" if any(directories.values()) else None,
        **directories,
        "allow_rerun": allow_rerun,
        "allow_no_requeue": allow_no_requeue,
    }
    given = {key: value for key, value in fields.items() if value is not None}
    added = ordering.give(ctx.obj, action="add", override=given)
    print(json.dumps(added) if as_json else f"Override {added['id']}: {as_options(added)}")


@app.command("list")
def list_overrides(ctx: typer.Context, as_json: Json = False) -> None:
    """List the overrides that are in force."""
    overrides = ordering.give(ctx.obj, action="list")["overrides"]
    if as_json:
        print(json.dumps(overrides))
        return
    for one in overrides:
        print(f"{one['id']:4}  {as_options(one)}")
        print(printable(f"      {one['author']}, {moment(one['created'])}: {one['reason']}"))
    if not overrides:
        print("No override is in force.")


@app.command()
def remove(
    ctx: typer.Context,
    override_id: Annotated[int, typer.Argument(metavar="ID", help="From sfit override list.")],
    reason: Annotated[str, _option("TEXT", "Why, for the audit log.")] = "",
    as_json: Json = False,
) -> None:
    """Remove an override, or lift a pause."""
    answer = ordering.give(ctx.obj, action="remove", id=override_id, reason=reason)
    print(json.dumps(answer) if as_json else f"Override {override_id} is removed.")


@app.command()
def log(
    ctx: typer.Context,
    last: Annotated[int, _option("N", "How many entries to show.")] = 100,
    as_json: Json = False,
) -> None:
    """Show who changed the overrides or the mode, when and why."""
    entries = ordering.give(ctx.obj, action="log", most=last)["log"]
    if as_json:
        print(json.dumps(entries))
        return
    for entry in entries:
        what = f"{entry['action']} {entry['subject']}"
        if entry["override"]:
            what += f" ({as_options(entry['override'])})"
        why = f": {entry['reason']}" if entry["reason"] else ""
        print(printable(f"{moment(entry['time'])}  {entry['author']}  {what}{why}"))


def _size(option: str, text: str | None) -> int | None:
    if text is not None and not megabytes(text):
        raise SfitError(f"{option} {text}: not a size such as 500M or 8G")
    return megabytes(text) if text else None


def _time(text: str | None) -> int | None:
    if text is None:
        return None
    if span := re.fullmatch(r"([0-9]{1,5})([smhdw])", text):
        return int(time.time()) + int(span[1]) * SPAN_S[span[2]]
    try:
        return int(datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError):
        raise SfitError(f"--expires {text}: not a time such as 12h, 7d or 2027-03-31") from None
