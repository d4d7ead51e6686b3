"""A job that outgrows its cut is rerun, and nobody who depends on it can tell."""

import pytest

from tests.cluster.harness import ASKED_MB, CGROUPS, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = where_jobs_cannot_grow

KILLS = True
MEM = f"--mem={ASKED_MB}"
HOG = "hog ${MB:-20} 2"
SCRIPTS = {
    "batch.sh": "#SBATCH --open-mode=append\n"
    f"echo attempt ${{SLURM_RESTART_COUNT:-0}}; date +%s >>starts; {HOG}; echo done",
    "second-node.sh": "#SBATCH -N2\n"
    f"srun bash -c '[ $SLURM_NODEID = 1 ] || MB=20; {HOG}'; echo went on",
    "hangs.sh": f"{HOG} & wait $! || sleep 1000",
    "exits-zero.sh": f"{HOG} & wait; echo done",
    "array.sh": f"[ $SLURM_ARRAY_TASK_ID != 2 ] || MB=20; {HOG}",
    "waited-for.sh": HOG,
    "per-cpu.sh": f"#SBATCH -c2\n{HOG}",
    "default.sh": HOG,
    "per-gpu.sh": f"#SBATCH --gres=gpu:a100_40gb:2\n{HOG}",
    "twice.sh": HOG,
    "timid.sh": HOG,
    "again.sh": HOG,
    "rotated.sh": f"while [ -e rotated.gate ]; do sleep 0.2; done; {HOG}",
    "held.sh": f"while [ -e held.gate ]; do sleep 0.2; done; {HOG}",
}
OPTIONS = {
    "per-cpu.sh": [f"--mem-per-cpu={ASKED_MB // 2}"],
    "default.sh": [],
    "per-gpu.sh": [f"--mem-per-gpu={ASKED_MB // 2}"],
}
FAILED_STATES = {"FAILED", "OUT_OF_MEMORY", "CANCELLED", "NODE_FAIL", "TIMEOUT"}


def command(name):
    return [*OPTIONS.get(name, [MEM]), name]


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    commands = {
        name: command(cluster.script(name, CONSENT + body)) for name, body in SCRIPTS.items()
    }
    # Alone, since srun times out in the guest while thirty other jobs start.
    cluster.teach(commands.pop("second-node.sh"))
    cluster.teach(*commands.values())


def assert_rescued(cluster, job_id):
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.attempts(job_id) == ["REQUEUED", "COMPLETED"]
    assert "late=1" not in cluster.show(job_id, "admin_comment")


