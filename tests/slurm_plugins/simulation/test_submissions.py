from dataclasses import replace

from slurm_plugins.simulation.cluster import Host
from slurm_plugins.simulation.submissions import Submissions
from tests.slurm_plugins.simulation.replays import GB, HOUR_S, T0, job, site, workload_of

MAIN = frozenset({"main"})


def submissions_of(jobs, on=None):
    return Submissions.of(workload_of(jobs, on).table, on)


def test_a_node_is_inferred_to_be_as_large_as_the_most_that_it_held_at_once():
    jobs = [
        job(0, hosts="n1", cpus=2),
        job(1, at=0.5, hosts="n[1-2]", nodes=2, cpus=6, gpus=2, partition="wide"),
        job(2, at=1.5, hosts="n2", req_mem_mb=9 * GB),
        job(3, hours=0, hosts="n3", cpus=7),
    ]
    cluster = submissions_of(jobs).cluster
    both = MAIN | {"wide"}
    assert cluster.source == "inferred"
    assert cluster.hosts == [
        Host(7, 8 * GB, 0, MAIN),
        Host(3, 9 * GB, 1, both),
        Host(5, 16 * GB, 1, both),
    ]


def test_without_host_names_there_are_enough_typical_nodes_for_the_busiest_moment():
    cluster = submissions_of([job(n, at=0, cpus=2, hosts="n[1-") for n in range(20)]).cluster
    assert (cluster.source, cluster.hosts) == ("guessed", [Host(14, 64 * GB, 0, MAIN)] * 3)


def test_a_node_that_is_down_now_counts_only_if_a_job_ran_on_it():
    on = site((1, 8, 0), (2, 8, 0), (3, 8, 0))
    down = {name: replace(on.nodes[name], is_in_use=False) for name in ("n1", "n2")}
    cluster = submissions_of([job(hosts="n2")], replace(on, nodes=on.nodes | down)).cluster
    assert [host.cpus for host in cluster.hosts] == [1, 3]


def test_jobs_that_the_nodes_could_not_run_are_counted_by_partition():
    jobs = [job(0), job(1, partition="old"), job(2, cpus=9), job(3, nodes=2, cpus=2)]
    assert submissions_of(jobs, site((4, 16, 0))).left_out == {"main": 2, "old": 1}


def test_a_running_job_holds_its_node_to_the_end_and_one_cancelled_in_the_queue_never_did():
    jobs = [job(0, state="RUNNING", end=None), job(1, hours=0, state="CANCELLED"), job(2)]
    assert submissions_of(jobs).jobs["seconds"].tolist() == [3 * HOUR_S, HOUR_S]


def test_a_throttled_array_stays_throttled():
    throttled = [job(n, sent=0) for n in range(5)]
    ready = submissions_of(throttled, site(*[(4, 64, 0)] * 4)).jobs["ready"]
    assert ready.tolist() == [T0 + n * HOUR_S for n in range(5)]


def test_jobs_that_waited_for_room_were_ready_at_once_and_show_how_quick_slurm_is():
    in_turn = [job(n, at=n * (1 + 2 / HOUR_S), sent=0) for n in range(5)]
    submissions = submissions_of(in_turn, site((4, 12, 0)))
    assert (set(submissions.jobs["ready"]), submissions.turnaround_s) == ({T0}, 2)
