from dataclasses import replace

import numpy as np
import pytest

from predictor import Growth, Settings
from predictor.model.mixture import forecasts_of
from predictor.model.network import Curves
from predictor.model.scale import to_log
from predictor.past.similarity import profile
from predictor.sizing.cascade import Cascade, Risk
from predictor.sizing.rerun_size import LEAST_JOBS, LONG_S
from tests.predictor.workloads import REQUEST_MB, START, job, ran

HOUR_S = 3600
SAFE = ran(job(), 2000, START, HOUR_S)
KILLED = replace(SAFE, given_mem_mb=1500, out_of_memory=True)
GROWN = replace(SAFE, given_mem_mb=1500, could_grow=True, waited_s=0)
DELAYED = replace(GROWN, waited_s=HOUR_S, end=SAFE.end + HOUR_S)


def budget_after(usual, *jobs, **budgets):
    cascade = Cascade(Settings(**budgets))
    for ended in [usual] * LEAST_JOBS + list(jobs):
        cascade.learn(profile(ended))
        cascade.learn_wait(ended)
    return cascade


def size(cascade, seconds=HOUR_S, width=0.2, asked=None, **risk):
    curves = Curves(
        np.ones((1, 1)), to_log(np.array([[2000]])), np.array([[width]]), np.log([seconds])
    )
    (forecast,) = forecasts_of(curves, to_log(np.array([[REQUEST_MB]])))
    question = cascade.question(
        cascade.evidence(profile(asked or job()), START, None), Risk(**risk)
    )
    return question.rule.choose(job(), forecast, 256)[0] or REQUEST_MB


def booking(cascade, node_mb=4 * REQUEST_MB, width=0.5, **options):
    return size(cascade, width=width, if_short=Growth(node_mb), **options)


def test_less_certainty_a_smaller_budget_and_more_siblings_each_give_more_room():
    usual = size(budget_after(SAFE))
    assert 2000 < usual < size(budget_after(SAFE), width=0.4)
    assert usual < size(budget_after(SAFE, oom_budget=0.0005))
    assert usual < size(budget_after(SAFE), siblings=30)


def test_a_job_too_short_to_save_anything_takes_no_risk():
    assert size(budget_after(SAFE), seconds=1, width=0.4) == REQUEST_MB


def test_among_jobs_of_its_own_length_a_long_job_gets_more_room():
    long_site = budget_after(ran(job(), 2000, START, LONG_S), oom_budget=0.05)
    assert size(long_site, LONG_S) > size(budget_after(SAFE, oom_budget=0.05))


def test_kills_raise_sizes_until_safe_jobs_have_paid_for_them():
    usual = size(budget_after(SAFE))
    assert size(budget_after(SAFE, *[KILLED] * 10)) > 1.3 * usual
    assert size(budget_after(SAFE, *[KILLED] * 10, *[SAFE] * 2000)) <= usual


def test_deaths_at_the_users_own_request_are_not_charged():
    own = replace(KILLED, given_mem_mb=None)
    assert size(budget_after(SAFE, *[own] * 10)) == size(budget_after(SAFE))


def test_a_new_family_is_cut_a_few_at_a_time():
    cascade, new = budget_after(SAFE), job(name="new")
    assert size(cascade, LONG_S, asked=new) < REQUEST_MB
    assert size(cascade, LONG_S, asked=new, siblings=10) == REQUEST_MB
    assert size(cascade, LONG_S, siblings=10) < REQUEST_MB


def test_a_job_that_grows_is_booked_above_the_best_guess_and_far_below_a_safe_size():
    cascade = budget_after(SAFE)
    assert 2000 < booking(cascade) < 0.6 * size(cascade, width=0.5)
    assert booking(cascade, width=0.01) < 2100


def test_siblings_a_small_node_and_a_smaller_budget_each_raise_a_booking():
    usual = booking(cascade := budget_after(SAFE))
    assert (
        usual < booking(cascade, siblings=30) < booking(cascade, siblings=30, asked=job(name="new"))
    )
    assert usual < booking(cascade, node_mb=REQUEST_MB)
    assert usual < booking(budget_after(SAFE, delay_budget=0.0005))
    assert usual == booking(budget_after(SAFE, oom_budget=0.0005))


def test_a_job_that_would_wait_behind_long_ones_is_booked_more():
    """Both sites have the same mean run time and waste. At one, the long jobs hold the memory."""

    def site(short_mb, long_mb):
        short = ran(job(req_mem_mb=short_mb + 9000), short_mb, START, 60)
        return budget_after(short, ran(job(req_mem_mb=long_mb + 9000), long_mb, START, 10 * LONG_S))

    assert booking(site(1, 50_000), seconds=LONG_S) > booking(site(500_000, 1), seconds=LONG_S)


def test_delays_raise_bookings_until_other_jobs_have_paid_for_them():
    usual = booking(budget_after(SAFE))
    assert booking(budget_after(SAFE, *[GROWN] * 10)) <= usual
    assert booking(budget_after(SAFE, *[DELAYED] * 50)) > 1.3 * usual
    assert booking(budget_after(SAFE, *[DELAYED] * 50, *[GROWN] * 15_000)) <= usual


def test_one_users_delays_raise_the_bookings_of_others_only_so_far():
    few, many = (budget_after(SAFE, *[replace(DELAYED, user="bob")] * n) for n in (40, 400))
    assert booking(many) <= booking(few) < booking(many, asked=job(user="bob"))


def test_uncut_jobs_pay_off_delays_but_do_not_lower_bookings_further():
    usual = booking(budget_after(SAFE, delay_budget=0.05))
    later = booking(budget_after(SAFE, *[DELAYED] * 400, *[SAFE] * 10_000, delay_budget=0.05))
    assert later == pytest.approx(usual, rel=0.01)


def test_a_long_queue_of_siblings_is_booked_like_a_node_full_of_them():
    cascade = budget_after(SAFE, *[SAFE] * 50)
    assert booking(cascade, siblings=1000) == booking(cascade, siblings=30) < REQUEST_MB / 2


def test_waits_too_short_to_be_delays_count_if_they_add_up():
    paused = replace(GROWN, waited_s=HOUR_S / 20, end=SAFE.end + HOUR_S // 20)
    assert not paused.was_delayed
    assert booking(budget_after(SAFE, *[paused] * 1000)) > 1.3 * booking(budget_after(SAFE))


def test_delays_and_kills_have_separate_budgets():
    assert size(budget_after(SAFE, *[DELAYED] * 10)) <= size(budget_after(SAFE))
    assert booking(budget_after(SAFE, *[KILLED] * 10)) == booking(budget_after(SAFE))
