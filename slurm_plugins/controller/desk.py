"""Answers job_submit.lua. All of this runs while slurmctld holds its locks."""

import random
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial

from predictor import Predictor
from predictor.recent import Recent
from slurm_plugins.config import Mode
from slurm_plugins.controller.decision import Assessment, Decision, assess, decide
from slurm_plugins.controller.explanation import advice
from slurm_plugins.controller.ledger import Change, Ledger
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.scribe import Scribe
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import NO_VAL, submission_from
from slurm_plugins.controller.submit_socket import Reply
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import State, Token

UNCHANGED = Reply("-")
# Each is collected within a second of being made.
PREDICTIONS_KEPT = 256
ASSESSMENTS_KEPT = 64


@dataclass(kw_only=True)
class Desk:
    """The service swaps `mode`, `site`, `planner` and `predictor` as they change."""

    ledger: Ledger
    scribe: Scribe
    predictor: Predictor
    planner: Planner
    mode: Mode
    on_kill: Callable[[str], None]
    on_change_by_hand: Callable[[], None]
    on_unknown_partition: Callable[[], None]
    site: Site = field(default_factory=Site)
    _predictions: OrderedDict[tuple[int, str], Decision] = field(default_factory=OrderedDict)
    _assessments: Recent[Hashable, tuple[Site, Assessment]] = field(
        default_factory=lambda: Recent(ASSESSMENTS_KEPT)
    )

    def answer(self, fields: Mapping[str, str]) -> Reply:
        if fields["event"] == "submit":
            return self._submit(fields)
        if token := Token.find(fields["token"]):
            self._update(fields["event"], _job_id(fields), token)
        return UNCHANGED

    def collect_prediction(self, uid: int, ticket: str) -> Decision | None:
        return self._predictions.pop((uid, ticket), None)

    def _submit(self, fields: Mapping[str, str]) -> Reply:
        now = time.time()
        assessment = self._assess(fields)
        submission = assessment.submission
        # In time order, so that the ledger only ever appends.
        decision_id = f"{int(now * 1000):011x}{random.getrandbits(24):06x}"
        decision = decide(
            decision_id, assessment, self.site, self.mode, self.predictor, self.planner, int(now)
        )
        if decision.reason is Reason.UNKNOWN_PARTITION:
            self.on_unknown_partition()
        if submission.ticket:
            self._predictions[submission.uid, submission.ticket] = decision
            if len(self._predictions) > PREDICTIONS_KEPT:
                self._predictions.popitem(last=False)
            return UNCHANGED
        plan = f";{decision.plan}" if decision.plan else ""
        line = f"{decision.token}{plan} {advice(decision) if submission.at_terminal else ''}."
        self.scribe.check(decision)
        return Reply(line, partial(self._record, decision, submission.array_tasks, now))

    def _assess(self, fields: Mapping[str, str]) -> Assessment:
        """A loop submits the same job many times. The site is read anew each minute."""
        site, key = self.site, tuple(fields.items())
        known_site, assessment = self._assessments.get(key, (None, None))
        if not assessment or known_site is not site:
            assessment = assess(submission_from(fields), site)
            self._assessments.put(key, (site, assessment))
        return assessment

    def _record(self, decision: Decision, tasks: int, now: float) -> None:
        self.scribe.take(decision)
        if decision.state is State.CUT:
            node_mb = round(decision.token.given_mb * decision.shares_a_node)
            self.predictor.note_cut(decision.job, node_mb, now, tasks)

    def _update(self, event: str, job_id: str, token: Token) -> None:
        if event == "oom":
            self.on_kill(job_id)
            # Accounting will say so too, but the script may be submitted again before then.
            if decision := self.ledger.decision(token.decision_id):
                self.predictor.note_killed(decision.job, token.given_mb * decision.shares_a_node)
        elif token.state in (State.OPEN, State.CUT):
            self.ledger.note(token.decision_id, Change(int(time.time()), job_id, event))
            self.on_change_by_hand()


def _job_id(fields: Mapping[str, str]) -> str:
    task = int(fields.get("array_task_id", NO_VAL))
    return fields["job_id"] if task == NO_VAL else f"{fields['array_job_id']}_{task}"
