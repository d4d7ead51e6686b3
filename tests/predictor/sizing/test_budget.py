from dataclasses import replace

import numpy as np

from predictor.model.mixture import Forecast
from predictor.model.scale import to_log
from predictor.past.run import Run
from predictor.past.similarity import profile
from predictor.sizing.budget import EXPIRES_AFTER_S, LONG_S, Budget, OpenCuts
from tests.predictor.workloads import REQUEST_MB, START, job, ran

HOUR_S = 3600
SAFE = ran(job(), 2000, START, HOUR_S)
KILLED = replace(SAFE, given_mem_mb=1500, out_of_memory=True)


def budget_after(*jobs, oom_budget=0.005):
    budget = Budget(oom_budget)
    for ended in jobs:
        budget.learn(ended, Run.of(profile(ended)))
    return budget


def size(budget, seconds=HOUR_S, siblings=0, width=0.2):
    forecast = Forecast(np.ones(1), to_log(np.array([2000.0])), np.array([width]), seconds)
    choice = budget.choose(job(), forecast, 256, siblings)
    return choice.size_mb if choice else REQUEST_MB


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
    budget = budget_after(SAFE)
    assert budget.has_room(siblings=0, finished=0)
    assert not budget.has_room(siblings=10, finished=0)
    assert budget.has_room(siblings=10, finished=5)
    assert budget.has_room(siblings=10_000, finished=50)


def test_exposure_counts_each_task_once_until_it_ends_or_is_written_off():
    open_cuts = OpenCuts()
    open_cuts.open("array", family=1, tasks=100, now=0)
    open_cuts.open("array", family=1, tasks=60, now=0)
    open_cuts.close("array", 10)
    assert open_cuts.siblings(1, besides="new") == 50
    assert open_cuts.siblings(1, besides="array") == open_cuts.siblings(2, besides="new") == 0
    open_cuts.expire(EXPIRES_AFTER_S)
    assert open_cuts.siblings(1, besides="new") == 0
