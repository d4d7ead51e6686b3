"""Which waiting jobs keep their cut when the cluster or the rules change."""

from dataclasses import replace

import pytest

from predictor import Job, Predictor, Settings
from slurm_plugins.config import Gpus, Mode
from slurm_plugins.controller.resize import plan
from slurm_plugins.policy.decide import DecisionContext
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.overrides import Override, OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import State
from slurm_plugins.store.decisions import DecisionStore

CUT = Decision(
    id="d1", uid=7, mode=Mode.ENFORCE, job=Job(user="ann", partition="main"), state=State.CUT,
    asked_mb=1000, safe_mb=300, why="",
)  # fmt: skip
NO_GROWTH = Site(no_growth_partitions=frozenset({"main"}))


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
    waiting = QueuedJob(
        job_id="1", uid=7, state="PENDING", reason="Priority", restarts=0, may_requeue=may_requeue,
        memory_mb=300, has_deadline=False, priority=9, nice=0, exit_statuses=(0, 0),
        admin_comment=str(decision.token), token=decision.token,
    )  # fmt: skip
    overrides = OverridesInForce(Mode.ENFORCE, [Override(reason="a test", **override)])
    context = DecisionContext(site=site, overrides=overrides, planner=StagingPlanner(), gpus=Gpus())
    resizes = plan([waiting], decisions, Predictor(tmp_path, Settings()), context, now=0)
    assert [resize.size_mb for resize in resizes] == [None] * is_restored
