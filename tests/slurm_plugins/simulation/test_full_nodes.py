from random import Random

import pytest

from predictor import Job
from slurm_plugins.node.growth import cgroup, loop
from slurm_plugins.node.growth.shares import MemoryClaim, share_out
from slurm_plugins.simulation import node
from slurm_plugins.simulation.full_nodes import FullNodes
from slurm_plugins.simulation.node import Clock, Node, Run

GB, HOUR_S = 1024, 3600


def cut_job(number, booked_mb, peak_mb, seconds=HOUR_S, asked_mb=8 * GB):
    return Job(
        job_id=str(number), start=1, end=1 + seconds, req_mem_mb=asked_mb, peak_mem_mb=peak_mb,
        given_mem_mb=booked_mb, could_grow=booked_mb < asked_mb,
    )  # fmt: skip


def reports(jobs, node_mb=None):
    nodes = FullNodes(node_mb)
    return [report for job in jobs for report in nodes.waits(job)] + nodes.finish()


def ends(clock):
    """When each run leaves its node, by its owner."""
    left = {}
    clock.begin_scripts()
    while clock.due:
        run, has_left = clock.advance()
        if has_left:
            left[run.owner] = clock.now
    return left


def test_the_figures_are_the_agents():
    assert (cgroup.CgroupLimits.margin_mb, loop.START_TIMEOUT_S) == (
        node.MARGIN_MB,
        node.START_TIMEOUT_S,
    )


def test_a_job_grows_into_what_another_cut_job_leaves_idle():
    clock = Clock()
    one = Node(8 * GB, clock)
    one.start(Run("idle", 6 * GB + 200, 6 * GB, 100, 1000, True))
    one.start(Run("grows", 4 * GB, GB, 4 * GB, 100, True))
    assert ends(clock) == pytest.approx({"grows": 100, "idle": 1000})


def test_an_uncut_jobs_memory_is_never_lent_and_the_node_is_closed_meanwhile():
    clock = Clock()
    one = Node(8 * GB, clock)
    one.start(Run("uncut", 6 * GB, 6 * GB, 100, 1000, False))
    one.start(grows := Run("grows", 4 * GB, GB, 4 * GB, 100, True))
    clock.begin_scripts()
    clock.advance()
    assert one.free_mb < 0
    assert 1000 < ends(clock)["grows"] == pytest.approx(100 + grows.waited_s)
    assert one.free_mb == 8 * GB


def test_jobs_that_each_ask_for_the_whole_node_do_not_run_together():
    clock = Clock()
    one = Node(8 * GB, clock)
    runs = [Run(name, 8 * GB, GB, 500, 100, True) for name in "ab"]
    for run in runs:
        one.start(run)
        clock.begin_scripts()
    assert ends(clock) == {"a": 100, "b": node.START_TIMEOUT_S}
    assert [run.is_given_back for run in runs] == [False, True]


@pytest.mark.parametrize("request_mb", [400, 1000, 1400, 3000])
def test_as_many_jobs_begin_on_a_crowded_node_as_the_agent_would_let(request_mb):
    clock = Clock()
    one = Node(3000, clock)
    for name in range(10):
        one.start(Run(name, request_mb, 300, 260, 100, True))
    clock.begin_scripts()
    shares = share_out([MemoryClaim(300, request_mb, 0, 0, 48, 112)] * 10, 3000, 3000)
    assert len(one.waiting) == shares.count(0) > 0


def test_jobs_inside_their_bookings_never_wait_and_siblings_that_miss_do():
    assert {job.waited_s for job in reports(cut_job(n, 2 * GB, GB) for n in range(300))} == {0}
    waited = reports(cut_job(n, GB, 6 * GB) for n in range(300))
    assert sum(job.waited_s > HOUR_S / 10 for job in waited) > 100
    assert all(job.end - job.start == round(HOUR_S + job.waited_s) for job in waited)


@pytest.mark.parametrize("node_mb", [None, 16 * GB])
def test_every_job_finishes_once_and_always_alike(node_mb):
    chance, jobs = Random(1), []
    for number in range(600):
        asked_mb = chance.choice((300, GB, 8 * GB, 16 * GB, 40 * GB))
        booked_mb, peak_mb = (chance.uniform(0.01, 1.2) * asked_mb for _ in range(2))
        jobs.append(cut_job(number, booked_mb, peak_mb, chance.randrange(500), asked_mb))
    finished = reports(jobs, node_mb)
    assert sorted(job.job_id for job in finished) == sorted(job.job_id for job in jobs)
    assert finished == reports(jobs, node_mb)


def test_a_nodes_size_comes_from_requests_and_from_the_run_times_of_ended_jobs_only():
    nodes = FullNodes()
    nodes.waits(cut_job(0, GB, GB, seconds=3, asked_mb=GB))
    nodes.waits(cut_job(1, GB, GB, seconds=1, asked_mb=5 * GB))
    assert nodes.node_mb_for(cut_job(2, GB, GB, seconds=10**6, asked_mb=9 * GB)) == 16 * GB
    assert nodes.node_mb_for(cut_job(3, GB, GB, asked_mb=20 * GB)) == 20 * GB
