"""GPU memory, from history and from the regression, through a running predictor."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import count, product

import numpy as np
import pytest

from predictor import History, Job, Predictor, Resource, Settings, train
from predictor.gpu.gaussian_process import GaussianProcess

NOW = 10**6
WITH_MARGIN = pytest.approx(6000, abs=5)
MODELS = {"tiny": 1000, "base": 4000, "huge": 16000}
ids = count(1)


def job(model="base", batch=8, seed=0, program="python train.py"):
    script = f"#!/bin/sh\n{program} --model {model} --batch {batch} --seed {seed}"
    return Job(user="u", script=script, gpus=1, req_mem_mb=8000, req_vram_mb=81920)


def ran(asked, peak_vram_mb, **outcome):
    at = next(ids)
    ending = {"state": "COMPLETED", "peak_mem_mb": 900, "peak_vram_mb": peak_vram_mb} | outcome
    return replace(asked, job_id=str(at), submit=at, start=at, end=at + 60, **ending)


def size(state_dir, jobs, asked):
    with History(state_dir) as history:
        history.add(jobs)
    with closing(Predictor(state_dir, Settings())) as predictor:
        return predictor.size_other(Resource.VRAM, asked, NOW)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    runs = product(MODELS, (1, 2, 4, 16, 32), range(4))
    with History(state_dir) as history:
        history.add(ran(job(*run), MODELS[run[0]] * (1 + run[1] / 8)) for run in runs)
    train(state_dir, Settings(encoder="none"))
    return state_dir


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_settings_that_never_ran_together_are_sized_closely(trained, model):
    assert 2 * MODELS[model] < size(trained, [], job(model, 8, 3)).size_mb < 2.7 * MODELS[model]


@pytest.mark.slow
def test_a_job_like_no_other_is_left_alone(trained):
    words = " ".join(
        f"--other-{letter} thing{letter}" for letter in "abcdefghijklmnopqrstuvwxyz" * 4
    )
    words += " " + " ".join(f"word{number}x" for number in range(200))
    assert size(trained, [], replace(job(), script=words)).size_mb is None


@pytest.mark.slow
def test_the_service_predicts_without_the_libraries_that_fit(trained):
    program = f"""if True:
        import sys
        from predictor import Job, Predictor, Resource, Settings
        estimate = Predictor(sys.argv[1], Settings()).size_other(Resource.VRAM, {job()!r}, 0)
        print(estimate.source, *{{"sklearn", "scipy", "lightgbm"}} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", program, trained]) == b"model\n"


@pytest.mark.slow
def test_our_likelihood_and_its_gradient_agree_with_scikit_learns():
    from sklearn.gaussian_process import GaussianProcessRegressor

    from predictor.gpu.fit_constants import Regressor, TermKernel

    random = np.random.default_rng(0)
    table, peaks = random.normal(size=(12, 4)), random.normal(size=12)
    theta = random.normal(size=7)
    ours, theirs = (
        kind(TermKernel(np.exp(theta)), alpha=0, optimizer=None).fit(table, peaks)
        for kind in (Regressor, GaussianProcessRegressor)
    )

    def with_prior(at):
        return theirs.log_marginal_likelihood(at) - 4 * at[:4].var() / 2

    value, gradient = ours.log_marginal_likelihood(theta)
    slopes = [(with_prior(theta + by) - with_prior(theta - by)) / 2e-5 for by in 1e-5 * np.eye(7)]
    assert value - 12 * np.log(2 * np.pi) / 2 == pytest.approx(with_prior(theta))
    assert gradient == pytest.approx(slopes, abs=1e-5)


def test_a_model_of_format_1_predicts_what_release_0_1_0_did(tmp_path):
    np.savez(
        tmp_path / "gpu.npz",
        format=1,
        vocabulary=[7, 9],
        examples=[[1.0, 2.0], [0.0, 3.0], [1.0, 5.0]],
        log_peaks=[10.0, 12.0, 13.0],
        log_scales=[-1.0, -2.0, 0.0, -1.0, -4.0],
    )
    guess = GaussianProcess.load(tmp_path / "gpu.npz").guess({7: 1.0, 9: 4.0, 11: 1.0})
    assert guess == pytest.approx((11.96401504, 0.33607772, 0.9600106))


def test_steady_history_needs_no_training(tmp_path):
    assert size(tmp_path, [ran(job(), 5000) for _ in range(3)], job()).size_mb == WITH_MARGIN


def test_a_card_that_was_too_small_is_not_tried_again(tmp_path):
    lost = ran(job(), 9000, state="REQUEUED", out_of_vram=True, given_vram_mb=10240)
    assert size(tmp_path, [*(ran(job(), 5000) for _ in range(3)), lost], job()).size_mb == 20480


def test_what_a_framework_reserved_is_not_taken_for_need(tmp_path):
    runs = [*(ran(job(), 5000) for _ in range(3)), ran(job(seed=1), 61440, reserves_vram=True)]
    estimate = size(tmp_path, runs, job())
    assert (estimate.size_mb, estimate.expected_mb) == (None, None)
    assert "reserves" in estimate.why


@pytest.mark.parametrize(
    ("program", "size_mb"),
    [("vllm serve", None), ("XLA_PYTHON_CLIENT_PREALLOCATE=false python -m jax.run", WITH_MARGIN)],
)
def test_a_script_that_names_such_a_framework_is_left_alone(tmp_path, program, size_mb):
    asked = job(program=program)
    assert size(tmp_path, [ran(asked, 5000) for _ in range(3)], asked).size_mb == size_mb
