"""Only a kill at our own cut brings a job back."""

import pytest

from tests.cluster.harness import ASKED_MB, CGROUPS, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = where_jobs_cannot_grow

KILLS = True
EXTRA_CONF = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=n1,n2 PriorityTier=10
"""
MEM = f"--mem={ASKED_MB}"
# $DO is how a run differs from the three that it was sized by.
BODY = CONSENT + 'touch "began-$SLURM_JOB_ID"; eval "${DO:-hog 20 2}"'


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    names = ("ends.sh", "races.sh", "preempted.sh", "timed.sh", "requeued.sh")
    cluster.teach(*([MEM, cluster.script(name, BODY)] for name in names))


def start_cut(cluster, name, action, *options):
    job_id = cluster.sbatch(MEM, *options, name, DO=action)
    assert cluster.memory(job_id) == FLOOR_MB
    until((cluster.home / f"began-{job_id}").exists)
    return job_id


def assert_ended_once(cluster, job_id, state):
    assert cluster.finish(job_id) == state
    assert cluster.attempts(job_id) == [state]
    assert cluster.root("sfit", "sweep") == ""
    assert cluster.show(job_id, "State", "RestartCnt") == [state, "0"]


def test_failures_and_cancels_stand(cluster):
    actions = ["exit 3", "kill -9 $$", "srun bash -c 'kill -9 $$'", "exit 125", *["sleep 100"] * 3]
    ids = [cluster.sbatch("--hold", MEM, "ends.sh", DO=action) for action in actions]
    assert {cluster.memory(job_id) for job_id in ids} == {FLOOR_MB}
    cluster.run("scontrol", "release", ",".join(ids))
    *failing, cancelled, cancelled_by_root, killed = ids
    until(lambda: all((cluster.home / f"began-{job_id}").exists() for job_id in ids))
    cluster.run("scancel", cancelled)
    cluster.root("scancel", cancelled_by_root)
    cluster.root("scancel", "--batch", "--signal=KILL", killed)
    for job_id in failing:
        assert_ended_once(cluster, job_id, "FAILED")
    for job_id in (cancelled, cancelled_by_root):
        assert_ended_once(cluster, job_id, "CANCELLED")
    assert_ended_once(cluster, killed, cluster.finish(killed))


def test_a_cancel_that_races_the_kill_wins(cluster):
    """From before the kill, through the requeue, to after the restore."""
    delays = [0, 0.1, 0.3, 0.6, 1, 1.5, 2, 2.5, 3, 4]
    action = f"trap '' TERM; until [ -e races.gate ]; do sleep 0.1; done; hog {GROWN_MB} 100"
    ids = [start_cut(cluster, "races.sh", action) for _ in delays]
    cancels = [f"(sleep {delay}; scancel {job}) &" for delay, job in zip(delays, ids, strict=True)]
    cluster.run("bash", "-c", f"touch races.gate; {' '.join(cancels)} wait")
    for job_id in ids:
        assert cluster.finish(job_id) == "CANCELLED"
    cluster.root("sfit", "sweep")
    assert {cluster.show(job_id, "State") for job_id in ids} == {"CANCELLED"}


def test_preemption_stands(cluster):
    job_id = start_cut(cluster, "preempted.sh", "sleep 100", "--nodelist=n2")
    cluster.sbatch("--partition=urgent", "--nodelist=n2", "--exclusive", "--wrap=:")
    assert_ended_once(cluster, job_id, "PREEMPTED")


def test_a_time_limit_stands(cluster):
    job_id = start_cut(cluster, "timed.sh", "sleep 1000")
    # Slurm's limits come in minutes, and it checks them every 30 s.
    # It refuses an end that has passed by the time that it hears of it.
    cluster.root("scontrol", "update", f"JobId={job_id}", "EndTime=now+6")
    assert_ended_once(cluster, job_id, "TIMEOUT")


def test_a_job_that_we_did_not_cut_dies_as_it_always_did(cluster):
    job_id = cluster.sbatch(f"--mem={FLOOR_MB}", f"--wrap=hog {GROWN_MB} 100")
    assert_ended_once(cluster, job_id, "OUT_OF_MEMORY" if CGROUPS else "FAILED")


def test_a_users_own_requeue_and_hold_is_not_released(cluster):
    job_id = start_cut(cluster, "requeued.sh", "sleep 100")
    cluster.run("scontrol", "requeuehold", job_id)
    until(lambda: cluster.show(job_id, "State") in ("PENDING", "REQUEUE_HOLD"))
    assert cluster.root("sfit", "sweep") == ""
    assert cluster.show(job_id, "PriorityLong") == "0"
