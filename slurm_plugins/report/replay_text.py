"""A replay as text and as JSON. The page shows the same sentences and tables."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from slurm_plugins.report.figures import share
from slurm_plugins.report.plain_text import amount, counted, dates, percent
from slurm_plugins.report.replay import QueueFigures, ReplayReport, ReplayScore, Waits
from slurm_plugins.report.replay_verdict import (
    LACKS,
    duration,
    is_in_doubt,
    is_too_small,
    verdict_on,
)
from slurm_plugins.report.table import aligned
from slurm_plugins.simulation.cluster import Cluster
from slurm_plugins.simulation.gauges import FullQueue

HOUR_S = 3600
LEAST_COPIED = 0.05
SOURCES = {"given": "", "inferred": ", inferred from the jobs", "guessed": ", guessed"}


def scope(report: ReplayReport) -> str:
    cluster = report.queue.cluster
    nodes = (
        f"{counted(len(cluster.hosts), 'node')} with {counted(int(cluster.sizes[0].sum()), 'core')}"
    )
    jobs = counted(report.sample.jobs, "job")
    return f"{jobs}, {dates(*report.period)}, on {nodes}{SOURCES[cluster.source]}"


def queue_rows(queue: QueueFigures) -> list[tuple[str, ...]]:
    """Each figure's name, and its value as recorded, as asked and with slurmfit."""
    waits: dict[str, Callable[[Waits], float]] = {
        "Median wait": lambda one: one.median_s,
        "95th-percentile wait": lambda one: one.p95_s,
        "Mean wait": lambda one: one.mean_s,
    }
    full: dict[str, Callable[[FullQueue], str]] = {
        "Time with a full queue": lambda one: duration(one.seconds),
        "Cores at work then": lambda one: (
            amount(one.working_core_s / one.seconds) if one.seconds else "-"
        ),
        "Share of cores at work then": lambda one: (
            f"{one.working_core_s / one.core_s:.0%}" if one.core_s else "-"
        ),
        "Core-hours stranded by memory": lambda one: amount(one.stranded_core_s / HOUR_S),
    }
    all_three = queue.recorded, queue.stock, queue.ours
    return [
        *((name, *(duration(of(one)) for one in all_three)) for name, of in waits.items()),
        *((name, "", of(queue.stock_full), of(queue.ours_full)) for name, of in full.items()),
    ]


def nodes_worth(queue: QueueFigures) -> str:
    nodes = round(queue.nodes_worth, 1) + 0.0
    return f"{nodes:,.{int(abs(nodes) < 10)}f} nodes"


def work_gain(queue: QueueFigures) -> str:
    change = "less" if round(queue.work_gain, 2) < 0 else "more"
    return f"{abs(queue.work_gain):.0%} {change} work while the queue is full"


def lack_shares(queue: QueueFigures) -> dict[str, float]:
    waited_s = queue.stock_full.waited_s
    return {lack: share(seconds, sum(waited_s.values())) for lack, seconds in waited_s.items()}


def lacks(queue: QueueFigures) -> str:
    shares = [f"{LACKS[lack]} {part:.0%}" for lack, part in lack_shares(queue).items() if part]
    if not shares:
        return "No job queued."
    lacked = f"As asked, queued jobs lacked: {', '.join(shares)}."
    if not queue.stranded_share:
        return lacked
    return f"{lacked} Memory stranded {100 * queue.stranded_share:,.1f} cores for each 100 at work."


def copied_waits(queue: QueueFigures) -> str | None:
    """That much of the simulated waits matches the record, however poor the model is."""
    if queue.held_share < LEAST_COPIED:
        return None
    return (
        f"{queue.held_share:.0%} of the recorded waiting was not for room. Both simulations keep "
        "that part as it was."
    )


def memory_rows(score: ReplayScore) -> list[tuple[str, str]]:
    def jobs(count: int, decimals: int) -> str:
        return f"{count:,} ({share(count, score.jobs):.{decimals}%})"

    return [
        ("GB-hours asked", amount(score.asked)),
        ("GB-hours given", amount(score.given)),
        ("GB-hours used", amount(score.used)),
        ("Waste removed", f"{score.waste_removed:.1%}"),
        ("Jobs cut", jobs(score.cut, 0)),
        ("Jobs that grew", jobs(score.grew, 1)),
        ("Jobs delayed by a cut", jobs(score.delayed, 2)),
        ("Jobs given back", jobs(score.given_back, 2)),
        ("Jobs killed and rerun", jobs(score.killed, 2)),
    ]


