"""`sfit status`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.cli.override_text import moment
from slurm_plugins.printable import printable

NODES_NAMED = 5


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
    yield f"Model:     {status['model'] or 'none, so only steady scripts are cut'}"
    yield f"Overrides: {status['overrides']}"
    yield f"Nodes:     {status['nodes']}, of which {status['agents']} are measured by an agent"
    if status["peaks"] and status["agents"] < status["nodes"]:
        yield f"Peaks:     {status['peaks']}"
    by_trouble = defaultdict(list)
    for node, trouble in status["unguarded_nodes"].items():
        by_trouble[trouble].append(node)
    for trouble, nodes in by_trouble.items():
        yield f"Trouble:   no cuts in the partitions of {_some(nodes)}: {trouble}"
    if status["silent_nodes"]:
        yield f"Trouble:   the agent has gone quiet on {_some(status['silent_nodes'])}"
    for consequence, cause in status["troubles"].items():
        yield f"Trouble:   {consequence}: {cause}"


def _some(nodes: list[str]) -> str:
    more = len(nodes) - NODES_NAMED
    return ", ".join(nodes[:NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
