"""Which listing of the queue may answer for a stopped job."""

import time

import pytest

from slurm_plugins.controller.dependents import Dependents
from slurm_plugins.slurm.dependency import jobs_that_may_fail
from slurm_plugins.store.unsaved_jobs import Unsaved

NODE_TIME = 5000


def stopped(number, job_id, seconds_ago):
    since = seconds_ago and NODE_TIME - seconds_ago
    return Unsaved(
        run=f"job{number}.0.n1", uid=1, job_id=job_id, job_name="", completing_since=since
    )


def test_only_a_listing_that_began_after_the_epilog_counts():
    dependents = Dependents()
    dependents._listing = (time.monotonic() - 10, {"7", "20"})
    jobs = [(7, "7", 900), (8, "8", 900), (21, "20_3", 900), (9, "9", 1), (6, "6", None)]
    answers = dependents.of([stopped(*job) for job in jobs], NODE_TIME)
    assert answers == {"job7.0.n1": True, "job8.0.n1": False, "job21.0.n1": True}


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("(null)", []),
        ("afterok:1(unfulfilled),afterany:2_*(unfulfilled)", ["2"]),
        ("after:1+10(unfulfilled)?afternotok:2_3(unfulfilled)", ["2_3"]),
        ("afterany:1:2,singleton", ["1", "2"]),
    ],
)
def test_dependencies_as_squeue_prints_them_and_users_write_them(text, ids):
    assert jobs_that_may_fail(text) == ids
