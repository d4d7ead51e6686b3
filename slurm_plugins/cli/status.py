"""`sfit status`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.stopped import described
from slurm_plugins.printable import printable

NODES_NAMED, SCRIPTS_NAMED = 5, 10


def command(ctx: typer.Context, as_json: Json = False) -> None:
    """Say whether the service is well, and what it has been doing."""
    from slurm_plugins import api

    status = api.ask(ctx.obj.config.endpoint, {"status": True})
    print(json.dumps(status) if as_json else "\n".join(map(printable, _lines(status))))


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield f"Mode:      {status['mode']}"
    yield f"Up since:  {moment(status['started'])}"
    if paused := status["paused"]:
        yield f"Paused:    cutting, for {'everyone' if None in paused else ', '.join(paused)}"
    yield from _stopped_lines(status)
    if "nodes" not in status:  # the rest is for admins
        return
    decisions, changed = status["decisions"], status["changed_jobs"]
    yield "Since:     {cut:,} cut, {raised:,} raised, {left:,} left; {moved:,} moved".format(
        **decisions
    )
    yield f"           {status['learned']:,} learned, {sum(status['rescues'].values()):,} rescued"
    yield "Changed:   {pending:,} pending, {running:,} running, {being_rescued:,} in rescue".format(
        **changed
    )
    yield from _growth_lines(status["growth"])
    yield f"Model:     {status['model'] or 'none, so only steady scripts are cut'}"
    yield f"Overrides: {status['overrides']}"
    yield f"Nodes:     {status['nodes']}, of which {status['agents']} are measured by an agent"
    if status["peaks"] and status["agents"] < status["nodes"]:
        yield f"Peaks:     {status['peaks']}"
    unguarded = status["unguarded_nodes"]
    no_growth = {n: why for n, why in status["no_growth_nodes"].items() if n not in unguarded}
    yield from _by_cause("No growth: in the partitions of", no_growth)
    yield from _by_cause("Trouble:   no cuts in the partitions of", unguarded)
    yield from _by_cause("Trouble:   with growth on", status["growth_troubles"])
    if status["silent_nodes"]:
        yield f"Trouble:   the agent has gone quiet on {_some(status['silent_nodes'])}"
    for consequence, cause in status["troubles"].items():
        yield f"Trouble:   {consequence}: {cause}"


def _stopped_lines(status: dict[str, Any]) -> Iterator[str]:
    if not (count := status["stopped_script_count"]):
        return
    yield "Stopped:   these scripts kept failing when cut, and are no longer cut"
    yield from (
        f"           {described(one)}" for one in status["stopped_scripts"][-SCRIPTS_NAMED:]
    )
    if count > SCRIPTS_NAMED:
        yield f"           and {count - SCRIPTS_NAMED} more, which an admin's sfit stopped lists"


def _growth_lines(growth: dict[str, Any]) -> Iterator[str]:
    now = "{jobs:,} running jobs can grow, {waiting:,} wait for memory; {held_mb:,} MB in holders"
    yield f"Growth:    {now.format(**growth)}"
    yield "           {grew:,} ended jobs grew, and waited {waited_s:,.0f} s in all".format(
        **growth
    )
    if growth["gated_nodes"]:
        yield f"Gated:     no job starts on {_some(growth['gated_nodes'])} until cut jobs have room"


def _by_cause(lead: str, causes: dict[str, str]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for node, cause in causes.items():
        by_cause[cause].append(node)
    for cause, nodes in by_cause.items():
        yield f"{lead} {_some(nodes)}: {cause}"


def _some(nodes: list[str]) -> str:
    more = len(nodes) - NODES_NAMED
    return ", ".join(nodes[:NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
