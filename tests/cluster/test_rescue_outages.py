"""A rescue completes although a part of slurmfit, or slurmctld itself, is away."""

import re
import sys

import pytest

from tests.cluster.harness import ASKED_MB, CGROUPS, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = where_jobs_cannot_grow

KILLS = True
EXTRA_CONF = "HealthCheckProgram=/bin/true\nHealthCheckInterval=10"
MEM = f"--mem={ASKED_MB}"
HOG = 'while [ -e "gate-$SLURM_JOB_NAME" ]; do sleep 0.2; done; hog ${MB:-20} ${S:-2}'
HOLD = "hog ${MB:-20} 300 & sleep 2; while [ -e gate-together ]; do sleep 0.2; done; kill $!"
SCRIPTS = {
    "restart.sh": HOG,
    "swept.sh": HOG,
    "stale.sh": HOG,
    "outage.sh": f'[ -n "$SLURM_RESTART_COUNT" -o -z "$MB" ] || S=100; {HOG} || sleep 100',
    "comment.sh": HOG,
    "strict.sh": HOG,
    "fallback.sh": HOG,
    "late.sh": HOG,
    "twice.sh": HOG,
    "unmarked.sh": HOG,
    "grower.sh": HOG,
    "together.sh": f"srun sh -c '{HOLD}' & ({HOLD}); wait",
}

OVERTAKEN_SWEEP = """
import subprocess, sys, time
from slurm_plugins.controller import rerun
from slurm_plugins.slurm import queue
ask_accounting = rerun.attempts_of
def slowly(job_id):
    answer = ask_accounting(job_id)
    while queue.jobs(job_id)[0].token.state != "rescued" or queue.jobs(job_id)[0].is_pending:
        subprocess.run(["sfit", "sweep"], capture_output=True)
        time.sleep(0.5)
    return answer
rerun.attempts_of = slowly
print(rerun.sweep(queue.jobs(sys.argv[1])))
"""


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    cluster.teach(*([MEM, cluster.script(name, CONSENT + body)] for name, body in SCRIPTS.items()))


def start_gated(cluster, name):
    """The job is running at its cut, and outgrows it once the gate is removed."""
    gate = cluster.home / f"gate-{name}"
    gate.touch()
    job_id = cluster.sbatch(MEM, name, MB=GROWN_MB)
    until((cluster.home / f"slurm-{job_id}.out").exists)
    assert cluster.memory(job_id) == FLOOR_MB
    return job_id, gate


def wait_until_held(cluster, job_id):
    until(lambda: cluster.show(job_id, "State") in ("PENDING", "REQUEUE_HOLD"))


def assert_rerun(cluster, job_id):
    until(lambda: cluster.show(job_id, "State", "RestartCnt") == ["COMPLETED", "1"], 120)
    assert cluster.memory(job_id) == ASKED_MB


def test_a_restarted_service_finishes_the_rescue(cluster):
    job_id, gate = start_gated(cluster, "restart.sh")
    with cluster.stopped("sfit", "KILL"):
        gate.unlink()
        wait_until_held(cluster, job_id)
    assert_rerun(cluster, job_id)


def test_sweep_restores_and_releases_with_no_service_and_no_store(cluster):
    job_id, gate = start_gated(cluster, "swept.sh")
    own_hold = cluster.sbatch("--hold", MEM, "swept.sh")
    with cluster.stopped("sfit", "KILL"):
        gate.unlink()
        wait_until_held(cluster, job_id)
        said = cluster.run("sfit", "--state", "/nonexistent", "sweep", user="slurm")
        assert said == f"job {job_id} outgrew its cut; restored {ASKED_MB} MB"
        assert_rerun(cluster, job_id)
        assert cluster.show(own_hold, "Reason") == "JobHeldUser"


def test_a_restore_that_comes_too_late_leaves_the_mark_of_the_kill(cluster):
    """As when the job starts and is killed between our listing the queue and our update."""
    job_id, gate = start_gated(cluster, "stale.sh")
    listed = cluster.show(job_id, "admin_comment")
    with cluster.stopped("sfit"):
        gate.unlink()
        wait_until_held(cluster, job_id)
        update = f"JobId={job_id}", f"AdminComment={listed}"
        assert cluster.call("scontrol", "update", *update, user="slurm").returncode
    assert_rerun(cluster, job_id)


def test_a_site_script_that_refuses_updates_leaves_no_job_held(cluster):
    path = cluster.folder / "etc/job_submit.site.lua"
    path.write_text(
        "function slurm_job_modify(update, job, partitions, uid)"
        "  return uid == 0 and slurm.SUCCESS or slurm.ERROR end"
    )
    try:
        job_id, gate = start_gated(cluster, "strict.sh")
        gate.unlink()
        assert_rerun(cluster, job_id)
        held = cluster.sbatch("--hold", MEM, "strict.sh")
        for user in ("user1", "slurm"):  # all else is still the site's to refuse
            assert cluster.call("scontrol", "release", held, user=user).returncode
    finally:
        path.write_text("")


