"""What is learned from accounting."""

import json
import shutil

import pytest

from tests.cluster.harness import ASKED_MB, FLOOR_MB, until
from tests.cluster.reruns import where_jobs_grow

MEM = f"--mem={ASKED_MB}"
NODE_MB = 16000


def learned(cluster, job_id, attempts=1):
    def rows():
        found = [job for job in cluster.history() if job["job_id"] == job_id]
        return len(found) >= attempts and found

    return until(rows)


def sync(cluster, state):
    return json.loads(cluster.root("sfit", "--state", state, "sync", "--json"))


def synced(cluster, state):
    sync(cluster, state)
    return [
        json.loads(row)
        for row in cluster.root("sfit", "--state", state, "history", "--json").splitlines()
    ]


PEAKS = {
    "one process": ([], "hog 200 3", 200),
    "four tasks on a node": (["-N1", "-n4"], "srun hog 100 6", 400),
    "two tasks on each node": (["-N2", "--ntasks-per-node=2"], "srun hog 100 6", 200),
    "three tasks and one": (["-N2", "-n4"], "srun hog 100 6", 300),
    "steps in turn": ([], "srun hog 200 3; srun hog 100 6", 200),
    "steps at once": (
        ["-n2", "-N1"],
        "for _ in 1 2; do srun -n1 --overlap hog 150 6 & done; wait",
        300,
    ),
    "a step beside the script": ([], "srun hog 150 6 & hog 150 6; wait", 300),
}


def test_the_peak_is_that_of_the_fullest_node(cluster):
    ids = {
        case: cluster.sbatch(MEM, *options, cluster.script(f"peak{number}.sh", body))
        for number, (case, (options, body, _)) in enumerate(PEAKS.items())
    }
    for case, (_, _, peak_mb) in PEAKS.items():
        (job,) = learned(cluster, ids[case])
        assert peak_mb <= job["peak_mem_mb"] <= peak_mb + 60, case


def test_each_array_task_is_a_job(cluster):
    name = cluster.script("array.sh", "hog $((SLURM_ARRAY_TASK_ID * 100)) 2")
    job_id = cluster.sbatch(MEM, "--array=1-3", name, "--flag", "two words")
    for task in (1, 2, 3):
        (job,) = learned(cluster, f"{job_id}_{task}")
        assert job["peak_mem_mb"] == pytest.approx(task * 100, abs=20)
        assert (job["user"], job["arguments"]) == ("user1", "--flag two words")
        assert job["script"] == (cluster.home / name).read_text()


@where_jobs_grow
def test_a_job_that_waited_and_grew_is_told_learned_and_charged(cluster):
    script = cluster.script("grows.sh", "hog ${MB:-20} 2")
    cluster.teach([MEM, script])
    on_n1 = "--nodelist=n1", "--time=10"
    filler = cluster.sbatch(*on_n1, f"--mem={NODE_MB - FLOOR_MB}", "--wrap=sleep 999", SFIT="off")
    until(lambda: cluster.show(filler, "State") == "RUNNING")
    sibling = cluster.sbatch("--hold", MEM, script)
    job_id = cluster.sbatch(*on_n1, MEM, script, MB=600)
    until(lambda: "it is waiting for memory" in cluster.run("sfit", "explain", job_id))
    until(lambda: cluster.status()["growth"]["waiting"] == 1)
    until(lambda: cluster.show(job_id, "TimeLimit") == "11:00")
    cluster.run("scancel", filler)

    (job,) = learned(cluster, job_id)
    assert (job["state"], job["out_of_memory"], job["could_grow"]) == ("COMPLETED", False, True)
    assert (job["req_mem_mb"], job["given_mem_mb"], job["time_limit_s"]) == (
        ASKED_MB,
        FLOOR_MB,
        600,
    )
    assert 600 <= job["peak_mem_mb"] <= job["grown_mem_mb"] <= ASKED_MB
    assert 1 <= job["waited_s"] <= job["end"] - job["start"] + 1
    told = cluster.run("sfit", "explain", job_id)
    assert f"Booked:  --mem={FLOOR_MB}M; it may grow" in told
    assert f"grew to {job['grown_mem_mb']:.0f}M" in told
    assert "its time limit was raised by 1 min" in told
    until(lambda: cluster.memory(sibling) > 600)
    cluster.run("scancel", sibling)

    total = json.loads(cluster.run("sfit", "report", "--json"))["total"]
    assert (total["grew"], total["waited"], total["killed"]) == (1, 1, 0)
    assert cluster.status()["growth"]["waited_s"] == job["waited_s"]
    until(lambda: not cluster.root("squeue", "-ah"))
    until(lambda: "CANCELLED" in cluster.root("sacct", "-anX", "--name=slurmfit", "-o", "State"))
    assert "slurmfit" not in {job["name"] for job in synced(cluster, "/run/grown")}


def test_sync_reads_scripts_from_accounting_and_is_safe_to_repeat(cluster):
    def finished(name):
        job_id = cluster.sbatch(MEM, cluster.script(name, "hog 20 2"), "an argument")
        learned(cluster, job_id)
        return job_id

    first = finished("first.sh")
    before = synced(cluster, "/run/fresh")
    (job,) = [job for job in before if job["job_id"] == first]
    assert (job["script"], job["arguments"]) == (
        (cluster.home / "first.sh").read_text(),
        "an argument",
    )
    assert sync(cluster, "/run/fresh") == {"added": 0, "stored": len(before)}
    second = finished("second.sh")
    assert [job["job_id"] for job in synced(cluster, "/run/fresh")[len(before) :]] == [second]


def test_what_ended_while_the_service_was_down_is_learned(cluster):
    with cluster.stopped("sfit"):
        job_id = cluster.sbatch(MEM, cluster.script("missed.sh", "hog 20 2"))
        cluster.attempts(job_id)
    assert "missed.sh" in learned(cluster, job_id)[0]["script"]


def test_a_reused_job_id_is_another_job(cluster):
    (old,) = learned(cluster, "1")
    with cluster.stopped("slurmctld"):
        for path in (cluster.folder / "state").iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    until(lambda: cluster.root("sinfo", "-h", "-p", "main", "-o", "%t") == "idle")
    script = cluster.script("reused.sh", "hog 50 2")
    assert cluster.sbatch("--mem=700", "--output=reused.out", script, user="user2") == "1"
    for history in (learned(cluster, "1", attempts=2), synced(cluster, "/run/reused")):
        first, second = [job for job in history if job["job_id"] == "1"]
        assert (first["user"], first["script"]) == ("user1", old["script"])
        assert (second["user"], second["req_mem_mb"]) == ("user2", 700)
        assert "reused.sh" in second["script"]
    assert cluster.explain("1", "user2")["asked_mb"] == 700
    assert cluster.call("sfit", "explain", "1").returncode == 2


def test_jobs_are_sized_where_accounting_stores_no_scripts(new_cluster):
    with new_cluster("AccountingStoreFlags=job_comment") as cluster:
        cluster.teach([MEM, cluster.script("kept.sh", "hog 20 2")])
        assert {job["script"] for job in synced(cluster, "/run/fresh")} == {None}
        assert {job["script"] for job in cluster.history()} == {
            (cluster.home / "kept.sh").read_text()
        }
        assert cluster.memory(cluster.sbatch("--hold", MEM, "kept.sh")) == FLOOR_MB
