from dataclasses import replace

import pytest

from predictor import PredictorError
from predictor.store import retention
from predictor.store.history import digest
from tests.predictor.workloads import START, job, pipeline, ran, sample_job

BOBS = job("./secret-project bobs.dat", user="bob", workdir="/home/bob")


def forget(site, user):
    retention.note_forgotten(site.state_dir, [(digest(user), site.now - 1)])
    return retention.prune(site.state_dir)


def on_disk(site):
    return b"".join(path.read_bytes() for path in site.state_dir.glob("history.db*"))


def test_old_jobs_go_with_the_scripts_that_only_they_ran(site):
    site.add([ran(job("old"), 1, START), ran(job("both"), 1, START + 1), job("ageless")])
    site.add([ran(job("both"), 1, START + 100)])
    assert retention.prune(site.state_dir, jobs_before=START + 50) == (2, 1)
    assert [one.script for one in site.history.jobs()] == ["ageless", "both"]
    assert retention.prune(site.state_dir, jobs_before=START + 50) == (0, 0)


def test_a_script_whose_text_has_expired_is_still_sized_and_regains_it(site, open_site):
    site.run(job(), 1000, 1000, 1000)
    assert retention.prune(site.state_dir, scripts_before=site.now) == (0, 1)
    assert {one.script for one in site.history.jobs()} == {None}
    assert open_site().size(job()) == site.size(job()) == 1201
    site.run(job(), 1000)
    assert {one.script for one in site.history.jobs()} == {job().script}


@pytest.mark.slow
def test_expired_scripts_do_not_cost_training_its_encoder(site):
    site.add([*pipeline(50), *pipeline(120, first=100)])
    retention.prune(site.state_dir, scripts_before=START + 60 * 100)
    made = site.train()
    assert (made.jobs, set(made.errors)) == (120, {"none", "hashed"})


def test_a_script_that_comes_back_into_use_while_it_is_pruned_stays(site, monkeypatch):
    site.add([ran(job(), 1, START)])
    change = retention.Eraser.change

    def after_a_new_run(eraser, keys, statement, **values):
        if "DELETE FROM scripts" in statement:
            site.run(job(), 1)
        return change(eraser, keys, statement, **values)

    monkeypatch.setattr(retention.Eraser, "change", after_a_new_run)
    retention.prune(site.state_dir, jobs_before=START + 50)
    assert [one.script for one in site.history.jobs()] == [job().script]


def test_a_forgotten_user_leaves_the_disk_and_a_running_predictor(trained_site):
    site, adas = trained_site, sample_job("merge", 9999)
    site.run(BOBS, 1000, 1000, 1000)
    site.run(job(), 1000, 1000, 1000)
    site.run(job(user="bob"), 1000)
    assert site.estimate(BOBS).source == "history"
    assert b"secret-project" in on_disk(site)
    before = site.estimate(adas)
    assert forget(site, "bob") == (4, 1)
    assert site.predictor.refresh()
    assert site.estimate(BOBS).why.startswith("its request and the site's earlier jobs")
    assert site.size(job()) == 1201
    assert site.estimate(adas).expected_mb == pytest.approx(before.expected_mb, 0.1)
    assert b"secret-project" not in on_disk(site)
    assert b"/home/bob" not in on_disk(site)
    assert site.train().forgettings == 1


def test_their_past_is_turned_away_and_their_future_is_not(site):
    site.run(BOBS, 1000)
    (past,) = site.history.jobs()
    forget(site, "bob")
    assert site.history.add([past, replace(past, submit=None, start=None, end=None)]) == 0
    assert b"secret-project" not in on_disk(site)
    site.run(BOBS, 1000)
    assert retention.prune(site.state_dir) == (0, 0)
    assert len(site.history) == 1


def test_a_training_that_began_before_a_forgetting_is_not_kept(site):
    site.add(pipeline(20))
    with pytest.raises(PredictorError, match="forgotten during this training"):
        site.train(progress=lambda done, total: done == 1 and forget(site, "ada"))
    assert not (site.state_dir / "models/1").exists()