def test_a_kill_while_slurmctld_is_down_is_rescued_when_it_returns(cluster):
    job_id, gate = start_gated(cluster, "outage.sh")
    dependent = cluster.sbatch(f"--dependency=afterok:{job_id}", "--wrap=:")
    log = cluster.folder / f"log/slurmd-{cluster.show(job_id, 'NodeList')}.log"
    with cluster.stopped("slurmctld"):
        gate.unlink()
        if CGROUPS:
            files = ["--include=cgroup.events", "--include=freezer.state"]  # v2's and v1's
            frozen = ["grep", "-rqsxE", *files, "frozen 1|FROZEN", "/sys/fs/cgroup"]
            until(lambda: cluster.call(*frozen, user="root").returncode == 0)
        else:
            until(lambda: f"StepId={job_id}.batch exceeded memory limit" in log.read_text())
    assert_rerun(cluster, job_id)
    assert cluster.attempts(job_id) == ["REQUEUED", "COMPLETED"]
    assert cluster.finish(dependent) == "COMPLETED"


def test_the_token_outlives_a_tool_that_replaces_the_comment(cluster):
    job_id, gate = start_gated(cluster, "comment.sh")
    cluster.root("scontrol", "update", f"JobId={job_id}", 'AdminComment={"a": "b c"}')
    gate.unlink()
    assert_rerun(cluster, job_id)
    assert cluster.show(job_id, "admin_comment").startswith('{"a": "b c"} sfit1:')


def test_each_task_keeps_its_own_token_when_an_arrays_comment_is_replaced(cluster):
    array = cluster.sbatch("--hold", "--array=1-2", "--no-requeue", "--wrap=:")
    tokens = {f"{array}_{task}": f"sfit1:id={task},state=left" for task in (1, 2)}
    for task, token in tokens.items():
        cluster.root("scontrol", "update", f"JobId={task}", f"AdminComment={token}")
    cluster.root("scontrol", "update", f"JobId={array}", "AdminComment=theirs")
    for task, token in tokens.items():
        assert cluster.show(task, "admin_comment") == f"theirs {token}"


@pytest.mark.skipif(CGROUPS, reason="the kernel enforces the job's limit itself")
def test_steps_that_only_together_pass_the_limit_end_well(cluster):
    """A health check finds that. From 26.05.3 slurmd cancels the job; before, it only says so."""
    (gate := cluster.home / "gate-together").touch()
    job_id = cluster.sbatch(MEM, "together.sh", MB=FLOOR_MB * 3 // 4)
    # A check ends early if it finds a finished job to forget.
    until(lambda: "Exceeded job memory limit" in cluster.output(job_id), 180)
    gate.unlink()
    until(lambda: cluster.show(job_id, "State") == "COMPLETED")
    release = tuple(map(int, re.findall(r"\d+", cluster.root("sinfo", "--version"))))
    assert cluster.show(job_id, "RestartCnt") == ("1" if release >= (26, 5, 3) else "0")


def test_without_the_shim_the_epilog_requeues_in_time_for_dependents(cluster):
    cluster.stop("agent")  # or it would tell the service, which would then cut nothing
    (cluster.folder / "etc/plugstack.conf").write_text("optional /nonexistent/slurmfit.so\n")
    for node in ("n1", "n2"):
        with cluster.stopped(node):
            pass
    job_id, gate = start_gated(cluster, "fallback.sh")
    after = [f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes"]
    dependent = cluster.sbatch(*after, "--wrap=:")
    gate.unlink()
    assert_rerun(cluster, job_id)
    assert cluster.finish(dependent) == "COMPLETED"
    assert cluster.explain(job_id)["rescued_late"]

    # A job that was cut to grow has given no consent, so it is not rerun even if it is killed.
    job_id, gate = start_gated(cluster, "grower.sh")
    comment = f"AdminComment={cluster.show(job_id, 'admin_comment')},grow=1"
    cluster.root("scontrol", "update", f"JobId={job_id}", comment)
    gate.unlink()
    (ending,) = cluster.attempts(job_id)
    assert cluster.finish(job_id) == ending != "COMPLETED"
    assert cluster.root("sfit", "sweep") == ""
    assert cluster.show(job_id, "State", "RestartCnt") == [ending, "0"]

    # Without the epilog too, the sweep still reruns it.
    (cluster.folder / "opt/libexec/epilog-slurmctld").write_text("#!/bin/sh\n")
    job_id, gate = start_gated(cluster, "late.sh")
    gate.unlink()
    cluster.attempts(job_id)
    cluster.root("sfit", "sweep")
    assert_rerun(cluster, job_id)

    # A second sweep that had listed it meanwhile does not run it a third time.
    job_id, gate = start_gated(cluster, "twice.sh")
    with cluster.stopped("sfit"):
        gate.unlink()
        cluster.attempts(job_id)
        until(lambda: cluster.show(job_id, "State") != "COMPLETING")
        assert cluster.root(sys.executable, "-c", OVERTAKEN_SWEEP, job_id) == "([], [])"
    assert_rerun(cluster, job_id)

    # And if whoever requeued it died before marking it.
    job_id, gate = start_gated(cluster, "unmarked.sh")
    with cluster.stopped("sfit"):
        gate.unlink()
        cluster.attempts(job_id)
        cluster.root("scontrol", "requeuehold", job_id)
        until(lambda: "restored" in cluster.root("sfit", "sweep"))
    assert_rerun(cluster, job_id)
