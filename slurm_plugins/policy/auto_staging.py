"""From a script's watched runs to the directories to stage for it, and when to stop."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import median
from typing import Any, NamedTuple

from pydantic import BaseModel

from slurm_plugins.node_config import Staging
from slurm_plugins.policy.path_templates import expanded, simplest, templates_of
from slurm_plugins.policy.watched_run import DirectoryUsage, WatchedRun, are_related
from slurm_plugins.slurm.patterns import Ids, differs_by_task
from staging.plan import ANY_NEW, Role

# A choice needs at least so many watched runs, and looks at no more than so many.
LEAST_RUNS, MOST_RUNS = 2, 3
# A clear gain, in seconds and as a share of the run; and the least that makes a mount worth while.
LEAST_GAIN_S, LEAST_GAIN_SHARE, LEAST_GAIN_A_DIRECTORY_S = 1, 0.1, 0.2
# What a staged job spends on starting our processes.
START_S = 0.3
# The admin's proposals need no gain to be tried, but they may not be expected to lose this much.
MOST_LOSS_S = 1
MOST_LEVELS_UP = 3
HUNG_FACTOR = 1.5
# Statuses from wait(). A script's trap often exits with 143.
_STOPPED = signal.SIGTERM, signal.SIGKILL, (128 + signal.SIGTERM) << 8
# A copy is given up once it has taken as long as the job would have waited, or this long.
LEAST_COPY_PATIENCE_S = 5
UNFOLLOWED = "not every watched run waited for a directory of this name"
CHANGED = "it changed between runs"
SHARED_BY_TASKS = "an array's tasks share it"
OUTPUT_ON_NODES = "the job's nodes would not see each other's files"
WRITABLE_ON_NODES = "the job has several nodes, and could write there"


class AutoStagingState(StrEnum):
    """Where one script stands: still watched, staged, or given up."""

    WATCHED = "watched"
    PROMISING = "promising"
    """Its next run may complete the evidence, so nodes ask as its jobs start."""
    CHOSEN = "chosen"
    NO_GAIN = "no gain"
    STOPPED = "stopped"


@dataclass(frozen=True, kw_only=True)
class ChosenDirectory:
    """A directory that a script waits for, with the gain from staging it and any obstacle."""

    template: str
    role: Role
    files: int
    bytes: int
    waited_s: float
    gain_s: float
    is_proposed: bool
    saves_early: bool
    """Not if the job leaves it empty."""
    obstacle: str
    is_writable: bool = False


@dataclass(frozen=True)
class StagingVerdict:
    """What to stage for one script, and why."""

    state: AutoStagingState
    why: str
    choices: tuple[ChosenDirectory, ...] = ()
    """Also those that are ruled out."""
    unstaged_s: float | None = None
    staged_s: float | None = None

    @property
    def staged(self) -> list[ChosenDirectory]:
        is_chosen = self.state is AutoStagingState.CHOSEN
        return [one for one in self.choices if is_chosen and not one.obstacle]

    @property
    def gain_s(self) -> float:
        """Threads may wait at once, so their waits can add up to more than the run."""
        return max(min(sum(one.gain_s for one in self.staged) - START_S, self.unstaged_s or 0), 0)

    def for_job(self, nodes: int, is_task: bool, is_auto: bool) -> "StagingVerdict":
        """Jobs of one script can differ in their nodes, and in being an array's tasks."""

        def obstacle_to(one: ChosenDirectory) -> str:
            if not (is_auto or one.is_proposed):
                return "automatic staging is turned off"
            if one.role is Role.IN:
                return WRITABLE_ON_NODES * (nodes > 1 and one.is_writable)
            is_for_all = is_task and not is_one_tasks(one.template)
            return OUTPUT_ON_NODES if nodes > 1 else SHARED_BY_TASKS * is_for_all

        choices = (replace(one, obstacle=one.obstacle or obstacle_to(one)) for one in self.choices)
        verdict = replace(self, choices=tuple(choices))
        if self.staged and not verdict.staged:
            why = "no directory can be staged for this job"
            return replace(verdict, state=AutoStagingState.WATCHED, why=why)
        return verdict


class StagedRun(NamedTuple):
    """A run that was staged without being asked, and what went wrong in it."""

    run: WatchedRun | None
    """None until it has ended."""
    trouble: str


class StartingJob(BaseModel):
    """A node's question: which directories should it stage for this job?"""

    uid: int
    key: str
    ids: Ids
    nodes: int
    workdir: str
    arguments: list[str]


