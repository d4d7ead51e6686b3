"""Answers job_submit.lua on a unix socket. All of this runs while slurmctld holds its locks.

Calls come one at a time, so one thread serves them. policy/decide.py makes the decision.
"""

import errno
import os
import random
import socket
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from predictor import Predictor, Resource
from slurm_plugins.chores import Complaints
from slurm_plugins.controller.counters import Counters
from slurm_plugins.controller.explanation import advice
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.decide import Assessment, DecisionContext, Retries, assess_fields, decide
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.submission import NO_VAL
from slurm_plugins.slurm.commands import as_text
from slurm_plugins.slurm.token import Cause, State, Token
from slurm_plugins.store.decisions import DecisionStore, DecisionWriter, RequestChange

HEADER = b"sfit1 "
HEADER_BYTES = len(b"sfit1 000000000\n")
FIRST_READ_BYTES, MAX_MESSAGE_BYTES = 1 << 16, 4 << 20
# The hook has long given up on a message that takes longer than this to arrive.
READ_TIMEOUT_S = 1
PEER_CREDENTIALS = struct.Struct("3i")
# Each is collected within a second of being made.
PREDICTIONS_KEPT = 256


class Reply(NamedTuple):
    """The line that goes back to job_submit.lua."""

    line: str
    afterwards: Callable[[], None] | None = None
    """Work that slurmctld need not wait for."""


Answer = Callable[[Mapping[str, str]], Reply]


def listen(path: Path, owner_uid: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if listener.connect_ex(str(path)) == 0:
            raise SfitError(f"{path}: another sfit serve is listening there")
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o600)
        if os.geteuid() == 0:
            os.chown(path, owner_uid, -1)
    except OSError as error:
        raise SfitError(f"{path}: {error.strerror or error}; run as SlurmUser or root") from None
    listener.listen()
    return listener


def serve(listener: socket.socket, answer: Answer, allowed_uids: Set[int]) -> None:
    """Whatever goes wrong, the connection is closed unanswered, and the job goes in as written."""
    complaints = Complaints("a job went in as written")
    while True:
        with complaints.caught():
            if not (connection := _next_call(listener)):
                return
            with connection:
                if _peer_uid(connection) in allowed_uids and (fields := _receive(connection)):
                    line, afterwards = answer(fields)
                    connection.sendall(f"{line}\n".encode())
                    if afterwards:
                        os.sched_yield()  # slurmctld may have been woken on this CPU
                        afterwards()


def turn_away(listener: socket.socket) -> None:
    """Refuses new calls. `serve` answers those that have come, and returns."""
    listener.shutdown(socket.SHUT_RD)


def _next_call(listener: socket.socket) -> socket.socket | None:
    try:
        return listener.accept()[0]
    except OSError as error:
        if error.errno == errno.EINVAL:  # after `turn_away`
            return None
        raise


def _peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    return int(PEER_CREDENTIALS.unpack(peer)[1])


def _receive(connection: socket.socket) -> dict[str, str]:
    connection.settimeout(READ_TIMEOUT_S)
    if not (message := connection.recv(FIRST_READ_BYTES)):
        return {}
    message = _at_least(HEADER_BYTES, message, connection)
    length = message[len(HEADER) : HEADER_BYTES - 1]
    if not message.startswith(HEADER) or not length.isdigit() or int(length) > MAX_MESSAGE_BYTES:
        raise SfitError("job_submit.lua is not of this release; install the matching one")
    body = _at_least(HEADER_BYTES + int(length), message, connection)[HEADER_BYTES:]
    parts = as_text(body).split("\0")[:-1]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _at_least(size: int, received: bytes, connection: socket.socket) -> bytes:
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise SfitError("job_submit.lua hung up")
        received += more
    return received


UNCHANGED, MARK_DEPENDENT = Reply("-"), Reply("mark")


@dataclass(kw_only=True)
class SubmitHandler:
    """Answers each call. The service replaces `context` and `predictor` as they change."""

    decisions: DecisionStore
    writer: DecisionWriter
    predictor: Predictor
    context: DecisionContext
    retries: Retries
    counters: Counters
    on_kill: Callable[[str], None]
    on_change_by_hand: Callable[[], None]
    on_unknown_partition: Callable[[], None]
    on_dependency: Callable[[int, int, str, str], bool]
    """Takes who sent an update, the job's owner, its id and its new dependency."""
    _predictions: OrderedDict[tuple[int, str], Decision] = field(default_factory=OrderedDict)

    def answer(self, fields: Mapping[str, str]) -> Reply:
        if fields["event"] == "submit":
            return self._submit(fields)
        if fields["event"] == "dependency":
            uids = int(fields["sender"]), int(fields["user_id"])
            may_wait = self.on_dependency(*uids, _job_id(fields), fields["dependency"])
            return MARK_DEPENDENT if may_wait else UNCHANGED
        if token := Token.find(fields["token"]):
            self._update(fields["event"], _job_id(fields), token)
        return UNCHANGED

    def collect_prediction(self, uid: int, ticket: str) -> Decision | None:
        return self._predictions.pop((uid, ticket), None)

    def _submit(self, fields: Mapping[str, str]) -> Reply:
        now, context = time.time(), self.context
        assessment = assess_fields(fields, context)
        submission = assessment.submission
        # In time order, so that new rows go at the end of their table.
        decision_id = f"{int(now * 1000):011x}{random.getrandbits(24):06x}"
        decision, rewrite = decide(
            decision_id, assessment, context, self.predictor, self.retries, int(now)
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
        self.writer.take(decision)
        return Reply(line, partial(self._record, decision, assessment, now))

    def _record(self, decision: Decision, assessment: Assessment, now: float) -> None:
        self.counters.count_decision(decision, time.time() - now)
        self.writer.wake()
        if decision.state is State.CUT:
            node_mb = round(decision.token.given_mb * decision.shares_a_node)
            self.predictor.note_cut(decision.job, node_mb, now, assessment.submission.array_tasks)
            if assessment.is_retried_by_others:
                self.retries.note_cut(decision.job)
        elif decision.state is State.OPEN and not assessment.is_unread:
            self.predictor.note_uncut(decision.job)

    def _update(self, event: str, job_id: str, token: Token) -> None:
        if event == "oom":
            self.on_kill(job_id)
            if token.cause is Cause.NODE:  # it never ran
                return
            # Accounting will say so too, but the script may be submitted again before then.
            if not (decision := self.decisions.decision(token.decision_id)):
                return
            if token.cause is not Cause.GPU:
                self.predictor.note_killed(decision.job, token.given_mb * decision.shares_a_node)
            elif decision.gpu and decision.gpu.fits_mb:
                self.predictor.note_killed(decision.job, decision.gpu.fits_mb, Resource.VRAM)
        elif token.state in (State.OPEN, State.CUT) or token.is_moved:
            self.decisions.note(token.decision_id, RequestChange(int(time.time()), job_id, event))
            self.on_change_by_hand()


def _job_id(fields: Mapping[str, str]) -> str:
    task = int(fields.get("array_task_id", NO_VAL))
    return fields["job_id"] if task == NO_VAL else f"{fields['array_job_id']}_{task}"
