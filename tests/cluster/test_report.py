"""`sfit report` adds up what Slurm itself recorded, and shows users only their own jobs."""

import json
import sys

import pytest

from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

KILLS = True
MEM = f"--mem={ASKED_MB}"
pytestmark = where_jobs_cannot_grow


def report(cluster, *options, user="root"):
    return json.loads(cluster.run("sfit", "report", "--json", *options, user=user))


def run_times_s(cluster, job_id):
    return list(map(int, cluster.root("sacct", "-nXPD", "-o", "ElapsedRaw", "-j", job_id).split()))


def gb_hours(size_mb, seconds):
    return pytest.approx(size_mb / 1024 * seconds / 3600, abs=2e-6)


@pytest.fixture(scope="module")
def jobs(cluster):
    """After three runs of user1's as asked: one cut, one cut too far, and one job of user2's."""
    script = cluster.script("job.sh", CONSENT + "#SBATCH --time=60\nsleep 1; hog ${MB:-20} 2")
    theirs = cluster.sbatch(MEM, "--no-requeue", "--output=/dev/null", script, user="user2")
    cluster.teach([MEM, script])
    cut = cluster.sbatch(MEM, script)
    assert cluster.finish(cut) == "COMPLETED"
    rescued = cluster.sbatch(MEM, script, MB=GROWN_MB)
    assert cluster.finish(rescued) == "COMPLETED"
    assert cluster.attempts(rescued) == ["REQUEUED", "COMPLETED"]
    until(lambda: len(cluster.history()) == 7)
    return {"cut": cut, "rescued": rescued, "theirs": theirs}


def test_the_figures_are_those_of_a_cut_and_a_rescue_that_happened(cluster, jobs):
    (cut_s,), (killed_s, _) = (run_times_s(cluster, jobs[name]) for name in ("cut", "rescued"))
    whole = report(cluster)
    total = whole["total"]
    counts = {"jobs": 6, "enforced": 6, "cut": 2, "rescued": 1, "rescued_late": 0, "not_rerun": 0}
    assert {name: total[name] for name in counts} == counts
    assert total["lost_gb_hours"] == gb_hours(FLOOR_MB, killed_s)
    saved_mb_s = (ASKED_MB - FLOOR_MB) * cut_s - FLOOR_MB * killed_s
    assert total["saved_gb_hours"] == gb_hours(saved_mb_s, 1)
    assert [(row["reason"], row["jobs"]) for row in whole["left_alone"]] == [("no_requeue", 1)]


def test_both_attempts_of_a_rescue_are_learned_with_the_users_own_request(cluster, jobs):
    killed, rerun = cluster.learned(jobs["rescued"])
    assert (killed["state"], killed["out_of_memory"]) == ("REQUEUED", True)
    assert (killed["req_mem_mb"], killed["given_mem_mb"]) == (ASKED_MB, FLOOR_MB)
    assert (rerun["state"], rerun["out_of_memory"]) == ("COMPLETED", False)
    assert (rerun["req_mem_mb"], rerun["given_mem_mb"]) == (ASKED_MB, None)
    assert rerun["peak_mem_mb"] > GROWN_MB
    assert not cluster.explain(jobs["rescued"])["rerun_failed"]


@pytest.mark.parametrize(("user", "count"), [("user1", 5), ("user2", 1)])
def test_a_user_sees_their_own_jobs_and_no_others(cluster, jobs, user, count):
    own = report(cluster, user=user)
    assert [(row["user"], row["jobs"]) for row in own["by_user"]] == [(user, count)]
    assert own["total"] == report(cluster, "--user", user)["total"]


def test_a_user_who_names_another_is_refused(cluster, jobs):
    done = cluster.call("sfit", "report", "--user", "user1", user="user2")
    assert (done.returncode, done.stdout) == (2, "")
    assert "your own jobs only" in done.stderr


