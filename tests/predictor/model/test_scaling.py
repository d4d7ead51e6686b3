import random

import pytest

from tests.predictor.workloads import REQUEST_MB, job

GB = 1 << 30


def with_rows(rows, seed=1):
    return job(called=f"==> run.yaml <==\nrows: {rows}\nstep: {seed}\n")


def test_a_few_runs_show_how_memory_follows_a_number_in_a_called_file(site):
    for step, rows in enumerate([1000, 8000, 2000, 500, 4000, 1500], 100):
        site.run(with_rows(rows, step), rows)
    site.train()
    for rows in (700, 6000):
        assert site.estimate(with_rows(rows, 110), grows=True).expected_mb == pytest.approx(
            rows, rel=0.15
        )


def test_the_same_for_the_size_of_the_input(site):
    for sample, size in enumerate([1, 8, 2, 5, 4, 3]):
        site.run(job(f"align s{sample}.bam", input_bytes=size * GB), 1000 * size)
    site.train()
    estimate = site.estimate(job("align s9.bam", input_bytes=11 * GB), grows=True)
    assert estimate.expected_mb == pytest.approx(11_000, rel=0.15)


@pytest.mark.parametrize("grows", [True, False])
def test_an_input_that_has_varied_to_no_effect_raises_no_size(site, grows):
    chance = random.Random(0)
    for size in [1, 8, 2, 30, 4, 3]:
        site.run(job(input_bytes=size * GB), 1000 * chance.uniform(0.95, 1))
    assert site.size(job(input_bytes=100 * GB), grows=grows) < 1300


@pytest.mark.parametrize("grows", [True, False])
def test_a_number_that_has_never_varied_is_taken_to_matter(trained_site, grows):
    trained_site.run(with_rows(100_000), 1000, 1000, 1000)
    assert (trained_site.size(with_rows(1_000_000), grows=grows) or REQUEST_MB) >= 9900
