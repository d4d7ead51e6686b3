import random
from dataclasses import replace

import pytest

from predictor import PredictorError
from predictor.embeddings import Embeddings
from predictor.encoders.hashed import HashedEncoder
from predictor.job import Resource
from predictor.past.similarity import profile
from tests.predictor.workloads import (
    START,
    TOOLS_MB,
    job,
    pipeline,
    ran,
    sample_job,
    told_apart_by_words,
)


def test_too_little_history_is_a_clear_message(site):
    site.add(replace(one, peak_mem_mb=None) for one in pipeline(4))
    with pytest.raises(PredictorError, match=r"needs 1 completed job .* has 0; add more"):
        site.train()


@pytest.mark.slow
def test_a_running_predictor_swaps_the_model_in(site):
    site.add(pipeline(150))
    assert site.estimate(sample_job("filter", 9999)).source == "none"
    site.train()
    assert site.estimate(sample_job("filter", 9999)).source == "model"


@pytest.mark.parametrize("tool", TOOLS_MB)
def test_a_new_script_is_sized_from_its_like(trained_site, tool):
    estimate = trained_site.estimate(sample_job(tool, 9999))
    assert estimate.expected_mb == pytest.approx(TOOLS_MB[tool], rel=0.15)
    assert 1.2 * TOOLS_MB[tool] < estimate.size_mb < 2 * TOOLS_MB[tool] + 1000


@pytest.mark.slow
def test_an_encoder_that_helps_is_kept(site):
    site.add(told_apart_by_words(200))
    report = site.train()
    assert report.encoder == "hashed"
    assert report.errors["hashed"] < report.errors["none"] / 2
    assert site.estimate(job("merge mergeing mergeer x")).expected_mb == pytest.approx(1500, 0.2)


@pytest.mark.slow
def test_an_encoder_that_misleads_is_dropped(site):
    jobs = list(told_apart_by_words(200))
    later = [replace(one, peak_mem_mb=3000) for one in jobs[160:]]
    site.add(jobs[:160] + later)
    report = site.train()
    assert report.errors["hashed"] > report.errors["none"]
    assert report.encoder == "none"


@pytest.mark.slow
def test_numbers_in_the_arguments_are_learned(site):
    batches = random.Random(0).choices(range(8, 512), k=30)
    site.add(
        ran(job(arguments=f"--batch {batch}"), 20 * batch, START + 100 * number, 50)
        for number, batch in enumerate(batches)
    )
    site.train()
    unseen = sorted(set(range(50, 500)) - set(batches))
    for batch in (unseen[0], unseen[-1]):
        estimate = site.estimate(job(arguments=f"--batch {batch}"))
        assert estimate.expected_mb == pytest.approx(20 * batch, rel=0.2)


def test_gpu_memory_takes_the_same_path(site):
    site.add(
        replace(one, peak_mem_mb=1, peak_vram_mb=one.peak_mem_mb).as_ram(Resource.VRAM, 40_000)
        for one in pipeline(50)
    )
    site.train()
    estimate = site.estimate(sample_job("align", 9999).as_ram(Resource.VRAM, 40_000))
    assert estimate.expected_mb == pytest.approx(TOOLS_MB["align"], rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "message"), [("none", "no encoder"), ("hashed", "cannot be")])
def test_only_a_pretrained_encoder_can_be_adapted(open_site, encoder, message):
    site = open_site(encoder=encoder)
    site.add(pipeline(120))
    with pytest.raises(PredictorError, match=message):
        site.train(adapt=True)


def test_saved_vectors_are_reused_only_by_the_encoder_that_made_them():
    class Counting(HashedEncoder):
        encoded = 0

        def encode(self, scripts):
            self.encoded += len(scripts)
            return self.sign * super().encode(scripts)

    saved, counts = {}, []
    for sign in (1, 1, -1):
        encoder = Counting()
        encoder.sign = sign
        embeddings = Embeddings.resumed(encoder, saved)
        embeddings.of(profile(job()))
        saved = embeddings.to_save()
        counts.append(encoder.encoded)
    assert counts == [2, 1, 2]