def judge(
    unstaged: Sequence[WatchedRun], staged: Sequence[StagedRun], others: Sequence[WatchedRun]
) -> StagingVerdict:
    """Runs are oldest first. `others` are the user's latest of any script."""
    runs = [run for run in unstaged if not run.status][-MOST_RUNS:]
    if not runs:
        return StagingVerdict(AutoStagingState.WATCHED, "no watched run of it has succeeded yet")
    ended = [one.run for one in staged if one.run]
    times = [run.seconds for run in ended if not run.status]
    unstaged_s, staged_s = median(run.seconds for run in runs), median(times) if times else None
    why = next((one.trouble for one in staged if one.trouble), "")
    if not why and any(_has_failed(run, unstaged_s) for run in ended):
        why = "a staged run failed, and unstaged ones had not"
    if not why and staged_s and len(times) >= LEAST_RUNS and staged_s >= unstaged_s:
        why = "staged runs were no faster"
    if why:
        return StagingVerdict(AutoStagingState.STOPPED, why, (), unstaged_s, staged_s)
    return replace(_choose(runs, unstaged_s, others), unstaged_s=unstaged_s, staged_s=staged_s)


def _has_failed(run: WatchedRun, unstaged_s: float) -> bool:
    """One that Slurm or its owner ended counts only if it may have hung."""
    if run.status in _STOPPED:
        return run.seconds > HUNG_FACTOR * unstaged_s
    return bool(run.status)


def _choose(
    runs: Sequence[WatchedRun], run_s: float, others: Sequence[WatchedRun]
) -> StagingVerdict:
    def choose(*, beside_an_output: bool) -> list[ChosenDirectory]:
        found = (_choice(usage, runs, others, beside_an_output) for usage in runs[-1].directories)
        return list({one.template: one for one in found}.values())

    choices = choose(beside_an_output=False)
    gain_s = sum(one.gain_s for one in choices if not one.obstacle) - START_S
    if gain_s < max(LEAST_GAIN_S, LEAST_GAIN_SHARE * run_s):
        unclear = "it would gain too little"
        choices = [
            c if c.is_proposed else replace(c, obstacle=c.obstacle or unclear) for c in choices
        ]
    elif any(one.role is Role.OUT and not one.obstacle for one in choices):
        choices = choose(beside_an_output=True)
    has_any = any(not one.obstacle for one in choices)
    if len(runs) < LEAST_RUNS:
        why = f"it has {len(runs)} of the {LEAST_RUNS} watched runs that are needed"
        state = AutoStagingState.PROMISING if has_any else AutoStagingState.WATCHED
    elif has_any:
        state, why = AutoStagingState.CHOSEN, f"by its last {len(runs)} unstaged runs"
    elif len(runs) == MOST_RUNS and not any(run.directories for run in runs):
        why = "it hardly waits for small files on a shared file system"
        state = AutoStagingState.NO_GAIN
    else:
        state, why = AutoStagingState.WATCHED, "no directory would both gain and be safe"
    return StagingVerdict(state, why, tuple(choices))


def _choice(
    last: DirectoryUsage,
    runs: Sequence[WatchedRun],
    others: Sequence[WatchedRun],
    beside_an_output: bool,
) -> ChosenDirectory:
    """`beside_an_output`: another directory that the job writes is staged.

    A folder of a few large results is then staged too. They are saved while the job goes on, and
    the other output need not be saved before each of them is written.
    """
    matched = _same_in_each(last, runs) or _overlapping_in_each(last, runs)
    template, usages = matched or (last.path, [replace(last, obstacle=UNFOLLOWED)])
    gain_s = median(one.waited_s - one.cost_s for one in usages)
    is_written = any(one.is_written for one in usages)
    obstacle = next((one.obstacle for one in usages if one.obstacle), "")
    if is_written:
        obstacle = obstacle or _against_output(template, usages, runs, others)
    elif len({(one.path, one.changed_at) for one in usages}) > len({one.path for one in usages}):
        obstacle = obstacle or CHANGED
    if any(run.has_setuid for run in runs) and not all(one.is_own for one in usages):
        obstacle = obstacle or "it is another user's, and the job runs a setuid program"
    if gain_s < (-MOST_LOSS_S if last.is_proposed else LEAST_GAIN_A_DIRECTORY_S):
        if beside_an_output and all(one.is_free_to_save for one in usages):
            gain_s = max(gain_s, 0)
        else:
            obstacle = (
                obstacle or "copying and saving it would take as long as the job waits for it"
            )
    return ChosenDirectory(
        template=template,
        role=Role.OUT if is_written else Role.IN,
        files=last.files,
        bytes=last.bytes,
        waited_s=median(one.waited_s for one in usages),
        gain_s=round(gain_s, 2),
        is_proposed=last.is_proposed,
        saves_early=any(one.files for one in usages),
        obstacle=obstacle,
        is_writable=last.is_writable,
    )


