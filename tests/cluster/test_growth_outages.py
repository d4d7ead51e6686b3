"""Whichever part is down, a cut job is not killed, does not hang, and leaves nothing booked."""

import json

import pytest

from tests.cluster.growing import NODE_MB, REQUEST_MB
from tests.cluster.harness import FLOOR_MB, until

pytestmark = pytest.mark.usefixtures("cleared")


def stand_ins(cluster):
    return cluster.call("pgrep", "-f", "sfit-node grow", user="root").stdout.split()


def test_jobs_start_grow_wait_and_end_with_the_service_and_the_agent_down(cluster, nodes):
    job_id = nodes.cut("take plain 900", "--hold", "--time=10")
    with cluster.stopped("sfit", "KILL"), cluster.stopped("agent", "KILL"):
        with nodes.full(leaving_mb=FLOOR_MB):
            cluster.run("scontrol", "release", job_id)
            nodes.waiting(job_id)
            assert "took" not in cluster.output(job_id)
            (first,) = stand_ins(cluster)
            cluster.root("kill", "-KILL", first)
            until(lambda: set(stand_ins(cluster)) - {first})
        nodes.completed(job_id)
        nodes.cleared()
        until(lambda: not stand_ins(cluster))
    assert "waited" in cluster.output(job_id)
    until(lambda: "aited" in cluster.run("sfit", "explain", job_id))


def test_a_new_agent_takes_over_a_job_that_has_grown_and_its_holder(cluster, nodes):
    job_id = nodes.cut("take plain 600 1 taken-over && take plain 1000")
    nodes.printed(job_id)
    until(lambda: nodes.holders() and not nodes.gates())
    holders = nodes.holders()
    with cluster.stopped("agent", "KILL"):
        until(lambda: stand_ins(cluster))
    until(lambda: not stand_ins(cluster))
    assert nodes.holders() == holders
    nodes.signal("taken-over")
    nodes.completed(job_id)


def test_a_job_waits_out_an_outage_of_slurmctld(cluster, nodes):
    script = f"echo ready; {nodes.after('outage')}; take plain 900 1 outage-over"
    job_id = nodes.cut(script, "--time=10")
    nodes.printed(job_id, "ready")
    with cluster.stopped("slurmctld"):
        nodes.signal("outage")
        until(lambda: nodes.state(job_id)["waiting_since"])
        assert nodes.state(job_id)["backed_mb"] == FLOOR_MB
    nodes.signal("outage-over")
    nodes.completed(job_id)


def test_the_sweep_removes_what_a_node_left_behind(cluster, nodes):
    gate = ["ReservationName=slurmfit-n2", "Nodes=n2", "Users=root", "Flags=IGNORE_JOBS,OVERLAP"]
    job_id = nodes.cut("take plain 600 1 swept")
    nodes.printed(job_id)
    until(lambda: nodes.holders() and not nodes.gates())
    in_use = nodes.holders()
    with cluster.stopped("sfit"):
        cluster.root("salloc", "--no-shell", "-p", "slurmfit", "-J", "slurmfit", "-wn2", "--mem=99")
        cluster.root("scontrol", "create", "reservation", "StartTime=now", "Duration=60", *gate)
        assert len(json.loads(cluster.root("sfit", "sweep", "--json"))["done"]) == 2
    until(lambda: nodes.holders() == in_use)
    assert nodes.gates() == []


def test_a_node_that_cannot_let_a_job_grow_gives_it_back_before_it_begins(cluster, nodes):
    script = "echo began $SLURM_MEM_PER_NODE ${SLURM_RESTART_COUNT:-0} | tee -a began"
    for node in ("n1", "n2"):  # so that its two tasks land on two nodes
        nodes.started(nodes.uncut("sleep 1000", 100, "--cpus-per-task=15", node=node))
    job_id = cluster.sbatch("--ntasks=2", "--no-requeue", f"--mem={REQUEST_MB}", f"--wrap={script}")
    assert cluster.finish(job_id) == "COMPLETED"
    assert "cause=node" in cluster.show(job_id, "admin_comment")
    began = f"began {REQUEST_MB} 0\n"
    assert (cluster.home / "began").read_text() == cluster.output(job_id) == began
    assert (cluster.memory(job_id), cluster.show(job_id, "Requeue")) == (REQUEST_MB, "0")


def test_a_child_that_cannot_begin_beside_its_waiting_parent_goes_to_another_node(cluster, nodes):
    """Each asks for a whole node, so stock Slurm would never have put them together."""
    cluster.root("scontrol", "update", "NodeName=n2", "Weight=2")
    parent = nodes.cut(f"sbatch --wait --mem={NODE_MB} -o child --wrap='echo ran'", mb=NODE_MB)
    until(lambda: (child := cluster.home / "child").exists() and child.read_text() == "ran\n", 120)
    assert "cannot grow here" in (cluster.folder / "log/agent.out").read_text()
    assert cluster.show(parent, "RestartCnt") == "0"
