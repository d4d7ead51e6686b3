"""Which unsaved files a starting job is told to wait for."""

import pytest

from slurm_plugins.controller.dependents import MOST_QUEUED, Dependent, Dependents
from slurm_plugins.store.staging_reports import StagingReports
from slurm_plugins.store.unsaved_jobs import Unsaved

OWNER, OTHER = 60001, 60002


def started(state_dir):
    return Dependents(StagingReports(state_dir, create=True).unsaved)


@pytest.fixture
def dependents(tmp_path):
    jobs = [
        Unsaved(run="job7.0.n1", uid=OWNER, job_id="7", job_name="chain"),
        Unsaved(run="job8.0.n1", uid=OWNER, job_id="8", job_name="", is_given_up=True),
        Unsaved(run="job9.0.n1", uid=OWNER, job_id="5_1", job_name=""),
    ]
    StagingReports(tmp_path, create=True).unsaved.take({"n1": jobs})
    return started(tmp_path)


def awaited(dependents, uid=OWNER, column="job_id", **fields):
    plain = {"ids": (), "job_name": "chain", "is_singleton": False, "ticket": "", "updated": []}
    job = Dependent(uid=uid, **plain | {"is_marked": "updated" in fields} | fields)
    return [getattr(one, column) for one in dependents.awaited_by(job, {"n1"})]


@pytest.mark.parametrize(
    ("dependency", "ids"), [("afternotok:5", [9]), ("singleton", [7]), ("afterany:6", [])]
)
def test_an_update_counts_at_once_and_after_a_restart(dependents, tmp_path, dependency, ids):
    assert dependents.note_update(OWNER, "20", dependency)
    assert awaited(dependents, updated=["20"]) == ids
    dependents._tidy()
    assert awaited(started(tmp_path), updated=["20"]) == ids


def test_a_job_that_can_follow_only_a_completed_one_is_not_marked(dependents):
    assert not dependents.note_update(OWNER, "20", "afterok:7")


def test_an_update_that_the_service_missed_awaits_whatever_its_user_is_saving(dependents):
    assert awaited(dependents, updated=["20"]) == [7, 9]
    assert awaited(dependents, column="state", updated=["20"], ids=["7"]) == ["saving", "guessed"]


def test_a_job_that_slurmctld_said_nothing_of_awaits_only_what_an_update_named(dependents):
    assert awaited(dependents, updated=["20"], is_marked=False) == []
    dependents.note_update(OWNER, "20", "afterany:7")
    assert awaited(dependents, updated=["20"], is_marked=False) == [7]


def test_long_updates_cannot_fill_the_services_memory(dependents):
    long = "afterany:" + ":".join(map(str, range(100, 10_100)))
    for job_id in range(20, 40):
        assert dependents.note_update(OWNER, str(job_id), long)
    assert len(dependents._updates) == MOST_QUEUED


def test_nobody_learns_of_another_users_job_but_by_its_id(dependents):
    dependents.note_update(OWNER, "20", "afterany:7")
    assert awaited(dependents, OTHER, updated=["20"], is_singleton=True) == []
