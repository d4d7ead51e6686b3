from random import Random

import pytest

from slurm_plugins.simulation import scheduler
from tests.slurm_plugins.simulation.replays import GB, HOUR_S, hours_waited, job, outcome_of, site

ONE_NODE = site((4, 16, 1))


def queued(*jobs):
    """All submitted at once, with priority in this order."""
    return [job(number, sent=0, **changes) for number, changes in enumerate(jobs)]


@pytest.mark.parametrize(
    ("asks", "waits", "lacked"),
    [
        ({}, [0, 0, 1, 1], "memory"),
        ({"cpus": 4, "req_mem_mb": GB}, [0, 1, 2, 3], "cores"),
        ({"gpus": 1, "req_mem_mb": GB}, [0, 1, 2, 3], "gpus"),
    ],
)
def test_jobs_wait_for_whatever_runs_out(asks, waits, lacked):
    assert hours_waited(queued(*[asks] * 4), ONE_NODE) == waits
    full = outcome_of(queued(*[asks] * 4), ONE_NODE).full
    assert full.waited_s[lacked] == sum(full.waited_s.values()) == sum(waits) * HOUR_S
    assert full.stranded_core_s == (2 * HOUR_S if lacked == "memory" else 0)


def test_no_more_cores_are_stranded_than_the_waiting_jobs_want():
    full = outcome_of(queued({}, {}, {}), site((64, 16, 0))).full
    assert (full.stranded_core_s, full.working_core_s) == (HOUR_S, 2 * HOUR_S)


def test_priority_is_the_order_in_which_jobs_really_started():
    jobs = [job(0, cpus=4), job(1, at=9, sent=0.25, cpus=4), job(2, at=5, sent=0.5, cpus=4)]
    assert hours_waited(jobs, ONE_NODE) == [0, 1.75, 0.5]


@pytest.mark.parametrize(("limit_h", "waits"), [(2, [0, 2, 0]), (3, [0, 2, 3]), (None, [0, 2, 3])])
def test_a_job_is_backfilled_only_if_its_limit_ends_in_time(limit_h, waits):
    small = {"time_limit_s": limit_h and limit_h * HOUR_S}
    assert hours_waited(queued({"hours": 2}, {"cpus": 4}, small), ONE_NODE) == waits


def test_only_the_node_that_is_free_first_is_reserved():
    jobs = queued({"cpus": 3, "hours": 2}, {"cpus": 3, "hours": 5}, {"cpus": 4}, {"hours": 9})
    assert hours_waited(jobs, site((4, 16, 0), (4, 16, 0))) == [0, 0, 2, 0]


def test_a_blocked_job_does_not_hold_up_nodes_that_it_cannot_use():
    jobs = queued({"gpus": 1}, {"gpus": 1}, {"cpus": 4, "hours": 9})
    assert hours_waited(jobs, site((4, 16, 1), (4, 16, 0))) == [0, 1, 0]


def test_a_stream_of_small_jobs_does_not_starve_one_on_several_nodes():
    small = [job(n, at=9 + n, sent=n / 4, req_mem_mb=GB) for n in range(2, 40)]
    jobs = [job(0), job(1, sent=0.1, nodes=2, cpus=8), *small]
    assert hours_waited(jobs, site((4, 16, 0), (4, 16, 0)))[1] == 0.9


def test_partitions_have_their_own_nodes_and_share_the_common_ones():
    on = site((4, 16, 0, "a"), (4, 16, 0, "a", "b"))
    jobs = queued(*({"cpus": 4, "partition": name} for name in "bbaab"))
    assert hours_waited(jobs, on) == [0, 1, 0, 1, 2]


def test_smaller_bookings_let_more_jobs_run_at_once():
    assert hours_waited(queued(*[{}] * 4), ONE_NODE, 2300) == [0, 0, 0, 0]


def test_a_cut_waits_for_the_runs_that_it_was_learned_from():
    jobs = [job(n, at=n // 3 * 1.1, sent=0) for n in range(9)]
    sizes = [None] * 3 + [3 * GB] * 6
    waits = hours_waited(jobs, site((9, 28, 0)), sizes, at="start")
    assert waits == [0, 0, 0, 1, 1, 1, 1, 2, 2]


def test_a_cut_job_starts_only_on_a_node_that_could_hold_its_request():
    jobs = queued(*[{"cpus": 4}] * 2)
    assert hours_waited(jobs, site((4, 4, 0), (4, 16, 0)), 3 * GB) == [0, 1]


def test_a_pause_for_memory_counts_as_a_wait():
    jobs = queued({"req_mem_mb": 14 * GB, "hours": 5}, {"peak_mem_mb": 6 * GB})
    paused = outcome_of(jobs, ONE_NODE, [None, GB]).jobs.loc[1]
    assert (paused["grew"], paused["delayed"], paused["killed"]) == (True, True, False)
    assert 4 * HOUR_S <= paused["wait_s"] <= 5 * HOUR_S


def test_a_job_that_cannot_grow_is_killed_and_runs_again_with_its_request():
    jobs = queued({"nodes": 2, "cpus": 2, "line": "sbatch --requeue a.sh"})
    rerun = outcome_of(jobs, site((4, 16, 0), (4, 16, 0)), GB).jobs.loc[0]
    assert (rerun["killed"], rerun["wait_s"], rerun["given_mb_s"]) == (
        True,
        HOUR_S,
        9 * GB * HOUR_S,
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_job_runs_and_no_node_is_overbooked(seed, monkeypatch):
    def count(self, host, one, sign):
        real_count(self, host, one, sign)
        assert min(host.free_cpus, host.free_gpus) >= 0
        assert sum(running.mb for running in host.jobs) <= host.memory_mb

    real_count, chance, jobs, sizes = scheduler.Scheduler._count, Random(seed), [], []
    monkeypatch.setattr(scheduler.Scheduler, "_count", count)
    monkeypatch.setattr(scheduler, "DEPTH", 3 + 10 * seed)
    on = site((4, 16, 0, "a"), (8, 32, 2, "a", "b"), (8, 16, 0, "a", "b", "c"), (2, 64, 1, "c"))
    for number in range(200):
        sent, nodes = chance.uniform(0, 20), chance.choice((1, 1, 1, 2, 3))
        asked_mb = chance.choice((1, 4, 16, 30)) * GB
        asks = {
            "partition": chance.choice("abc"), "nodes": nodes, "req_mem_mb": asked_mb,
            "cpus": nodes * chance.choice((1, 2, 4)), "gpus": nodes * (chance.random() < 0.2),
            "peak_mem_mb": chance.uniform(0.1, 1) * asked_mb, "name": chance.choice("xyz"),
            "time_limit_s": chance.choice((None, 60, 9000)), "line": "sbatch --requeue a",
        }  # fmt: skip
        jobs.append(job(number, sent + chance.uniform(0, 9), chance.uniform(0, 2), sent, **asks))
        sizes.append(round(chance.uniform(0.1, 1.2) * asked_mb))
    waits = outcome_of(jobs, on, sizes, at="start").jobs["wait_s"]
    assert len(waits) > 100
    assert waits.min() >= 0
