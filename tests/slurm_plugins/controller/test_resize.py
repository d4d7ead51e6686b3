"""Which waiting jobs are sized again, and which get their own requests back."""

from dataclasses import replace

import pytest

from predictor import Job, Predictor, Settings
from slurm_plugins.config import Gpus, Mode
from slurm_plugins.controller.resize import CallLimit, plan
from slurm_plugins.policy.decide import DecisionContext
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.overrides import Override, OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import State
from slurm_plugins.store.decisions import DecisionStore, RequestChange
from tests.slurm_plugins.controller.test_submit_handler import CONTEXT, SCRIPT, taught_predictor

CUT = Decision(
    id="d1", uid=7, mode=Mode.ENFORCE, job=Job(user="ann", partition="main"), state=State.CUT,
    asked_mb=1000, safe_mb=300, why="",
)  # fmt: skip
NO_GROWTH = Site(no_growth_partitions=frozenset({"main"}))
NOW = 1_700_000_000


def queued(decision, **changes):
    job = QueuedJob(
        job_id=decision.id, uid=7, state="PENDING", reason="Priority", restarts=0, may_requeue=True,
        memory_mb=decision.given_mb, has_deadline=False, priority=9, nice=0, exit_statuses=(0, 0),
        admin_comment=str(decision.token), token=decision.token,
    )  # fmt: skip
    return replace(job, **changes)


@pytest.mark.parametrize(
    ("decided", "site", "may_requeue", "override", "is_restored"),
    [
        ({"grows": True}, Site(), False, {}, False),
        ({"grows": True}, NO_GROWTH, True, {}, True),
        ({"grows": True}, Site(is_federated=True), True, {}, True),
        ({"grows": True}, Site(limits_virtual_memory=True), True, {}, True),
        ({}, Site(), True, {}, True),  # as release 0.1.0 cut it, with no consent
        ({}, NO_GROWTH, True, {"allow_rerun": True}, False),
        ({}, NO_GROWTH, False, {"allow_no_requeue": True}, False),
        ({"has_requeue_option": True}, NO_GROWTH, True, {}, False),
        ({"has_requeue_option": True}, NO_GROWTH, False, {}, True),
    ],
)
def test_a_cut_stays_only_if_the_job_can_grow_or_may_be_rerun(
    tmp_path, decided, site, may_requeue, override, is_restored
):
    decision, decisions = replace(CUT, **decided), DecisionStore(tmp_path, create=True)
    decisions.record(decision)
    waiting = queued(decision, may_requeue=may_requeue)
    overrides = OverridesInForce(Mode.ENFORCE, [Override(reason="a test", **override)])
    context = DecisionContext(site=site, overrides=overrides, planner=StagingPlanner(), gpus=Gpus())
    resizes = plan([waiting], decisions, Predictor(tmp_path, Settings()), context, now=0)
    assert [resize.size_mb for resize in resizes] == [None] * is_restored


@pytest.fixture
def decisions(tmp_path):
    return DecisionStore(tmp_path, create=True)


@pytest.fixture
def waiting(decisions):
    """A waiting job of a script that now needs 256 MB, booked at this much of its 4000."""

    def waiting(job_id, booked_mb, **changes):
        job = Job(user="root", name="sim", script=SCRIPT, cpus=1, nodes=1, req_mem_mb=4000)
        state = State.CUT if booked_mb < 4000 else State.OPEN
        decision = replace(
            CUT, id=job_id, job=job, state=state, asked_mb=4000, safe_mb=booked_mb, grows=True
        )
        decisions.record(decision := replace(decision, may_resize=True))
        return queued(decision, **changes)

    return waiting


@pytest.fixture
def planned(tmp_path, decisions):
    predictor = taught_predictor(tmp_path, NOW)

    def planned(*jobs, context=CONTEXT):
        resizes = plan(jobs, decisions, predictor, context, NOW)
        return [(resize.job.job_id, resize.size_mb) for resize in resizes]

    return planned


def test_restores_come_first_then_raises_and_then_cuts(waiting, planned):
    jobs = waiting("1", 4000), waiting("2", 100), waiting("3", 300, has_deadline=True)
    assert planned(*jobs) == [("3", None), ("2", 256), ("1", 256)]


def test_a_small_step_is_not_worth_a_call(waiting, planned):
    assert planned(waiting("1", 250), waiting("2", 290), waiting("3", 310)) == [("3", 256)]


def test_a_job_that_has_started_or_was_sized_by_hand_is_not_touched(waiting, planned, decisions):
    jobs = waiting("1", 900, state="RUNNING"), waiting("2", 900, memory_mb=700), waiting("3", 900)
    decisions.note("3", RequestChange(NOW, "3", "sized"))
    assert planned(*jobs) == []


def test_a_job_that_was_reshaped_or_whose_decision_is_lost_is_restored(waiting, planned, decisions):
    reshaped, lost = waiting("1", 256), queued(replace(CUT, id="2"))
    decisions.note("1", RequestChange(NOW, "1", "reshaped"))
    assert planned(reshaped, lost) == [("1", None), ("2", None)]


def test_leaving_enforce_restores_the_cut_jobs_and_cuts_no_more(waiting, planned):
    advising = replace(CONTEXT, overrides=OverridesInForce(Mode.ADVISE))
    assert planned(waiting("1", 256), waiting("2", 4000), context=advising) == [("1", None)]


def test_calls_keep_to_their_rate_after_a_burst_of_ten_seconds_worth():
    limit = CallLimit()
    assert sum(limit.take(60, now=0) for _ in range(100)) == 10
    assert sum(limit.take(60, now=tick / 8) for tick in range(1, 481)) == 60
