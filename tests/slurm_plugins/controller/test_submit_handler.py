"""From the bytes that job_submit.lua sends to the line that it gets back."""

import os
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from predictor import History, Job, Predictor, Settings
from slurm_plugins.config import Gpus, Mode
from slurm_plugins.controller.counters import Counters
from slurm_plugins.controller.submit_handler import SubmitHandler, listen, serve, turn_away
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.decide import DecisionContext, Retries
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.slurm.site import NodeKind, Partition, Site
from slurm_plugins.slurm.token import State, Token
from slurm_plugins.store.decisions import DecisionStore, DecisionWriter

SCRIPT = "#!/bin/sh\n./simulate\n"
SUBMITTED = {
    "event": "submit", "user_id": "0", "name": "sim", "script": SCRIPT, "partition": "main",
    "max_share:main": "1", "min_mem_per_node": "4000",
}  # fmt: skip
CONTEXT = DecisionContext(
    site=Site({"main": Partition({NodeKind(memory_mb=64_000, cpus=16): 2})}),
    overrides=OverridesInForce(Mode.ENFORCE),
    planner=StagingPlanner(),
    gpus=Gpus(),
)


def taught_predictor(state_dir, now):
    """It has seen SCRIPT peak at 100 MB three times, just before `now`."""
    ran = Job(user="root", name="sim", script=SCRIPT, cpus=1, nodes=1, req_mem_mb=4000)
    ran = replace(ran, state="COMPLETED", peak_mem_mb=100)
    with History(state_dir) as history:
        times = (now - 300, now - 200, now - 100)
        history.add(replace(ran, job_id=str(at), submit=at, start=at, end=at + 9) for at in times)
    return Predictor(state_dir, Settings())


@pytest.fixture
def handler(tmp_path):
    decisions = DecisionStore(tmp_path, create=True)
    return SubmitHandler(
        decisions=decisions,
        writer=DecisionWriter(decisions),
        predictor=taught_predictor(tmp_path, int(tmp_path.stat().st_mtime)),
        context=CONTEXT,
        retries=Retries(),
        counters=Counters(),
        on_kill=Mock(),
        on_change_by_hand=Mock(),
        on_unknown_partition=Mock(),
        on_dependency=Mock(),
    )


def submit(handler, **fields):
    """The token that the job gets, and the decision that is stored."""
    line, afterwards = handler.answer(SUBMITTED | fields)
    afterwards()
    handler.writer.flush()
    token = Token.find(line)
    return token, handler.decisions.decision(token.decision_id)


def test_a_known_script_is_cut_stored_and_counted(handler):
    token, decision = submit(handler)
    assert (token.state, token.asked_mb, token.given_mb, token.grows) == (
        State.CUT,
        4000,
        256,
        True,
    )
    assert (decision.token, decision.job.script) == (token, SCRIPT)
    assert handler.counters.decisions["cut"] == 1


def test_a_new_script_keeps_its_request_and_may_be_cut_later(handler):
    token, _ = submit(handler, script="#!/bin/sh\n./other\n", name="other")
    assert (token.state, token.given_mb) == (State.OPEN, 4000)


@pytest.mark.parametrize(("mode", "is_advised"), [(Mode.OBSERVE, False), (Mode.ADVISE, True)])
def test_only_enforce_cuts_and_only_advise_speaks(handler, mode, is_advised):
    handler.context = replace(CONTEXT, overrides=OverridesInForce(mode))
    line, _ = handler.answer(SUBMITTED | {"SLURM_SFIT_TERMINAL": "1"})
    assert Token.find(line).state is State.LEFT
    assert ("--mem=256M" in line) == is_advised


def test_a_new_partition_is_left_alone_and_makes_the_service_read_the_cluster_again(handler):
    token, decision = submit(handler, partition="new", **{"max_share:new": "1"})
    assert (token.state, decision.reason) == (State.LEFT, Reason.UNKNOWN_PARTITION)
    handler.on_unknown_partition.assert_called_once()


