import numpy as np
import pytest

from benchmarks.fit_prior import untrained
from predictor.model.candidates import Candidates
from predictor.model.mixture import Mixture
from predictor.model.network import RADII, ForwardPass
from predictor.model.scale import to_log
from predictor.model.train_network import TrainingSchedule, TrainingSet, loss, tune

FEATURES = 5
REQUEST_MB = 16_000


def candidates_of(peaks_mb, random):
    """The request, then runs. The first feature marks the second candidate."""
    peaks = to_log(np.array([REQUEST_MB, *peaks_mb], "f4"))
    features = random.normal(0, 1, (len(peaks), FEATURES)).astype("f4")
    features[:, 0] = 3 * (np.arange(len(peaks)) == 1)
    return Candidates(features, peaks, np.zeros_like(peaks), np.full_like(peaks, 5))


def samples(count, random):
    """Jobs with two to five runs, of which the marked candidate is always right."""
    peaks = [random.uniform(200, REQUEST_MB, random.integers(2, 6)) for _ in range(count)]
    return TrainingSet.of([(candidates_of(some, random), some[0], 100) for some in peaks])


def test_the_gradient_agrees_with_finite_differences():
    random = np.random.default_rng(0)
    layers = {
        name: layer + random.normal(0, 0.2, layer.shape)
        for name, layer in untrained(FEATURES, random).items()
    }
    batch, depths = samples(6, random), random.uniform(0, 4, (6, 4))
    batch.log_peaks[0] = to_log(REQUEST_MB)
    batch.candidates.request_shifts[:] = random.normal(
        0, 0.5, batch.candidates.request_shifts.shape
    )

    def loss_at(moved):
        return loss(ForwardPass(layers | moved, batch.candidates).curves, batch, depths)

    gradient = ForwardPass(layers, batch.candidates).gradient(loss_at({})[1])
    for name, layer in layers.items():
        step = random.normal(0, 1e-6, layer.shape)
        rise = loss_at({name: layer + step})[0] - loss_at({name: layer - step})[0]
        assert rise / 2 == pytest.approx((gradient[name] * step).sum(), rel=1e-3, abs=1e-12), name


@pytest.mark.slow
def test_tuning_learns_which_candidate_to_believe():
    random = np.random.default_rng(0)
    layers = tune(
        untrained(FEATURES, random), samples(500, random), TrainingSchedule(300, 0.01), random
    )
    one_job = Candidates(*(part[None] for part in candidates_of([1000, 9000, 5000], random)))
    (forecast,) = Mixture.of([layers]).forecasts(one_job)
    assert forecast.median_mb == pytest.approx(1000, rel=0.05)
    assert forecast.seconds == pytest.approx(100, rel=0.2)
    assert forecast.risk(np.array([700, 1500])) == pytest.approx([1, 0], abs=0.02)


def test_no_weights_can_move_a_vote_beyond_its_radius():
    random = np.random.default_rng(0)
    wild = {name: 100 * layer for name, layer in untrained(FEATURES, random).items()}
    candidates = samples(20, random).candidates
    shifts = ForwardPass(wild, candidates).curves.centres - candidates.log_peaks[..., None]
    assert (np.abs(shifts) <= RADII + 1e-4).all()
