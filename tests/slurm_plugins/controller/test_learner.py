"""When an ended attempt is learned, and with what. tests/cluster shows where attempts come from."""

import json
import os
from dataclasses import replace

import pytest

from predictor import History, Job
from slurm_plugins.config import Mode
from slurm_plugins.controller import learner as learning
from slurm_plugins.controller.learner import (
    FURTHEST_EVERY_S,
    FURTHEST_S,
    NEAR_S,
    SETTLE_S,
    Learner,
    LookBack,
)
from slurm_plugins.policy.decision import Decision
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import State
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.store.peak_reports import PeakReports
from slurm_plugins.store.staging_reports import StagingReports

START = 1_700_000_000
END = START + 60
RAN = Job(job_id="7", user="root", submit=START, start=START, end=END, state="COMPLETED", nodes=1)
RAN = replace(RAN, req_mem_mb=300, peak_mem_mb=90, peak_source="sacct")
ENDED = Attempt(job=RAN, raw_id=7, step_nodes=("n1",))


@pytest.fixture
def accounting(monkeypatch):
    """The attempts that accounting has. It has a script for each."""
    attempts = []

    def ended(since, until):
        return [one for one in attempts if since <= one.job.end <= until]

    def scripts(wanted):
        return {(one.job.job_id, one.job.submit): "from accounting" for one in wanted}

    monkeypatch.setattr(learning, "ended_attempts", ended)
    monkeypatch.setattr(learning, "stored_scripts", scripts)
    return attempts


@pytest.fixture
def learner(tmp_path):
    return Learner(
        state_dir=tmp_path,
        history=History(tmp_path),
        decisions=DecisionStore(tmp_path, create=True),
        staged=StagingReports(tmp_path, create=True),
        measured=PeakReports(tmp_path, create=True),
        site=Site,
        listening_since=START,
    )


def hear_from_n1(learner, now, *reports):
    learner.measured.take({"sent": now, "plugins": {"n1": ""}, "reports": list(reports)}, now)


def test_an_attempt_is_learned_and_counted_once(learner, accounting):
    accounting.append(ENDED)
    counted = []
    learner.on_learned = lambda job, _: counted.append(job.job_id)
    assert [learner.learn(START, END + 2).added for _ in range(2)] == [1, 0]
    assert (counted, [job.script for job in learner.history.jobs()]) == (["7"], ["from accounting"])


def test_a_cut_job_is_learned_as_it_was_asked_for(learner, accounting):
    seen = Job(script="seen at submit")
    cut = Decision(id="d1", uid=0, mode=Mode.ENFORCE, job=seen, why="")
    learner.decisions.record(cut := replace(cut, state=State.CUT, asked_mb=4000, safe_mb=300))
    accounting.append(replace(ENDED, admin_comment=str(cut.token)))
    learner.learn(START, END + 2)
    (job,) = learner.history.jobs()
    assert (job.req_mem_mb, job.given_mem_mb, job.script) == (4000, 300, "seen at submit")


def test_an_attempt_waits_for_its_steps_but_not_for_ever(learner, accounting):
    accounting.append(replace(ENDED, settled=False))
    assert learner.learn(START, END + SETTLE_S) == (0, END)
    assert learner.learn(START, END + SETTLE_S + 1) == (1, None)


def test_an_attempt_waits_for_its_nodes_report_and_takes_that_peak(learner, accounting):
    accounting.append(ENDED)
    hear_from_n1(learner, END - 1)
    assert learner.learn(START, END + 2) == (0, END)
    report = {"job_id": 7, "uid": 0, "node": "n1", "began": START, "steps": 1, "source": "kernel"}
    hear_from_n1(learner, END + 2, report | {"peak_mb": 250})
    learner.learn(START, END + 2)
    assert [(job.peak_mem_mb, job.peak_source) for job in learner.history.jobs()] == [
        (250, "kernel")
    ]


@pytest.mark.parametrize(("heard", "now"), [(END + 9, END + 9), (END - 1, END + SETTLE_S + 1)])
def test_with_no_report_to_come_slurms_peak_is_taken(learner, accounting, heard, now):
    accounting.append(ENDED)
    hear_from_n1(learner, heard)
    learner.learn(START, now)
    assert [(job.peak_mem_mb, job.peak_source) for job in learner.history.jobs()] == [(90, "sacct")]


def test_a_sync_notes_how_far_it_got_unless_it_left_a_gap(learner, accounting, tmp_path):
    def synced_until():
        return json.loads((tmp_path / "sync.json").read_text())["synced_until"]

    accounting.append(replace(ENDED, settled=False))
    learner.sync(END + 2)
    assert synced_until() == END
    assert learner.sync(END + 86_400, since=END + 80_000).added == 0
    assert synced_until() == END
    assert learner.sync(END + 86_400).added == 1
    assert synced_until() == END + 86_400


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_a_sync_by_root_leaves_its_note_to_the_owner_of_the_folder(learner, accounting, tmp_path):
    os.chown(tmp_path, 4242, 4242)
    learner.sync(END)
    assert (tmp_path / "sync.json").stat().st_uid == 4242


def looks(every_s):
    look_back, spans = LookBack(), []
    for now in range(1000, 1600, every_s):
        spans.append((look_back.start(now), now))
        look_back.note(now, None)
    return spans


@pytest.mark.parametrize("every_s", [2, 14, 19, 60])
def test_no_record_that_arrives_in_good_time_is_missed_however_slow_accounting_is(every_s):
    spans = looks(every_s)
    for end in range(1000, 1500):
        assert any(since <= end and end + NEAR_S <= now for since, now in spans)


def test_a_late_record_is_found_though_most_looks_are_short():
    spans, late_s = looks(2), FURTHEST_S - FURTHEST_EVERY_S
    for end in range(1000, 1500):
        assert any(since <= end and end + late_s <= now for since, now in spans)
    assert sum(now - since for since, now in spans) / len(spans) < FURTHEST_S / 3


def test_an_attempt_that_was_put_off_is_looked_for_again():
    look_back = LookBack()
    look_back.note(1000, put_off=950)
    assert look_back.start(1002) == 950
