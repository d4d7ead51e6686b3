"""Jobs that wait are sized again as their siblings end."""

import time

from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until

MEM = f"--mem={ASKED_MB}"
HOG = "hog ${MB:-20} 2"


def wait_for_size(cluster, job_id, size_mb):
    until(lambda: cluster.memory(job_id) == size_mb)


def test_waiting_siblings_are_cut_and_can_still_grow(cluster):
    name = cluster.script("siblings.sh", HOG)
    steady = cluster.sbatch("--hold", MEM, name)
    grows = cluster.sbatch("--hold", f"--mem-per-cpu={ASKED_MB}", name, MB=GROWN_MB)
    assert cluster.memory(steady) == cluster.memory(grows) == ASKED_MB
    cluster.teach([MEM, name])
    wait_for_size(cluster, steady, FLOOR_MB)
    wait_for_size(cluster, grows, FLOOR_MB)
    assert cluster.show(steady, "Reason") == "JobHeldUser"
    until(lambda: cluster.explain(steady)["changes"])  # a change is stored after it is made
    assert f"sized again, to {FLOOR_MB}M" in cluster.run("sfit", "explain", steady)

    cluster.run("scontrol", "release", grows)
    assert cluster.finish(grows) == "COMPLETED"
    assert cluster.attempts(grows) == ["COMPLETED"]
    # What one needed, the other may need, so that goes up again.
    until(lambda: GROWN_MB < cluster.memory(steady) <= ASKED_MB)


def test_an_arrays_waiting_tasks_are_cut_in_one_call(cluster):
    wait = 'while grep -q "$SLURM_ARRAY_TASK_ID" array.gate; do sleep 0.2; done'
    name = cluster.script("array.sh", f"{wait}; [ $SLURM_ARRAY_TASK_ID = 9 ] || MB=20; {HOG}")
    (cluster.home / "array.gate").write_text("123456789")
    array = cluster.sbatch("--array=1-9%6", MEM, name, MB=GROWN_MB)
    until(lambda: cluster.show(f"{array}_6", "State") == "RUNNING")
    cluster.run("scontrol", "update", f"JobId={array}", "ArrayTaskThrottle=3")
    (cluster.home / "next.gate").write_text("456789")
    (cluster.home / "next.gate").replace(cluster.home / "array.gate")
    wait_for_size(cluster, f"{array}_9", FLOOR_MB)
    assert cluster.memory(f"{array}_4") == ASKED_MB  # it was running by then
    changes = until(lambda: cluster.explain(array)["changes"])
    assert [change["job_id"] for change in changes] == [f"{array}_[7-9]"]
    (cluster.home / "array.gate").unlink()
    assert cluster.finish(f"{array}_9") == "COMPLETED"
    assert cluster.attempts(f"{array}_9") == ["COMPLETED"]


def test_a_users_own_update_wins(cluster):
    name = cluster.script("by-hand.sh", HOG)
    lowered, same, untouched = (cluster.sbatch("--hold", MEM, name) for _ in range(3))
    cluster.run("scontrol", "update", f"JobId={lowered}", "MinMemoryNode=700")
    cluster.run("scontrol", "update", f"JobId={same}", f"MinMemoryNode={ASKED_MB}")
    unheard = cluster.sbatch("--hold", MEM, name)
    with cluster.stopped("sfit"):  # so that it does not hear of this one
        cluster.run("scontrol", "update", f"JobId={unheard}", "MinMemoryNode=800")
    last = cluster.sbatch("--hold", MEM, name)
    cluster.teach([MEM, name])
    wait_for_size(cluster, untouched, FLOOR_MB)
    wait_for_size(cluster, last, FLOOR_MB)
    assert [cluster.memory(job) for job in (lowered, same, unheard)] == [700, ASKED_MB, 800]


def test_a_resize_that_comes_too_late_changes_nothing(cluster):
    """As when the job starts, or its user acts, between our listing the queue and our update."""
    running = cluster.sbatch(MEM, "--wrap=sleep 100")
    changed = cluster.sbatch("--hold", MEM, "--wrap=sleep 100")
    until(lambda: cluster.show(running, "State") == "RUNNING")
    cluster.run("scontrol", "update", f"JobId={changed}", "MinMemoryNode=700")
    for job_id in (running, changed):
        before = cluster.show(job_id, "MinMemory", "admin_comment")
        cut = before[1].replace("open", "cut").replace(f"given={ASKED_MB}", "given=300")
        update = [f"JobId={job_id}", "MinMemoryNode=300", f"AdminComment={cut}"]
        assert cluster.call("scontrol", "update", *update, user="slurm").returncode
        assert cluster.show(job_id, "MinMemory", "admin_comment") == before


