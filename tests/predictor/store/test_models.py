import json

import pytest

from predictor import Models, PredictorError
from predictor.store import model_files, models
from tests.predictor.workloads import job, pipeline, sample_job

NEW = sample_job("count", 9999)


def test_rolling_back_reaches_a_running_predictor(trained_site):
    before = trained_site.estimate(NEW)
    trained_site.add(pipeline(200, first=300))
    with_first_model = trained_site.estimate(NEW)
    trained_site.train()
    assert trained_site.estimate(NEW) not in (before, with_first_model)
    assert Models(trained_site.state_dir).roll_back() == 1
    assert trained_site.predictor.refresh()
    assert trained_site.estimate(NEW).expected_mb == pytest.approx(
        with_first_model.expected_mb, 0.1
    )


def test_version_zero_is_no_model(trained_site):
    Models(trained_site.state_dir).roll_back(0)
    trained_site.predictor.refresh()
    assert trained_site.estimate(NEW).source == "none"


@pytest.mark.parametrize(("version", "message"), [(None, "no earlier model"), (7, "no model 7")])
def test_rolling_back_to_what_is_not_there_is_refused(trained_site, version, message):
    with pytest.raises(PredictorError, match=message):
        Models(trained_site.state_dir).roll_back(version)
    assert Models(trained_site.state_dir).current() == 1


@pytest.mark.parametrize("name", ["1/model.json", "1/plain.txt", "1/fusion.npz", "current"])
@pytest.mark.parametrize("share_left", [0, 0.4])
def test_a_damaged_model_leaves_steady_history_working(
    trained_site, open_site, caplog, name, share_left
):
    path = trained_site.state_dir / "models" / name
    path.write_bytes(path.read_bytes()[: int(share_left * path.stat().st_size)])
    restarted = open_site()
    restarted.run(job(), 1000, 1000, 1000)
    assert restarted.size(job()) == 1201
    assert restarted.estimate(NEW).source == "none"
    assert len(caplog.records) == 1


def test_a_damaged_new_model_leaves_the_model_in_use(trained_site):
    before = trained_site.estimate(NEW)
    (trained_site.state_dir / "models/2").mkdir()
    choice = {"format": 1, "version": 2, "held": False, "earlier": [1]}
    (trained_site.state_dir / "models/current").write_text(json.dumps(choice))
    assert not trained_site.predictor.refresh()
    assert trained_site.estimate(NEW) == before
    assert trained_site.train().version == 3


def test_a_model_of_another_format_is_refused(trained_site):
    folder = Models(trained_site.state_dir).folder(1)
    (folder / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(PredictorError, match="format 99"):
        model_files.read(folder)


def test_a_training_that_fails_leaves_no_trace(trained_site):
    def interrupt(done, total):
        raise KeyboardInterrupt

    before = sorted(trained_site.state_dir.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        trained_site.train(progress=interrupt)
    assert sorted(trained_site.state_dir.rglob("*")) == before


def test_two_trainings_do_not_overlap(trained_site):
    def train_again(done, total):
        trained_site.train()

    with pytest.raises(PredictorError, match="another training is running"):
        trained_site.train(progress=train_again)


def test_a_rollback_skips_a_model_that_was_rolled_back_from(site):
    site.add(pipeline(20))
    kept = Models(site.state_dir)
    site.train(), site.train()
    assert kept.roll_back() == 1
    assert site.train().version == kept.current() == 3
    assert not kept.choice().held
    assert kept.roll_back() == 1


def test_a_rollback_during_a_training_stands(trained_site):
    kept = Models(trained_site.state_dir)
    trained_site.train(force=True, progress=lambda done, total: done == 1 and kept.roll_back(0))
    assert (kept.current(), len(kept.trainings())) == (0, 2)


def test_new_models_that_are_turned_down_do_not_oust_the_model_in_use(site):
    site.add(pipeline(20))
    site.train(), site.train()
    kept = Models(site.state_dir)
    for _ in range(models.KEPT + 1):
        with kept.drafting() as draft:
            kept.keep(draft, use=False)
    assert (kept.current(), kept.roll_back()) == (2, 1)
    assert not kept.folder(3).exists()


@pytest.mark.slow
def test_only_the_latest_models_are_kept(site):
    site.add(pipeline(20))
    for _ in range(models.KEPT + 2):
        site.train()
    kept = [training.version for training in Models(site.state_dir).trainings()]
    assert kept == list(range(3, models.KEPT + 3))
