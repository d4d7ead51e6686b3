"""Answers job_submit.lua. All of this runs while slurmctld holds its locks."""

import random
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from predictor import Predictor
from slurm_plugins.controller.deciding import Assessment, Setting, assess, decide
from slurm_plugins.controller.decision import Decision
from slurm_plugins.controller.explanation import advice
from slurm_plugins.controller.ledger import Change, Ledger
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.retries import Retries
from slurm_plugins.controller.scribe import Scribe
from slurm_plugins.controller.submission import NO_VAL, submission_from
from slurm_plugins.controller.submit_socket import Reply
from slurm_plugins.controller.tally import Tally
from slurm_plugins.slurm.token import Cause, State, Token

UNCHANGED = Reply("-")
# Each is collected within a second of being made.
PREDICTIONS_KEPT = 256


@dataclass(kw_only=True)
class Desk:
    """The service swaps `setting` and `predictor` as they change."""

    ledger: Ledger
    scribe: Scribe
    predictor: Predictor
    setting: Setting
    retries: Retries
    tally: Tally
    on_kill: Callable[[str], None]
    on_change_by_hand: Callable[[], None]
    on_unknown_partition: Callable[[], None]
    _predictions: OrderedDict[tuple[int, str], Decision] = field(default_factory=OrderedDict)

    def answer(self, fields: Mapping[str, str]) -> Reply:
        if fields["event"] == "submit":
            return self._submit(fields)
        if token := Token.find(fields["token"]):
            self._update(fields["event"], _job_id(fields), token)
        return UNCHANGED

    def collect_prediction(self, uid: int, ticket: str) -> Decision | None:
        return self._predictions.pop((uid, ticket), None)

    def _submit(self, fields: Mapping[str, str]) -> Reply:
        now, setting = time.time(), self.setting
        assessment = assess(submission_from(fields), setting)
        submission = assessment.submission
        # In time order, so that the ledger only ever appends.
        decision_id = f"{int(now * 1000):011x}{random.getrandbits(24):06x}"
        decision, rewrite = decide(
            decision_id, assessment, setting, self.predictor, self.retries, int(now)
        )
        if decision.reason is Reason.UNKNOWN_PARTITION:
            self.on_unknown_partition()
        if submission.ticket:
            self._predictions[submission.uid, submission.ticket] = decision
            if len(self._predictions) > PREDICTIONS_KEPT:
                self._predictions.popitem(last=False)
            return UNCHANGED
        token = replace(decision.token, move=rewrite.move) if rewrite else decision.token
        plan = f";{decision.plan}" if decision.plan else ""
        nodes = f"|{rewrite.excluded}" if rewrite else ""
        line = f"{token}{plan}{nodes} {advice(decision) if submission.at_terminal else ''}."
        self.scribe.take(decision)
        return Reply(line, partial(self._record, decision, assessment, now))

    def _record(self, decision: Decision, assessment: Assessment, now: float) -> None:
        self.tally.count_decision(decision, time.time() - now)
        self.scribe.wake()
        if decision.state is State.CUT:
            node_mb = round(decision.token.given_mb * decision.shares_a_node)
            self.predictor.note_cut(decision.job, node_mb, now, assessment.submission.array_tasks)
            if assessment.is_retried_by_others:
                self.retries.note_cut(decision.job)
        elif decision.state is State.OPEN:
            self.predictor.note_uncut(decision.job)

    def _update(self, event: str, job_id: str, token: Token) -> None:
        if event == "oom":
            self.on_kill(job_id)
            if token.cause is Cause.NODE:  # it never ran
                return
            # Accounting will say so too, but the script may be submitted again before then.
            if not (decision := self.ledger.decision(token.decision_id)):
                return
            if token.cause is not Cause.GPU:
                self.predictor.note_killed(decision.job, token.given_mb * decision.shares_a_node)
            elif decision.gpu and decision.gpu.fits_mb:
                self.predictor.note_gpu_too_small(decision.job, decision.gpu.fits_mb)
        elif token.state in (State.OPEN, State.CUT) or token.is_moved:
            self.ledger.note(token.decision_id, Change(int(time.time()), job_id, event))
            self.on_change_by_hand()


def _job_id(fields: Mapping[str, str]) -> str:
    task = int(fields.get("array_task_id", NO_VAL))
    return fields["job_id"] if task == NO_VAL else f"{fields['array_job_id']}_{task}"
