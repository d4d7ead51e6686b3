"""A service runs for years, so nothing that it remembers may grow without end."""

import numpy as np

from predictor.past import evidence, run_groups
from predictor.past.run import Run
from predictor.past.similarity import profile
from predictor.store import recent_jobs
from tests.predictor.workloads import START, job, pipeline, ran


def test_idle_scripts_are_forgotten_and_busy_ones_are_not(open_site, monkeypatch):
    monkeypatch.setattr(run_groups, "MAX_GROUPS", 100)
    site = open_site()
    site.run(job("./idle"), 500, 500, 500)
    for first in range(0, 200, 10):
        site.run(job("./busy"), 500)
        site.add(pipeline(10, first=first))
    assert site.size(job("./idle")) is None
    assert site.size(job("./busy"))


def test_only_the_jobs_that_ended_last_are_read(site, open_site, monkeypatch):
    monkeypatch.setattr(recent_jobs, "WINDOW", 5)
    site.run(job("./new"), 500, 500, 500)
    site.add(ran(job("./old"), 500, START + at) for at in range(20))
    restarted = open_site()
    assert restarted.size(job("./new"))
    assert "2 of the 3" in restarted.estimate(job("./old")).why


def test_the_nearest_of_a_users_latest_scripts_are_found(monkeypatch):
    monkeypatch.setattr(evidence, "SCRIPTS_PER_USER", 8)
    monkeypatch.setattr(evidence, "MAX_SCRIPTS", 10)
    vectors, index = np.eye(20, dtype=np.float32), evidence.Neighbours()
    runs = [Run.of(profile(ended)) for ended in pipeline(20)]
    for run, vector in zip(runs, vectors, strict=True):
        index.add(1, run, vector)
    assert index.near(1, vectors[15]).runs[0] is runs[15]
    assert np.isnan(index.near(1, vectors[3]).of(runs[3:4])[0])
    assert index.near(2, vectors[15]) is None
    for run, vector in zip(runs[:3], vectors, strict=False):
        index.add(2, run, vector)
    assert index.near(1, vectors[15]) is None