def test_a_prediction_changes_nothing_and_goes_once_to_its_own_user(handler):
    assert handler.answer(SUBMITTED | {"SLURM_SFIT_PREDICT": "ticket"}).line == "-"
    assert handler.collect_prediction(1, "ticket") is None
    decision = handler.collect_prediction(0, "ticket")
    handler.writer.flush()
    assert (decision.safe_mb, handler.decisions.decision(decision.id)) == (256, None)
    assert handler.collect_prediction(0, "ticket") is None


def test_a_kill_raises_the_size_of_the_very_next_job(handler):
    token, _ = submit(handler)
    handler.answer({"event": "oom", "job_id": "7", "token": str(replace(token, state=State.OOM))})
    handler.on_kill.assert_called_once_with("7")
    assert submit(handler)[0].given_mb > token.given_mb


def test_a_users_change_to_an_array_task_is_noted(handler):
    token, _ = submit(handler)
    task = {"job_id": "9", "array_job_id": "7", "array_task_id": "2"}
    handler.answer({"event": "sized", "token": str(token)} | task)
    (change,) = handler.decisions.changes(token.decision_id)
    assert (change.job_id, change.kind) == ("7_2", "sized")
    handler.on_change_by_hand.assert_called_once()


@pytest.fixture
def call(handler, tmp_path, monkeypatch):
    """Sends bytes to the socket. No answer means that the job goes in as written."""
    monkeypatch.chdir(tmp_path)  # a socket's path may be only 107 bytes long
    monkeypatch.setattr("slurm_plugins.controller.submit_handler.READ_TIMEOUT_S", 120)
    path, allowed = Path("submit.sock"), {os.geteuid()}

    def call(message):
        with socket.socket(socket.AF_UNIX) as link, suppress(ConnectionError):
            link.connect(str(path))
            link.sendall(message)
            link.shutdown(socket.SHUT_WR)
            return link.makefile().readline()
        return ""

    call.allowed, call.path = allowed, path
    with listen(path, os.geteuid()) as listener:
        server = threading.Thread(target=serve, args=(listener, handler.answer, allowed))
        server.start()
        yield call
        turn_away(listener)
        server.join()


def message_of(fields):
    body = "".join(f"{key}\0{value}\0" for key, value in fields.items()).encode()
    return b"sfit1 %09d\n%s" % (len(body), body)


@pytest.mark.parametrize(
    "bad",
    [
        b"",
        b"GET / HTTP/1.0\r\n\r\n",
        b"sfit1 999999999\n",
        message_of(SUBMITTED)[:-9],
        message_of(SUBMITTED | {"user_id": "nobody"}),
    ],
)
def test_a_bad_call_gets_no_answer_and_the_next_one_is_served(call, bad):
    assert call(bad) == ""
    assert Token.find(call(message_of(SUBMITTED))).state is State.CUT


def test_a_message_of_several_reads_is_answered(call):
    assert Token.find(call(message_of(SUBMITTED | {"padding": "x" * 200_000}))).given_mb == 256


def test_only_the_allowed_users_are_answered(call):
    call.allowed.clear()
    assert call(message_of(SUBMITTED)) == ""


def test_a_second_service_does_not_take_the_socket(call):
    with pytest.raises(SfitError, match="another sfit serve"):
        listen(call.path, os.geteuid())
    assert call(message_of(SUBMITTED))


def test_a_job_whose_called_files_would_hold_up_slurmctld_is_sized_later(handler, monkeypatch):
    called = "==> a.yaml <==\nrows: 5\n"
    with monkeypatch.context() as slow:
        slow.setattr("predictor.past.called_files.READING_S", -1)
        token, decision = submit(handler, called=called)
    assert (token.state, decision.may_resize, decision.job.called) == (State.OPEN, True, called)
    assert submit(handler, called=called + "x" * 20_000)[0].state is State.OPEN
    assert submit(handler, called=called)[0].state is State.CUT