def _same_in_each(
    last: DirectoryUsage, runs: Sequence[WatchedRun]
) -> tuple[str, list[DirectoryUsage]] | None:
    """A template that gives one of each run's directories. mktemp's names have only a parent."""
    latest = {one.path for one in runs[-1].directories}

    def others_in(run: WatchedRun) -> list[DirectoryUsage]:
        """Those whose paths the last run lacks. The one that is most like `last` comes last."""
        new = (one for one in run.directories if one.is_written and one.path not in latest)
        return sorted(new, key=lambda one: len(_common_start([one.path, last.path])))

    for levels in range(1 + MOST_LEVELS_UP * last.is_written):
        by_run = [
            {
                template: one
                for one in (
                    [last] if run is runs[-1] else others_in(run) if levels else run.directories
                )
                for template in templates_of(_above(one.path, levels), run)
            }
            for run in runs
        ]
        if template := simplest(set.intersection(*map(set, by_run))):
            usages = [found[template] for found in by_run]
            if not levels:
                return template, usages
            new_ones = {_above(one.path, levels - 1) for one in usages if one.is_written}
            start = _start_of(new_ones)
            if len(new_ones) != len(usages) or (template == "." and not start):
                return None
            return f"{template}/{start}{ANY_NEW}", usages
    return None


def _overlapping_in_each(
    last: DirectoryUsage, runs: Sequence[WatchedRun]
) -> tuple[str, list[DirectoryUsage]] | None:
    """For an input. By the chance of sampling, one run names a tree and the next its parts."""

    def overlaps(template: str, run: WatchedRun) -> list[DirectoryUsage]:
        path = expanded(template, run.ids, run.workdir, run.arguments)
        return [one for one in run.directories if path and are_related(path, one.path)]

    fitting = {t for t in templates_of(last.path, runs[-1]) if all(overlaps(t, r) for r in runs)}
    if last.is_written or not (template := simplest(fitting)):
        return None
    earlier = [one for run in runs[:-1] for one in overlaps(template, run)]
    is_same_tree = any(are_related(last.path, one.path) for one in earlier)
    has_changed = is_same_tree and last.changed_at > runs[0].began
    obstacle = next((one.obstacle for one in (last, *earlier) if one.obstacle), "")
    if has_changed or any(one.is_written for one in earlier):
        obstacle = obstacle or CHANGED
    return template, [replace(last, obstacle=obstacle)]


def _start_of(paths: set[str]) -> str:
    """What their names share, less what may be chance or a date: `tmp.` or `run_`."""
    common = _common_start([os.path.basename(path) for path in paths])
    found = re.match(r"[^\d%]*[._-]|tmp|[a-zA-Z]{3,}", common)
    return found[0] if found else ""


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _above(path: str, levels: int) -> str:
    return os.path.normpath(path + "/.." * levels)


def _against_output(
    template: str,
    usages: list[DirectoryUsage],
    runs: Sequence[WatchedRun],
    others: Sequence[WatchedRun],
) -> str:
    for usage, run in zip(usages, runs, strict=True):
        at_once = (o for o in others if o.began < run.ended and run.began < o.ended and o != run)
        if any(are_related(usage.path, one.path) for o in at_once for one in o.directories):
            return "another job used it at the same time"
    is_for_all = runs[-1].ids.is_task and not is_one_tasks(template)
    return SHARED_BY_TASKS * is_for_all


def is_one_tasks(template: str) -> bool:
    return differs_by_task(template) or template.endswith(ANY_NEW)


def directories_for(
    job: StartingJob, verdict: StagingVerdict | None, settings: Staging
) -> list[dict[str, Any]]:
    found = []
    for one in verdict.for_job(job.nodes, job.ids.is_task, settings.auto).staged if verdict else ():
        if path := expanded(one.template, job.ids, job.workdir, job.arguments):
            patience_s = max(one.waited_s, LEAST_COPY_PATIENCE_S)
            if one.gain_s < LEAST_GAIN_A_DIRECTORY_S and not one.is_proposed:
                patience_s = LEAST_GAIN_A_DIRECTORY_S  # it cannot repay copying old results in
            chosen = {"path": path, "role": one.role, "saves_early": one.saves_early}
            found.append(chosen | {"copy_patience_s": patience_s})
    return found