def dependent_on(cluster, job_id):
    return cluster.sbatch(f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes", "--wrap=:")


def test_kill_in_the_batch_script_is_rerun_soon_with_its_output_kept(cluster):
    job_id = cluster.sbatch(*command("batch.sh"), MB=GROWN_MB)
    assert_rescued(cluster, job_id)
    assert cluster.memory(job_id) == ASKED_MB

    lines = [line for line in cluster.output(job_id).splitlines() if "slurmstepd" not in line]
    assert lines[0] == "attempt 0"
    notice, *rerun = lines[-3:]
    assert rerun == ["attempt 1", "done"]
    assert f"we cut its request to {FLOOR_MB} MB" in notice
    assert f"the {ASKED_MB} MB that you asked for" in notice
    first, second = map(int, (cluster.home / "starts").read_text().split()[-2:])
    assert second - first < 100  # Slurm alone waits 121 s

    explained = cluster.explain(job_id)
    assert explained["rescued"]
    assert [attempt["limit_mb"] for attempt in explained["attempts"]] == [FLOOR_MB, ASKED_MB]


FILES_OF_STEPS = "for pid in $(pgrep slurmstepd); do readlink /proc/$pid/fd/*; done; true"


def test_a_kill_is_seen_after_slurmds_log_was_rotated(cluster):
    (cluster.home / "rotated.gate").touch()
    job_id = cluster.sbatch(*command("rotated.sh"), MB=GROWN_MB)
    until((cluster.home / f"slurm-{job_id}.out").exists)
    node = cluster.show(job_id, "NodeList")
    log = cluster.folder / f"log/slurmd-{node}.log"
    for age in (1, 2):
        log.rename(f"{log}.{age}")
        cluster.root("sh", "-c", f"kill -USR2 $(cat /run/pids/{node}.pid)")
        until(log.exists)
        until(lambda: f"{log.name}\n" in cluster.root("sh", "-c", FILES_OF_STEPS) + "\n")
    (cluster.home / "rotated.gate").unlink()
    assert_rescued(cluster, job_id)


@pytest.mark.parametrize("name", ["second-node.sh", "hangs.sh", "exits-zero.sh"])
def test_dependents_and_pollers_see_no_failure(cluster, name):
    with cluster.polling_sacct() as seen:
        job_id = cluster.sbatch(*command(name), MB=GROWN_MB)
        dependent = dependent_on(cluster, job_id)
        assert_rescued(cluster, job_id)
        assert cluster.finish(dependent) == "COMPLETED"
        until(lambda: (job_id, "COMPLETED") in seen)
    assert not {state for job, state in seen if job == job_id} & FAILED_STATES
    assert cluster.output(job_id).count("went on") <= 1


def test_afterok_on_an_array_survives_and_only_the_killed_tasks_rerun(cluster):
    # Task 3 has the array's own job id.
    job_id = cluster.sbatch("--array=1-3", *command("array.sh"), MB=GROWN_MB)
    dependent = dependent_on(cluster, job_id)
    assert cluster.finish(dependent) == "COMPLETED"
    assert_rescued(cluster, f"{job_id}_1")
    assert_rescued(cluster, f"{job_id}_3")
    assert cluster.attempts(f"{job_id}_2") == ["COMPLETED"]


def test_sbatch_wait_exits_zero(cluster):
    waiting = ["sbatch", "--wait", "--parsable", *command("waited-for.sh")]
    assert_rescued(cluster, cluster.run("env", f"MB={GROWN_MB}", *waiting))


@pytest.mark.parametrize(
    ("name", "asked_mb"), [("per-cpu.sh", ASKED_MB // 2), ("default.sh", 1000)]
)
def test_a_request_by_the_cpu_comes_back_in_that_form(cluster, name, asked_mb):
    job_id = cluster.sbatch(*command(name), MB=GROWN_MB)
    assert_rescued(cluster, job_id)
    assert f"MinMemoryCPU={asked_mb}M" in cluster.root("scontrol", "show", "job", job_id)


def test_a_request_by_the_gpu_comes_back_in_that_form(cluster):
    job_id = cluster.sbatch(*command("per-gpu.sh"), MB=GROWN_MB)
    assert_rescued(cluster, job_id)
    assert cluster.show(job_id, "mem-per-tres").endswith(f":{ASKED_MB // 2}")
    sizes = [(job["req_mem_mb"], job["given_mem_mb"]) for job in cluster.learned(job_id)]
    assert sizes == [(ASKED_MB, FLOOR_MB), (ASKED_MB, None)]


def test_a_waiting_job_that_can_no_longer_be_rerun_gets_its_request_back(cluster):
    job_id = cluster.sbatch("--hold", *command("timid.sh"))
    assert cluster.memory(job_id) == FLOOR_MB
    cluster.run("scontrol", "update", f"JobId={job_id}", "Requeue=0")
    assert cluster.memory(job_id) == ASKED_MB


def test_there_is_one_retry_only(cluster):
    job_id = cluster.sbatch(*command("twice.sh"), MB=ASKED_MB + 200)
    failure = "OUT_OF_MEMORY" if CGROUPS else "FAILED"
    assert cluster.finish(job_id) == failure
    cluster.root("sfit", "sweep")
    assert cluster.attempts(job_id) == ["REQUEUED", failure]
    assert cluster.show(job_id, "State", "RestartCnt") == [failure, "1"]


def test_the_next_submission_is_not_cut_to_the_size_that_failed(cluster):
    job_id = cluster.sbatch(*command("again.sh"), MB=GROWN_MB)
    until(lambda: "state=cut" not in cluster.show(job_id, "admin_comment"))
    at_once = cluster.sbatch("--hold", *command("again.sh"))
    assert cluster.memory(at_once) > FLOOR_MB
    assert_rescued(cluster, job_id)

    until(lambda: sum(job["job_id"] == job_id for job in cluster.history()) == 2)
    with cluster.stopped("sfit"):
        pass
    assert cluster.memory(cluster.sbatch("--hold", *command("again.sh"))) > GROWN_MB


def test_a_hold_that_the_user_put_on_the_running_job_stays(cluster):
    (cluster.home / "held.gate").touch()
    job_id = cluster.sbatch(*command("held.sh"), MB=GROWN_MB)
    until(lambda: cluster.show(job_id, "State") == "RUNNING")
    cluster.run("scontrol", "hold", job_id)
    (cluster.home / "held.gate").unlink()
    until(lambda: cluster.memory(job_id) == ASKED_MB)
    cluster.root("sfit", "sweep")
    assert cluster.show(job_id, "PriorityLong") == "0"
    cluster.run("scontrol", "release", job_id)
    assert_rescued(cluster, job_id)
