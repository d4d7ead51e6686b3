"""What a replay's figures mean for someone who must decide whether to install."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from slurm_plugins.report.figures import share
from slurm_plugins.report.plain_text import counted, less_memory
from slurm_plugins.report.replay import QueueFigures, ReplayReport

DAY_S = 86_400
# Below either of these, a sample is too small to judge by.
FEWEST_JOBS, SHORTEST_S = 500, DAY_S
# Below any of these, it may not be typical.
FEW_USERS, SHORT_S, FEW_SCORED = 5, 6 * DAY_S, 0.5
# A cluster has a queue if at least this share of its jobs queued.
LEAST_QUEUED = 0.05
# It waits for memory if that strands this share of its working cores. A smaller share will do if
# slurmfit shortens the waits by a lot.
STRANDED, SOME_STRANDED, LARGE_WAIT_CUT = 0.05, 0.01, 0.2
# A gain is worth having from either of these.
WORK_GAIN, WAIT_CUT = 0.03, 0.1
# The simulated mean wait is far off if it differs from the record by this factor and this much.
FAR_OFF, FAR_OFF_S = 2, 60
LEFT_OUT_NAMED = 3
# Each unit, its seconds, and the number from which the next unit is used.
UNITS = (("s", 1, 100), ("min", 60, 100), ("h", 3600, 48), ("days", DAY_S, math.inf))
LACKS = {"memory": "memory", "cores": "cores", "gpus": "GPUs"}


class ReplayVerdict(NamedTuple):
    """The first lines of the text and of the page."""

    headline: str
    install: Literal["yes", "no", "unclear"]
    advice: str
    caveats: list[str]
    waits_for: str
    """`memory`, `cores`, `gpus` or `nothing`."""


def duration(seconds: float) -> str:
    unit, length_s, _ = next(unit for unit in UNITS if seconds < unit[1] * unit[2])
    number = max(seconds, 0) / length_s
    return f"{number:,.{int(number < 9.95 and length_s > 1)}f} {unit}"


def is_too_small(report: ReplayReport) -> bool:
    return report.sample.scored < FEWEST_JOBS or report.sample.seconds < SHORTEST_S


def verdict_on(report: ReplayReport) -> ReplayVerdict:
    queue, sample, total = report.queue, report.sample, report.default_rules
    lack, source = _lack(queue), queue.cluster.source
    gains = lack == "memory" and (queue.work_gain >= WORK_GAIN or queue.wait_cut >= WAIT_CUT)
    gains = gains and queue.wait_cut > 0
    finding, caveats = _finding(queue, lack, gains), list(_caveats(report))
    if source == "guessed":
        saving = less_memory(share(total.saved, total.asked))
        finding = (
            f"These jobs would have booked {saving}. Their nodes are unknown, and so is the gain."
        )
    if is_too_small(report):
        size = f"{counted(sample.scored, 'measured job')} of {counted(sample.users, 'user')}"
        headline = f"This sample is too small to judge by: {size}, in {duration(sample.seconds)}."
        advice = "Replay a month of all users' jobs before you decide."
        return ReplayVerdict(
            headline, "unclear", advice, [f"In this sample: {finding}", *caveats], lack
        )
    if source == "guessed" or (source == "inferred" and not gains):
        advice = "Give the real nodes with --nodes before you decide."
        return ReplayVerdict(finding, "unclear", advice, caveats, lack)
    if gains:
        advice = "Worth installing. It starts in observe mode, which changes no job."
        return ReplayVerdict(finding, "yes", advice, caveats, lack)
    advice = f"Not worth installing to shorten the queue.{_why_not(report) * (lack == 'memory')}"
    return ReplayVerdict(finding, "no", advice, caveats, lack)


def _lack(queue: QueueFigures) -> str:
    full = queue.stock_full
    if queue.queued_share < LEAST_QUEUED:
        return "nothing"
    stranded = share(full.stranded_core_s, full.working_core_s)
    if stranded >= (SOME_STRANDED if queue.wait_cut >= LARGE_WAIT_CUT else STRANDED):
        return "memory"
    return max(("cores", "gpus"), key=full.waited_s.__getitem__)


def _finding(queue: QueueFigures, lack: str, gains: bool) -> str:
    is_inferred = queue.cluster.source == "inferred"
    jobs = "On the inferred nodes, jobs" if is_inferred else "Jobs here"
    if gains:
        cut = f"{min(queue.wait_cut, 0.99):.0%}"
        return f"{jobs} wait for memory. With slurmfit, they would have waited {cut} less."
    if lack == "memory":
        return f"{jobs} wait for memory, but slurmfit would gain little."
    if lack == "nothing":
        return f"{jobs} seldom wait for memory or for cores, so slurmfit would gain little."
    return f"{jobs} wait for {LACKS[lack]}, not for memory, so slurmfit would gain little."


def _why_not(report: ReplayReport) -> str:
    total = report.default_rules
    reason, alone = max(report.left_alone, key=lambda item: item[1].asked, default=(None, total))
    if reason and alone.asked > total.asked / 2:
        return f" Most of the memory goes to jobs that are left alone: {reason.value}."
    return f" The jobs use {share(total.used, total.asked):.0%} of the memory that they ask for."


def _caveats(report: ReplayReport) -> Iterator[str]:
    queue, sample = report.queue, report.sample
    is_narrow = {
        f"only {counted(sample.users, 'user')}": sample.users < FEW_USERS,
        f"only {duration(sample.seconds)}": sample.seconds < SHORT_S,
    }
    if any(is_narrow.values()) and not is_too_small(report):
        covered = " and ".join(filter(is_narrow.get, is_narrow))
        yield f"This sample is narrow: it covers {covered}, so it may not be typical."
    if sample.scored_share < FEW_SCORED:
        yield (
            f"Jobs that completed and were measured have only {sample.scored_share:.1%} of the "
            "memory-hours."
        )
    if queue.cluster.source == "inferred":
        yield (
            "The nodes are inferred from the jobs. Real ones may have idle cores that no job "
            "shows, so the gain may be larger."
        )
    if queue.cluster.source == "guessed":
        yield "The jobs name no nodes, so the queue is simulated on guessed ones."
    if left_out := sum(queue.left_out.values()):
        names = ", ".join(name or "none" for name in [*queue.left_out][:LEFT_OUT_NAMED])
        yield (
            f"Left out of the queue: {counted(left_out, 'job')} that these nodes could not run "
            f"(partition {names})."
        )
    low, high = sorted((queue.recorded.mean_s, queue.stock.mean_s))
    if high > max(FAR_OFF * low, low + FAR_OFF_S) and queue.cluster.source != "guessed":
        yield (
            f"The model fits this cluster poorly: its mean wait is {duration(queue.stock.mean_s)}, "
            f"and the recorded one is {duration(queue.recorded.mean_s)}."
        )
