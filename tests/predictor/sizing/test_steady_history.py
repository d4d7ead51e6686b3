from dataclasses import replace

import pytest

from predictor import Estimate
from predictor.past.run_groups import PERIOD_RUNS, RECENT_RUNS
from tests.predictor.workloads import START, job, ran


def test_three_steady_runs_size_the_fourth(site):
    site.run(job(), 1800, 1840)
    assert site.size(job()) is None
    site.run(job(), 1810)
    why = "3 steady runs of this script peaked at 1800 to 1840 MB"
    assert site.estimate(job()) == Estimate(2209, 1810, "history", why)


def test_name_and_request_may_differ(site):
    site.run(job(), 1000, 1200, 1100)
    assert site.size(job(name="other", req_mem_mb=4000)) == site.size(job())


@pytest.mark.parametrize(
    "change",
    [{"user": "bob"}, {"script": "./other"}, {"arguments": "big"}, {"cpus": 8}, {"nodes": 2}],
)
def test_other_work_is_left_alone(site, change):
    site.run(job(), 1000, 1000, 1000)
    assert site.size(replace(job(), **change)) is None


def test_tiny_peaks_are_steady_and_get_the_floor(open_site):
    site = open_site(floor_mb=300)
    site.run(job(), 3, 9, 4)
    assert site.size(job()) == 300


def test_unsteady_runs_are_left_alone(site):
    site.run(job(), 1000, 2000, 1000)
    assert site.size(job()) is None


@pytest.mark.parametrize("request_mb", [1100, None, 0, float("nan")])
def test_no_job_gets_more_than_it_asked_for(site, request_mb):
    site.run(job(), 1000, 1000, 1000)
    assert site.size(job(req_mem_mb=request_mb)) is None


def test_a_missing_peak_is_not_a_run(site):
    site.run(job(), 1000, 1000, None, None)
    assert site.size(job()) is None


def test_what_a_step_needed_counts_over_its_peak(site):
    site.run(job(), 1000, 1000, 1000, needed_mem_mb=4000)
    assert site.size(job()) > 4000


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT", "CANCELLED"])
def test_a_run_that_was_cut_short_is_a_lower_bound(site, state):
    site.run(job(), 1000, 1000, 1000, state=state)
    assert site.size(job()) is None
    site.run(job(), 1000, 1000, 1000)
    site.run(job(), 10, state=state)
    assert 1000 < site.size(job()) < 1300
    site.run(job(), 5000, state=state)
    assert site.size(job()) > 5000


def test_bursts_and_long_jobs_get_a_wider_margin(site):
    site.run(job(), 1500, 1500, 1500)
    site.run(job("./long"), 1500, 1500, 1500, seconds=86_400)
    assert site.size(job()) < site.size(job(), tasks=100) <= 1.35 * 1500
    assert site.size(job()) < site.size(job("./long")) <= 1.35 * 1500


def test_other_scripts_kills_do_not_stop_a_steady_one(site):
    for other in range(40):
        site.run(job(f"./grows {other}"), 300, 300, 300)
        site.kill(job(f"./grows {other}"), 428)
        site.run(job(f"./grows {other}"), 2000)
    site.run(job(), 1500, 1500, 1500)
    assert site.size(job(), tasks=100) <= 1.35 * 1500


def test_the_margin_widens_where_steady_scripts_overshoot_and_narrows_again(site):
    for other in range(12):
        site.run(job(f"./jumps {other}"), 1000, 1000, 1000, 1600)
    site.run(job(), 1000, 1000, 1000)
    assert site.size(job()) == 1600
    site.add(ran(job("./calm"), 1000, site.now + at) for at in range(2010))
    assert site.size(job()) < 1250


def test_a_rare_high_peak_outlasts_the_recent_runs_but_not_for_ever(site):
    site.run(job(), 8000, *[1000] * RECENT_RUNS)
    assert site.size(job()) > 8000
    site.add(ran(job(), 1000, site.now + at) for at in range(2 * PERIOD_RUNS))
    assert site.size(job()) < 1250


def test_old_history_gets_a_wider_margin(site):
    site.run(job(), 1000, 1000, 1000)
    site.now += 365 * 86_400
    assert site.size(job()) == 1500


def test_old_jobs_imported_late_do_not_displace_newer_ones(site):
    site.run(job(), *[4000] * RECENT_RUNS)
    site.add(ran(job(), 500, START + at) for at in range(50))
    assert site.estimate(job()).expected_mb == 4000


@pytest.mark.parametrize("name", ["align_1", "align_9"])
def test_the_name_carries_a_job_where_history_has_no_scripts(site, name):
    for sample in range(3):
        site.run(job(None, name=f"align_{sample}"), 1000)
    assert site.size(job(name=name)) == 1500
    assert site.size(job(name="assemble_1")) is None


def test_a_model_is_bypassed_for_a_steady_script(trained_site):
    trained_site.run(job(), 1000, 1000, 1000)
    assert trained_site.estimate(job()).source == "history"
