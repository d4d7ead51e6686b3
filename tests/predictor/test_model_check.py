import random
from dataclasses import replace

import numpy as np
import pytest

from predictor import Models, model_check, training
from predictor.model import network
from predictor.model.mixture import Mixture
from predictor.store.model_files import ModelScore
from tests.predictor.workloads import job, pipeline, sample_job

NEW = sample_job("merge", 9999)


@pytest.fixture
def bias(monkeypatch):
    """Makes later trainings give a model that is sure of peaks too low (-1) or too high (1)."""
    fit = training.fit

    def bias(way):
        def biased(examples, prior):
            fitted = fit(examples, prior)
            layers = dict(fitted.model.mixture.stacked)
            push = np.zeros_like(layers["votes_bias"])
            push[..., network._SHIFT], push[..., network._WIDTH] = way, -abs(way)
            push[..., network._WEIGHT] = 0, abs(way)
            layers["votes_bias"] = layers["votes_bias"] + 9 * push
            return fitted._replace(model=replace(fitted.model, mixture=Mixture(layers)))

        monkeypatch.setattr(training, "fit", biased)

    return bias


def test_a_new_model_is_checked_on_jobs_that_neither_model_learned_from(trained_site):
    later = sorted(pipeline(100, first=400), key=lambda one: one.end)
    trained_site.add(later)
    made = trained_site.train()
    assert (made.jobs, made.through) == (350, later[49].end)
    assert (made.trial.jobs, made.trial.unseen, made.trial.objection) == (50, True, None)
    assert 0 < made.trial.score.held_gb_hours < made.trial.asked_gb_hours / 2
    assert Models(trained_site.state_dir).current() == 2
    assert Models(trained_site.state_dir).trainings()[-1] == made


@pytest.mark.parametrize(
    ("way", "new_jobs", "objection"),
    [(-1, 100, "killed more"), (1, 100, "more memory"), (1, 0, "more memory")],
)
def test_a_worse_new_model_is_set_aside(trained_site, bias, way, objection, new_jobs):
    trained_site.add(pipeline(new_jobs, first=400))
    before = trained_site.estimate(NEW)
    bias(way)
    made = trained_site.train()
    assert objection in made.trial.objection
    assert made.trial.unseen == bool(new_jobs)
    assert trained_site.estimate(NEW) == before


def test_a_worse_new_model_can_be_forced_in_and_a_sound_one_replaces_it(trained_site, bias):
    bias(-1)
    assert trained_site.train(force=True).trial.objection
    assert Models(trained_site.state_dir).current() == 2
    bias(0)
    replaced = trained_site.train().trial
    assert replaced.rival_score.kills > replaced.score.kills
    assert Models(trained_site.state_dir).current() == 3


def test_a_rescue_does_not_warn_the_models_of_the_job_that_they_are_checked_on(trained_site):
    *usual, last = pipeline(100, first=400)
    killed = replace(last, state="REQUEUED", out_of_memory=True, given_mem_mb=9000)
    rerun = replace(last, submit=last.end, start=last.end, end=last.end + 9, peak_mem_mb=15_000)
    trained_site.add([*usual, killed, rerun])
    check = trained_site.train().trial
    assert check.score.kills == check.rival_score.kills == 1


@pytest.mark.slow
def test_a_new_model_that_is_worse_only_for_gpu_memory_is_set_aside(open_site, monkeypatch):
    site = open_site(encoder="none")
    for batch in random.Random(0).sample(range(8, 200), 80):
        asked = job(f"./fit --batch {batch}", gpus=1, req_vram_mb=40_000)
        site.run(asked, 900, peak_vram_mb=50 * batch)
    site.train()
    assert site.train().trial.objection is None
    fit = training.fit_regression

    def halved(jobs):
        return fit([replace(one, peak_vram_mb=one.peak_vram_mb / 2) for one in jobs])

    monkeypatch.setattr(training, "fit_regression", halved)
    assert site.train().trial.objection.startswith("on GPUs, it would have killed more")


@pytest.mark.parametrize(
    ("new", "old", "passes"),
    [
        ((5, 80), (0, 100), True),  # the budget is there to be spent
        ((6, 10), (5, 100), False),
        ((9, 100), (9, 100), True),
        ((0, 104), (0, 100), True),
        ((0, 106), (5, 100), False),
        ((4, 300), (40, 100), True),
        ((0, 300), (13, 100), False),
        ((39, 300), (40, 100), False),
    ],
)
def test_what_counts_as_worse_where_five_kills_are_allowed(new, old, passes):
    scores = (ModelScore(kills=kills, held_gb_hours=held) for kills, held in (new, old))
    assert (model_check.objection(*scores, 5) is None) == passes
