"""Tells the predictor at once of a cut job that fails, or that grows far or has to wait.

Accounting takes some seconds after a job's end, and its script may be submitted again before then.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from predictor import Predictor
from slurm_plugins.chores import Chore
from slurm_plugins.policy.node_reports import GrowthReport
from slurm_plugins.slurm import job_state
from slurm_plugins.store.decisions import DecisionStore

# A report does not name its job's decision, so each costs one call to slurmctld. This allows ten
# calls a second. What does not fit in the backlog is left to accounting.
REST_S, BACKLOG = 0.1, 20
IDLE_S = 3600
# Many jobs grow a little. One that grows this far, or waits this long, warns of its siblings.
FAR_GROWTH, LONG_WAIT_S = 2, 1
# In these, a script that was ended by a signal did not fail.
STOPPED_BY_OTHERS = job_state.WAITING | {"CANCELLED", "NODE_FAIL", "PREEMPTED"}


class EarlyWarnings:
    """A short queue of nodes' reports that the predictor should hear of now."""

    def __init__(
        self,
        decisions: DecisionStore,
        predictor: Callable[[], Predictor],
        on_growth: Callable[[], None],
    ) -> None:
        self._decisions = decisions
        self._predictor = predictor
        self._on_growth = on_growth
        self._reports: deque[GrowthReport] = deque(maxlen=BACKLOG)
        self.chore = Chore("a failure or growth is learned late", self._pass_one_on, IDLE_S, REST_S)

    def take(self, report: GrowthReport) -> None:
        if report.failed:
            self._reports.append(report)
        elif _was_far_too_small(report) and len(self._reports) < BACKLOG:
            self._reports.appendleft(report)
        else:
            return
        self.chore.wake()

    def _pass_one_on(self) -> None:
        if not self._reports:
            return
        report = self._reports.pop()
        if self._reports:
            self.chore.wake()
        if not (found := job_state.of(report.job_id)) or not found.token:
            return
        decision = self._decisions.decision(found.token.decision_id)
        if not decision or decision.uid != report.uid:
            return
        job = replace(decision.job, job_id=found.name)
        if report.failed and found.state not in STOPPED_BY_OTHERS:
            self._predictor().note_failing(job, time.time())
        if _was_far_too_small(report):
            self._predictor().note_grown(job, report.used_mb)
            self._on_growth()


def _was_far_too_small(report: GrowthReport) -> bool:
    least_growth = 1 if report.waited_s >= LONG_WAIT_S else FAR_GROWTH
    return report.used_mb > least_growth * report.booked_mb
