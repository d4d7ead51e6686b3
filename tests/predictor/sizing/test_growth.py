"""What is learned from jobs whose booking was no limit."""

import pytest

from tests.predictor.workloads import REQUEST_MB, job

SCRIPT = job()


def test_a_running_job_that_has_grown_raises_its_siblings_until_it_is_long_past(site):
    site.run(SCRIPT, 1000, 1000, 1000)
    site.predictor.note_grown(SCRIPT, 4000)
    assert site.size(SCRIPT) == 4800
    site.run(SCRIPT, *[1000] * 16)
    assert site.size(SCRIPT) == pytest.approx(1200, abs=2)


def test_a_cancelled_job_that_had_grown_is_held_by_the_next_size(trained_site):
    trained_site.run(SCRIPT, 1000, 1000, 1000)
    trained_site.run(SCRIPT, 4000, given_mem_mb=1200, could_grow=True, state="CANCELLED")
    assert (trained_site.size(SCRIPT) or REQUEST_MB) >= 4800


def test_a_growing_job_that_ran_out_of_memory_needed_its_whole_request(site):
    site.run(SCRIPT, 1000, 1000, 1000)
    site.run(SCRIPT, 1100, given_mem_mb=1200, could_grow=True, state="OUT_OF_MEMORY")
    site.run(SCRIPT, 1000)
    assert f"ran out of memory at {REQUEST_MB} MB" in site.estimate(SCRIPT).why


def test_a_peak_that_falls_with_a_booking_does_not_follow_a_limit(site):
    site.run(SCRIPT, 4000, 4000, 4000)
    site.run(SCRIPT, 3200, given_mem_mb=12_800, could_grow=True)
    assert site.size(SCRIPT) == pytest.approx(4800, abs=2)


def test_a_steady_script_that_can_grow_is_booked_just_above_its_peak(site):
    site.run(SCRIPT, 950, 1000, 980)
    assert (site.size(SCRIPT, grows=True), site.size(SCRIPT)) == (1064, pytest.approx(1200, abs=2))
    site.predictor.note_grown(SCRIPT, 4000)
    assert site.size(SCRIPT, grows=True) == 4200


def test_one_finished_job_is_enough_to_book_jobs_that_grow_but_not_to_risk_a_kill(site):
    site.run(SCRIPT, 1000)
    assert site.size(SCRIPT, grows=True) is None
    site.train()
    assert 1000 < site.size(SCRIPT, grows=True) < REQUEST_MB / 2
    assert site.size(SCRIPT) is None


def test_a_steady_scripts_margin_widens_while_its_jobs_keep_being_delayed(site):
    site.run(SCRIPT, *[10_000] * 3)
    assert site.size(SCRIPT, grows=True) == 10_500
    site.run(SCRIPT, *[10_000] * 90, seconds=200, could_grow=True, waited_s=100)
    assert site.size(SCRIPT, grows=True) == 12_000
