"""A script that fails only when it is cut, for a cause that no rule foresees, stops being cut."""

import json
from contextlib import nullcontext

from predictor.estimate import STOPPED, UNCUT_AFTER_FAILURE
from tests.cluster.harness import ASKED_MB, FLOOR_MB, until
from tests.cluster.reruns import where_jobs_grow

pytestmark = where_jobs_grow

MEM = f"--mem={ASKED_MB}"
# Its environment and its limits show its request. Only slurmctld gives the booking away.
CHECKS_ITS_BOOKING = f"hog 20 0.5; [ $(squeue -h -j $SLURM_JOB_ID -o %m) = {ASKED_MB}M ]"
GET_METRICS = (
    r"exec 3<>/dev/tcp/127.0.0.1/9341; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
)
AT_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"


def run(cluster, script):
    job_id = cluster.sbatch(MEM, script)
    return job_id, (cluster.memory(job_id), cluster.finish(job_id))


def test_a_script_that_fails_only_when_cut_is_stopped_until_an_admin_lifts_that(cluster):
    script = cluster.script("checks.sh", CHECKS_ITS_BOOKING)
    cluster.teach([MEM, script])
    for strike in range(3):
        until(lambda: cluster.predict(MEM, script)["action"] == "cut")
        # The node's own word is enough, so a user need not wait for accounting.
        with cluster.stopped("slurmdbd") if strike == 2 else nullcontext():
            failed, outcome = run(cluster, script)
            assert outcome == (FLOOR_MB, "FAILED")
            until(lambda: cluster.predict(MEM, script)["why"] == UNCUT_AFTER_FAILURE, 10)
        uncut, outcome = run(cluster, script)
        assert outcome == (ASKED_MB, "COMPLETED")
        cluster.learned(uncut)
    assert cluster.explain(uncut)["why"] == UNCUT_AFTER_FAILURE
    assert "failed while cut" in cluster.run("sfit", "explain", failed)
    assert [run(cluster, script)[1] for _ in range(2)] == [(ASKED_MB, "COMPLETED")] * 2

    (stopped,) = until(lambda: cluster.status()["stopped_scripts"])
    assert (stopped["user"], stopped["name"]) == ("user1", script)
    assert script in cluster.run("sfit", "status")
    assert cluster.status("user2")["stopped_scripts"] == []
    assert f"stopped cutting '{script}' of user1" in (cluster.folder / "log/sfit.out").read_text()

    cluster.configure(metrics_port=9341)
    with cluster.stopped("sfit", "KILL"):
        assert json.loads(cluster.root("sfit", "stopped", "--json"))["stopped_scripts"] == [stopped]
    until(lambda: STOPPED in cluster.call("sfit", "predict", MEM, script).stdout)
    at_terminal = cluster.run("python3", "-c", AT_A_TERMINAL, "sbatch", "--hold", MEM, script)
    assert STOPPED in at_terminal
    assert "slurmfit_stopped_scripts 1.0" in cluster.run("bash", "-c", GET_METRICS)

    assert cluster.call("sfit", "stopped", "--lift", stopped["id"]).returncode == 2
    cluster.root("sfit", "stopped", "--lift", stopped["id"])
    until(lambda: cluster.memory(at_terminal.split()[-1]) == FLOOR_MB)
    assert cluster.status()["stopped_scripts"] == []


def test_a_cancelled_job_changes_nothing_and_an_ordinary_bug_costs_one_cut(cluster):
    script = cluster.script(
        "buggy.sh", "echo began; hog 20 ${SECONDS_HELD:-0.5}; exit ${STATUS:-0}"
    )
    cluster.teach([MEM, script])
    cancelled = cluster.sbatch(MEM, script, SECONDS_HELD=100)
    until(lambda: "began" in cluster.output(cancelled))
    cluster.run("scancel", cancelled)
    cluster.learned(cancelled)
    for size_mb in (FLOOR_MB, ASKED_MB):
        until(lambda mb=size_mb: cluster.predict(MEM, script)["given_mb"] == mb, 10)
        (job,) = cluster.learned(cluster.sbatch(MEM, script, STATUS=1))
        assert (job["state"], job["given_mem_mb"] or ASKED_MB) == ("FAILED", size_mb)
    until(lambda: cluster.predict(MEM, script)["given_mb"] == FLOOR_MB, 10)
