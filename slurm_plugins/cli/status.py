"""Say whether the service is working, and what it has done."""

from collections.abc import Iterator
from typing import Any

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.stopped import described
from slurm_plugins.printable import printable
from slurm_plugins.slurm.hostlist import by_reason

NODES_NAMED, SCRIPTS_NAMED = 5, 10


def run(args: CommandLine) -> None:
    status = args.ask({"status": True})
    args.show(status, map(printable, _lines(status)))


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield f"Mode:      {status['mode']}"
    yield f"Up since:  {moment(status['started'])}"
    if paused := status["paused"]:
        yield f"Paused:    cutting, for {'everyone' if None in paused else ', '.join(paused)}"
    yield from _stopped_lines(status)
    if "nodes" not in status:  # the rest is for admins
        return
    decided = "{cut:,} cut, {raised:,} raised, {left:,} left alone; {moved:,} moved to another GPU"
    learned, rescued = status["learned"], sum(status["rescues"].values())
    yield f"Jobs:      since then, {decided.format(**status['decisions'])}"
    yield f"           {learned:,} added to the history, {rescued:,} rescued (requeued uncut)"
    changed = "{pending:,} pending, {running:,} running, {being_rescued:,} being rescued"
    yield f"Changed:   in the queue now, {changed.format(**status['changed_jobs'])}"
    yield from _growth_lines(status["growth"])
    yield from _budget_lines(status["budgets"])
    if status["stranded_cores"]:
        yield f"Stranded:  {status['stranded_cores']:,} cores are idle, as queued jobs lack memory"
    yield f"Model:     {status['model'] or 'none, so only scripts with steady peaks are cut'}"
    yield f"Overrides: {status['overrides']}"
    yield f"Nodes:     {status['nodes']}, of which {status['agents']} run slurmfit's agent"
    if status["peaks"] and status["agents"] < status["nodes"]:
        yield f"Peaks:     {status['peaks']}"
    unguarded = status["unguarded_nodes"]
    no_growth = {n: why for n, why in status["no_growth_nodes"].items() if n not in unguarded}
    yield from _by_cause("No growth: jobs cannot grow in the partitions of", no_growth)
    yield from _by_cause("Trouble:   no job is cut in the partitions of", unguarded)
    yield from _by_cause("Trouble:   jobs may fail to grow on", status["growth_troubles"])
    if status["silent_nodes"]:
        yield f"Trouble:   the agent has stopped reporting on {_some(status['silent_nodes'])}"
    for consequence, cause in status["troubles"].items():
        yield f"Trouble:   {consequence}: {cause}"
    for what, meaning in status.get("notes", {}).items():
        yield f"Note:      {what}: {meaning}"


def _stopped_lines(status: dict[str, Any]) -> Iterator[str]:
    if not (count := status["stopped_script_count"]):
        return
    yield "Stopped:   these scripts kept failing when cut, and are no longer cut"
    for script in status["stopped_scripts"][-SCRIPTS_NAMED:]:
        yield f"           {described(script)}"
    if count > SCRIPTS_NAMED:
        yield f"           and {count - SCRIPTS_NAMED} more, which sfit stopped lists for admins"


def _growth_lines(growth: dict[str, Any]) -> Iterator[str]:
    for line in (
        "Growth:    {jobs:,} running jobs can grow, {waiting:,} wait for memory",
        "           {held_mb:,} MB is booked for their growth, by holder jobs",
        "           {grew:,} ended jobs grew, and waited {waited_s:,.0f} s in all",
    ):
        yield line.format(**growth)
    if growth["gated_nodes"]:
        yield f"Reserved:  no job starts on {_some(growth['gated_nodes'])} until cut jobs have room"


def _budget_lines(budgets: dict[str, Any]) -> Iterator[str]:
    kills, delays = budgets["kills"], budgets["delays"]
    counts = f"{kills['count']:,} killed by a cut, {delays['count']:,} delayed by a wait for memory"
    yield f"Last day:  {kills['jobs']:,} jobs ended; {counts}"
    for one, what, setting in (
        (kills, "killed", "oom_budget"),
        (delays, "delayed", "delay_budget"),
    ):
        if one["is_far_over"]:
            yield (
                f"Trouble:   {one['rate']:.1%} of the last day's jobs were {what}, which is "
                f"{one['rate'] / one['budget']:.0f} times {setting}; sfit report --since 1d "
                "--by user shows whose, and sfit override add --exempt spares them"
            )


def _by_cause(lead: str, causes: dict[str, str]) -> Iterator[str]:
    for cause, nodes in by_reason(causes).items():
        yield f"{lead} {_some(nodes)}: {cause}"


def _some(nodes: list[str]) -> str:
    more = len(nodes) - NODES_NAMED
    return ", ".join(nodes[:NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
