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
LEAST_WAIT_CUT = 0.01
# Below this share of the time in the queue, jobs are said not to wait for memory.
SOME_LACK = 0.1
# The nodes are not those of these jobs if they could not run this share of the core-hours.
MOST_LEFT_OUT = 0.1
# The reader is told if over this share of the recorded waiting was not for room.
MOSTLY_HELD = 0.5
# And if over this share of the jobs were still pending, as their run times are unknown.
MANY_PENDING = 0.02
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
    queue, sample = report.queue, report.sample
    lack, source = _lack(queue), queue.cluster.source
    is_large = queue.work_gain >= WORK_GAIN or queue.wait_cut >= WAIT_CUT
    gains = is_large if _strands_cores(queue) else queue.wait_cut >= LARGE_WAIT_CUT
    gains = gains and lack == "memory" and queue.wait_cut >= LEAST_WAIT_CUT
    finding, caveats = _finding(queue, lack, gains), list(_caveats(report))
    remedy = "Give the real nodes with --nodes before you decide."
    if doubt := _doubt(report):
        finding, remedy = f"{saving(report)} {doubt[0]}", doubt[1] or remedy
    if is_too_small(report):
        size = f"{counted(sample.scored, 'measured job')} of {counted(sample.users, 'user')}"
        headline = f"This sample is too small to judge by: {size}, in {duration(sample.seconds)}."
        advice = "Replay a month of all users' jobs before you decide."
        return ReplayVerdict(
            headline, "unclear", advice, [f"In this sample: {finding}", *caveats], lack
        )
    if doubt or (source == "inferred" and not gains):
        return ReplayVerdict(finding, "unclear", remedy, caveats, lack)
    if gains:
        advice = "Worth installing. It starts in observe mode, which changes no job."
        return ReplayVerdict(finding, "yes", advice, caveats, lack)
    why = _why_not(report) if lack == "memory" and _strands_cores(queue) else ""
    advice = f"Not worth installing to shorten the queue.{why}"
    return ReplayVerdict(finding, "no", advice, caveats, lack)


def saving(report: ReplayReport) -> str:
    """It is known only for the jobs that completed and were measured."""
    total = report.default_rules
    jobs = "These jobs" if total.jobs == report.sample.jobs else "The measured jobs"
    return f"{jobs} would have booked {less_memory(share(total.saved, total.asked))}."


def is_in_doubt(report: ReplayReport) -> bool:
    return _doubt(report) is not None


def _doubt(report: ReplayReport) -> tuple[str, str | None] | None:
    """Why the simulated queue is no ground for advice, and any remedy other than --nodes."""
    queue = report.queue
    if missing := " or ".join(report.workload.missing):
        remedy = "Save the jobs with Submit and AllocTRES before you decide."
        return f"The file has no {missing}, so the gain is unknown.", remedy
    if queue.cluster.source == "guessed":
        return "Their nodes are unknown, and so is the gain.", None
    if report.sample.left_out_share > MOST_LEFT_OUT:
        part = f"{report.sample.left_out_share:.0%}"
        remedy = "Give all the nodes that ran these jobs with --nodes before you decide."
        return f"These nodes could not run {part} of their work, so the gain is unknown.", remedy
    if _fits_poorly(queue):
        remedy = (
            "Check that these are the nodes that ran the jobs, and that no user's jobs are "
            "missing. If both hold, a replay cannot judge this cluster."
        )
        why = "The simulated waits do not match the record, so the gain is unknown."
        return why, remedy if queue.cluster.source == "given" else None
    if _is_mostly_held(queue) and report.sample.users < FEW_USERS and _lack(queue) == "nothing":
        remedy = "Check that the file has all users' jobs before you decide."
        return "They waited for something that the file does not show.", remedy
    return None


def _is_mostly_held(queue: QueueFigures) -> bool:
    is_long = queue.recorded.mean_s > FAR_OFF_S
    return is_long and queue.held_share > MOSTLY_HELD and queue.cluster.source != "guessed"


def _fits_poorly(queue: QueueFigures) -> bool:
    low, high = sorted((queue.recorded.mean_s, queue.stock.mean_s))
    return high > max(FAR_OFF * low, low + FAR_OFF_S)


def _strands_cores(queue: QueueFigures) -> bool:
    return queue.stranded_share >= (SOME_STRANDED if queue.wait_cut >= LARGE_WAIT_CUT else STRANDED)


def _lack(queue: QueueFigures) -> str:
    if queue.queued_share < LEAST_QUEUED:
        return "nothing"
    if _strands_cores(queue):
        return "memory"
    return max(("cores", "gpus", "memory"), key=queue.stock_full.waited_s.__getitem__)


def _finding(queue: QueueFigures, lack: str, gains: bool) -> str:
    is_inferred = queue.cluster.source == "inferred"
    jobs = "On the inferred nodes, jobs" if is_inferred else "Jobs here"
    if gains:
        cut = f"{min(queue.wait_cut, 0.99):.0%}"
        return f"{jobs} wait for memory. With slurmfit, they would have waited {cut} less."
    if lack == "memory" and _strands_cores(queue):
        return f"{jobs} wait for memory, but slurmfit would gain little."
    if lack == "memory":
        return f"{jobs} wait for memory, but it idles few cores, so slurmfit would gain little."
    if lack == "nothing":
        return f"{jobs} seldom wait for memory or for cores, so slurmfit would gain little."
    waited_s = queue.stock_full.waited_s
    if share(waited_s["memory"], sum(waited_s.values())) >= SOME_LACK:
        return f"{jobs} wait more for {LACKS[lack]} than for memory, so slurmfit would gain little."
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
        part = f"only {sample.scored_share:.0%}" if sample.scored_share >= 0.01 else "under 1%"
        yield f"Jobs that completed and were measured have {part} of the memory-hours."
    if queue.cluster.source == "inferred":
        yield (
            "The nodes are inferred from the jobs. Real ones may have idle cores that no job "
            "shows, so the gain may be larger."
        )
    if queue.cluster.source == "guessed":
        yield "The jobs name no nodes, or too many, so the queue is simulated on guessed ones."
    if left_out := sum(queue.left_out.values()):
        names = ", ".join(name or "none" for name in [*queue.left_out][:LEFT_OUT_NAMED])
        yield (
            f"Left out of the queue: {counted(left_out, 'job')} that these nodes could not run "
            f"(partition {names})."
        )
    if sample.pending > MANY_PENDING * sample.jobs:
        yield (
            f"Left out of the queue: {counted(sample.pending, 'job')} that had not started yet. "
            "So the real queue is longer."
        )
    if _is_mostly_held(queue):
        yield (
            f"{queue.held_share:.0%} of the recorded waiting happened beside plenty of room, as "
            "for a dependency or a user's limit. slurmfit does not shorten such waits."
        )
    if _fits_poorly(queue) and queue.cluster.source != "guessed":
        yield (
            f"The model fits this cluster poorly: its mean wait is {duration(queue.stock.mean_s)}, "
            f"and the recorded one is {duration(queue.recorded.mean_s)}."
        )