def as_text(report: ReplayReport) -> Iterator[str]:
    verdict, queue, total = verdict_on(report), report.queue, report.default_rules
    yield from (verdict.headline, verdict.advice, *verdict.caveats, "", f"{scope(report)}.", "")
    headings = [("", "", "Simulated,", "Simulated,"), ("", "Recorded", "as asked", "with slurmfit")]
    yield from aligned([*headings, *queue_rows(queue)], "<>>>")
    yield from ("", *filter(None, [copied_waits(queue)]), lacks(queue))
    if not is_in_doubt(report):
        yield f"The gain is worth {nodes_worth(queue)}: {work_gain(queue)}."
    yield (
        f"\nFor the {counted(total.jobs, 'job')} that completed and were measured, sized at "
        f"{report.at} with a delay budget of {percent(report.settings.delay_budget)}:"
    )
    yield from (f"  {line}" for line in aligned(memory_rows(total), "<>"))
    if not report.left_alone:
        yield "\nThe records show no job that the default rules leave alone."
        return
    yield "\nThe default rules leave alone:"
    for reason, alone in report.left_alone:
        of_asked = f"{share(alone.asked, total.asked):.0%} of GB-hours asked"
        yield f"  {counted(alone.jobs, 'job')}, {of_asked}: {reason.value}"


def as_json(report: ReplayReport) -> dict[str, Any]:
    first_start, last_end = report.period
    queue = report.queue
    return {
        "verdict": verdict_on(report)._asdict() | {"sample_is_too_small": is_too_small(report)},
        "jobs": report.sample.jobs,
        "scored": report.sample.scored,
        "users": report.sample.users,
        "first_start": first_start,
        "last_end": last_end,
        "at": report.at,
        "delay_budget": report.settings.delay_budget,
        "oom_budget": report.settings.oom_budget,
        "nodes": _cluster_as_json(queue.cluster),
        "queue": {
            "jobs": queue.jobs,
            "left_out": queue.left_out,
            "recorded": _waits_as_json(queue.recorded),
            "as_asked": _waits_as_json(queue.stock) | _full_as_json(queue.stock_full),
            "with_slurmfit": _waits_as_json(queue.ours) | _full_as_json(queue.ours_full),
            "lacked": lack_shares(queue),
            "held_share": queue.held_share,
            "work_gain": queue.work_gain,
            "nodes_worth": queue.nodes_worth,
        },
        "default_rules": _score_as_json(report.default_rules),
        "every_job": _score_as_json(report.every_job),
        "left_alone": {reason.name.lower(): alone.jobs for reason, alone in report.left_alone},
        "cut_from": report.cut_from,
        "reading": asdict(report.workload.remarks),
    }


def _cluster_as_json(cluster: Cluster) -> dict[str, Any]:
    kinds = [
        host._asdict() | {"partitions": sorted(host.partitions), "count": count}
        for host, count in Counter(cluster.hosts).items()
    ]
    return {"source": cluster.source, "count": len(cluster.hosts), "kinds": kinds}


def _waits_as_json(waits: Waits) -> dict[str, float]:
    return {
        "median_wait_s": waits.median_s,
        "p95_wait_s": waits.p95_s,
        "mean_wait_s": waits.mean_s,
        "finish_s": waits.finish_s,
    }


def _full_as_json(full: FullQueue) -> dict[str, float]:
    return {
        "full_hours": full.seconds / HOUR_S,
        "core_hours_while_full": full.core_s / HOUR_S,
        "worked_core_hours_while_full": full.working_core_s / HOUR_S,
        "stranded_core_hours": full.stranded_core_s / HOUR_S,
    }


def _score_as_json(score: ReplayScore) -> dict[str, float]:
    return {
        "asked_gb_hours": score.asked,
        "given_gb_hours": score.given,
        "used_gb_hours": score.used,
        "cut": score.cut,
        "grew": score.grew,
        "delayed": score.delayed,
        "given_back": score.given_back,
        "killed": score.killed,
        "waste_removed": score.waste_removed,
        "oom_rate": share(score.killed, score.jobs),
        "oom_rate_of_cut": share(score.killed, score.cut),
        "cut_share": share(score.cut, score.jobs),
        "slack": 1 - share(score.used, score.given),
    }
