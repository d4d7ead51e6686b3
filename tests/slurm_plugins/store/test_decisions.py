import sqlite3
from dataclasses import replace

import pytest

from predictor import Job
from slurm_plugins.config import Mode
from slurm_plugins.controller.learner import decision_behind
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.attempts import as_asked
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.token import Per, State
from slurm_plugins.store.decisions import DecisionStore, DecisionWriter
from tests.staging.trees import until

SEEN = Job(user="u", name="n", script="#!/bin/sh\nrun\n", arguments="a b", cpus=4, nodes=1)
CUT = Decision(
    id="d1", uid=7, mode=Mode.ENFORCE, job=SEEN, state=State.CUT, per=Per.CPU, asked_mb=1000,
    safe_mb=100, why="steady", may_resize=True,
)  # fmt: skip
RAN = Job(job_id="5_1", user="u", name="n", cpus=4, nodes=1, req_mem_mb=400, peak_mem_mb=90)


@pytest.fixture
def decisions(tmp_path):
    decisions = DecisionStore(tmp_path, create=True)
    decisions.record(CUT)
    return decisions


def test_decisions_come_back_whole_in_another_process(decisions, tmp_path):
    left = Decision(id="d2", uid=7, mode=Mode.OBSERVE, job=Job(), reason=Reason.INTERACTIVE, why="")
    decisions.record(left)
    reader = DecisionStore(tmp_path)
    assert [reader.decision(name) for name in ("d1", "d2", "d3")] == [CUT, left, None]


def test_a_newer_format_is_refused(decisions, tmp_path):
    sqlite3.connect(tmp_path / "decisions.db").execute("PRAGMA user_version = 99")
    with pytest.raises(SfitError, match="format 99 is newer"):
        DecisionStore(tmp_path)


def test_the_request_is_recovered_where_another_tool_replaced_the_token_in_accounting(decisions):
    attempt = Attempt(job=RAN, admin_comment="JS1:abc", alloc_cpus=4)
    assert decision_behind(attempt, decisions) is None
    decisions.link([("5", "d1")])
    job = as_asked(attempt, decision_behind(attempt, decisions))
    assert (job.req_mem_mb, job.given_mem_mb, job.script) == (4000, 400, SEEN.script)
    with_a_reused_id = replace(attempt, job=replace(RAN, user="another"))
    assert decision_behind(with_a_reused_id, decisions) is None


def test_a_step_on_one_of_four_cpus_needs_four_times_its_peak():
    attempt = Attempt(job=RAN, admin_comment=str(CUT.token), alloc_cpus=4, peak_per_cpu_mb=90)
    assert as_asked(attempt).needed_mem_mb == 360


@pytest.mark.parametrize(
    ("state", "limit_mb", "was_killed"),
    [("rescued", 500, True), ("cut", 500, False), ("rescued", 1000, False)],
)
def test_a_rescue_counts_as_a_kill_although_accounting_shows_none(state, limit_mb, was_killed):
    token = f"sfit1:id=1,state={state},per=node,asked=1000,given=500"
    attempt = Attempt(job=Job(state="REQUEUED", req_mem_mb=limit_mb), admin_comment=token)
    assert as_asked(attempt).out_of_memory == was_killed


def test_no_decision_is_applied_while_the_ledger_fails_and_none_is_lost(tmp_path):
    decisions = DecisionStore(tmp_path, create=True)
    writer, applied = DecisionWriter(decisions), []

    def is_applied():
        try:
            writer.take(decision := replace(CUT, id=str(len(applied))))
        except SfitError:
            return False
        applied.append(decision.id)
        writer.wake()
        return True

    assert is_applied()
    until(lambda: decisions.decision("0"))
    database = sqlite3.connect(tmp_path / "decisions.db", timeout=120)
    database.execute("ALTER TABLE decisions RENAME TO gone")
    until(lambda: not is_applied())
    with pytest.raises(SfitError, match="could not be stored"):
        writer.take(CUT)
    database.execute("ALTER TABLE gone RENAME TO decisions")
    until(is_applied)
    writer.flush()
    assert [decisions.decision(name).id for name in applied] == applied