def test_a_job_that_is_reshaped_or_given_a_deadline_gets_its_request_back(cluster):
    cluster.teach([MEM, cluster.script("reshaped.sh", HOG)])
    ids = [cluster.sbatch("--hold", "--time=5", MEM, "reshaped.sh") for _ in range(3)]
    assert {cluster.memory(job_id) for job_id in ids} == {FLOOR_MB}
    for job_id, change in zip(ids, ("Requeue=0", "Deadline=now+1day", "NumCPUs=4"), strict=True):
        cluster.root("scontrol", "update", f"JobId={job_id}", change)
    for job_id in ids[1:]:
        until(lambda job_id=job_id: cluster.explain(job_id)["given_mb"] == ASKED_MB)
    assert [cluster.memory(job_id) for job_id in ids] == [FLOOR_MB, ASKED_MB, ASKED_MB]


def test_memory_by_the_gpu_is_sized_again_and_given_back_in_that_form(cluster):
    def pin(size):
        cluster.root("sfit", "override", "add", "--name=by-gpu", f"--pin={size}", "--reason=a test")

    pin("300M")
    spellings = "--gres=gpu:2", "--gpus=a100_80gb:2", "--gpus-per-node=a100_40gb:2"
    options = "--hold", "-Jby-gpu", "--mem-per-gpu=1G", "--wrap=srun printenv SLURM_MEM_PER_GPU"
    ids = [cluster.sbatch(gpus, *options) for gpus in spellings]
    assert {cluster.show(job_id, "mem-per-tres")[5:] for job_id in ids} == {"gpu:150"}
    assert cluster.explain(ids[0])["option"] == "--mem-per-gpu"
    pin("400M")
    until(lambda: all(cluster.show(job_id, "mem-per-tres").endswith(":200") for job_id in ids))
    cluster.run("scontrol", "update", f"JobId={ids[2]}", "Features=ssd")
    cluster.run("scontrol", "release", ",".join(ids))
    stored = [cluster.learned(job_id)[0] for job_id in ids]
    sizes = [(job["req_mem_mb"], job["given_mem_mb"]) for job in stored]
    assert sizes == [(2048, 400), (2048, 400), (2048, None)]
    assert [cluster.output(job_id) for job_id in ids] == ["1024\n"] * 3


def test_a_changed_job_gets_its_request_back_at_once_and_with_no_service(cluster):
    cluster.teach([MEM, cluster.script("moved.sh", HOG)])
    changes = ("Partition=big", "Features=ssd")
    ids = [cluster.sbatch("--hold", MEM, "moved.sh") for _ in changes]
    array = cluster.sbatch("--hold", "--array=1-3", f"--mem-per-cpu={ASKED_MB}", "moved.sh")
    with cluster.stopped("sfit"):
        for job_id, change in [*zip(ids, changes, strict=True), (array, "Partition=big")]:
            cluster.run("scontrol", "update", f"JobId={job_id}", "Comment=harmless")
            assert cluster.memory(job_id) == FLOOR_MB
            cluster.run("scontrol", "update", f"JobId={job_id}", change)
            assert cluster.memory(job_id) == ASKED_MB
    assert f"MinMemoryCPU={ASKED_MB}M" in cluster.root("scontrol", "show", "job", array)


def test_calls_to_slurmctld_are_limited(cluster):
    def cuts():
        return sum(cluster.memory(job_id) == FLOOR_MB for job_id in ids)

    def pass_over_the_queue(number):
        """Jobs get their own requests back without limit, before anything else in a pass."""
        job_id = cluster.sbatch("--hold", f"--job-name=exempt{number}", MEM, name)
        assert cluster.memory(job_id) == FLOOR_MB
        cluster.root("sfit", "override", "add", f"--name=exempt{number}", "--exempt", "--reason=x")
        until(lambda: "restored" in [one["kind"] for one in cluster.explain(job_id)["changes"]])

    cluster.run("scancel", "--user=user1")
    name = cluster.script("many.sh", HOG)
    ids = [cluster.sbatch("--hold", MEM, name) for _ in range(12)]
    cluster.configure(resize_calls_per_minute=1)
    began = time.monotonic()
    cluster.teach([MEM, name])
    until(cuts)
    for number in range(2):
        pass_over_the_queue(number)
    assert cuts() <= 1 + (time.monotonic() - began) // 60
    cluster.configure(resize_calls_per_minute=300)
    for job_id in ids:
        wait_for_size(cluster, job_id, FLOOR_MB)