def test_a_user_gets_a_row_for_each_of_their_own_jobs(cluster, jobs):
    held = cluster.sbatch("--hold", MEM, "--array=1-3", "--time=5", "--wrap=:")
    cluster.sbatch("--hold", MEM, "--wrap=:", user="user2")
    answer = report(cluster, "--jobs", "--since=1d", user="user1")
    rows = {row["job_id"]: row for row in answer["jobs"]}
    assert [row["user"] for row in answer["jobs"]] == ["user1"] * 6
    cut, rescued, waiting = rows[jobs["cut"]], rows[jobs["rescued"]], rows[f"{held}_[1-3]"]
    assert (cut["asked_mb"], cut["booked_mb"], cut["reruns"]) == (ASKED_MB, FLOOR_MB, 0)
    assert (rescued["booked_mb"], rescued["reruns"]) == (ASKED_MB, 1)
    assert (waiting["states"], waiting["asked_mb"]) == ({"PENDING": 3}, ASKED_MB)
    cells = cluster.root("sacct", "-nP", "-o", "TotalCPU,CPUTimeRAW", "-j", jobs["cut"])
    cpu, held_s = cells.split()[0].split("|")
    assert cut["cpu_efficiency"] == pytest.approx(float(cpu[3:]) / int(held_s), abs=1e-4)
    (advice,) = answer["advice"]  # no memory, as one run needed too much of its request
    assert [one["line"] for one in advice["lines"]] == ["#SBATCH --time=00:15:00"]

    (cluster.home / f"slurm-{jobs['theirs']}.out").touch()
    done = cluster.call("sfit", "report", "--jobs", "--format=JobID")
    assert done.stdout.split() == [f"slurm-{job_id}.out" for job_id in list(rows)[:5]]
    assert done.stderr.endswith(f"of user1 that match the options: {jobs['theirs']}\n")
    cluster.root("scancel", "--state=PENDING")
    until(lambda: not cluster.root("squeue", "-h"))


def test_cores_are_stranded_while_a_job_lacks_only_memory(cluster, jobs):
    def counted():
        code = "from slurm_plugins.slurm.stranded import count_cores; print(*count_cores([]))"
        return list(map(int, cluster.root(sys.executable, "-c", code).split()))

    nodes = cluster.root(
        "sinfo", "-hN", "-p", cluster.show(jobs["cut"], "Partition"), "-o", "%c %m"
    )
    sizes = [list(map(int, line.split())) for line in nodes.splitlines()]
    whole = (f"--mem={sizes[0][1] - 100}", "--wrap=sleep 300")
    ids = [cluster.sbatch(*whole, SFIT="off") for _ in sizes]
    until(lambda: all(cluster.show(job_id, "State") == "RUNNING" for job_id in ids))
    ids += [cluster.sbatch(MEM, "--hold", "--wrap=:"), cluster.sbatch(MEM, "-c2", "--wrap=:")]
    until(lambda: cluster.show(ids[-1], "Reason") == "Resources")
    assert counted() == [sum(cores for cores, _ in sizes), 2]
    cluster.root("scancel", *reversed(ids))
    assert not [cause for cause in cluster.status()["troubles"] if "stranded" in cause]


def test_a_rerun_that_fails_on_its_leftovers_is_reported_as_failed(cluster, jobs):
    cluster.root("sfit", "override", "add", "--name=once.sh", f"--pin={FLOOR_MB}", "--reason=test")
    script = cluster.script("once.sh", f"{CONSENT}set -e; mkdir run; hog {GROWN_MB} 2")
    job_id = cluster.sbatch(MEM, script)
    assert [job["state"] for job in cluster.learned(job_id)] == ["REQUEUED", "FAILED"]
    total = report(cluster)["total"]
    assert (total["rescued"], total["rerun_failed"], total["killed"]) == (1, 1, 2)
    told = cluster.run("sfit", "explain", job_id)
    assert "its rerun failed" in told
    assert "Rescued" not in told


def test_an_override_for_a_mistyped_partition_gets_a_warning(cluster, jobs):
    add = "sfit", "override", "add", "--exempt", "--name=none", "--reason=test", "--partition"
    known, mistyped = (cluster.call(*add, name, user="root") for name in ("main", "mian"))
    assert mistyped.stderr == "sfit: this cluster has no partition 'mian'; check the spelling\n"
    assert (mistyped.returncode, known.stderr) == (0, "")


def test_a_cut_job_whose_decision_is_lost_is_not_said_to_be_unseen(cluster, jobs):
    with cluster.stopped("sfit"):
        cluster.root("truncate", "--size=100", "/run/sandbox/slurmfit/decisions.db")
    assert "not among the stored decisions" in cluster.root("sfit", "explain", jobs["cut"])
