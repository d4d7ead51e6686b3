"""A transformer from training to a live decision."""

import time

import pytest

from predictor.encoders import adapting
from tests.predictor.workloads import job, told_apart_by_words


@pytest.fixture
def tiny_model(tiny_models, monkeypatch):
    monkeypatch.setattr(adapting, "CPU_STEPS", 15)
    monkeypatch.setattr(
        "predictor.encoders.embedding_worker.NICENESS", 0
    )  # or other tests starve it
    return str(tiny_models["bert"])


def test_a_transformer_answers_in_the_background(open_site, tiny_model):
    site = open_site(encoder=tiny_model)
    site.add(told_apart_by_words(120))
    assert site.train().encoder == tiny_model
    asked = job("count counting counter ghijklmn")
    before = site.estimate(asked)
    deadline = time.monotonic() + 300
    while not site.predictor.refresh() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert abs(site.estimate(asked).expected_mb - 300) < abs(before.expected_mb - 300)


def test_an_adapter_is_tried_beside_its_base_and_again_by_later_trainings(open_site, tiny_model):
    site = open_site(encoder=tiny_model)
    site.add(told_apart_by_words(120))
    first = site.train(adapt=True)
    assert first.errors.keys() == {"none", tiny_model, f"{tiny_model}, adapted"}
    assert first.errors[first.label] == min(first.errors.values())
    assert (site.state_dir / "models/1/adapter").exists() == first.adapted
    assert site.train().label == first.label
