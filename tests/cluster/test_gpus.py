"""Jobs are moved to the smallest GPU that holds them. Only the NVML library is a stand-in."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from slurm_plugins.slurm.release import release_in
from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT

EXTRA_CONF = "PartitionName=brief Nodes=n1,n2 MaxTime=100"
MEM, LARGE = f"--mem={ASKED_MB}", "--gres=gpu:a100_80gb:1"
# As PyTorch would, on the card that the node has.
VRAM = """#!/bin/sh
card=40960; [ $SLURMD_NODENAME = n1 ] || card=81920
if [ $1 -gt $card ]; then echo "torch.OutOfMemoryError: CUDA out of memory." >&2; exit 1; fi
use=/run/sandbox/uses/${2:-1}.$$; echo $$ $1 >$use
sleep 2.5
for _ in $(seq 20); do [ $(grep -c seen $use) -ge 2 ] || sleep 0.5; done
"""
STEP = 'srun vram ${MB:-33000} && eval "$DO"'
SCRIPTS = {
    "small.sh": STEP,
    "large.sh": "vram 60000",
    "wrong.sh": STEP,
    "spelled.sh": STEP,
    "failing.sh": STEP,
    "greedy.sh": STEP,
    "mig.sh": STEP,
    "silent.sh": STEP,
    "logged.sh": "vram ${MB:-33000} >log-$SLURM_JOB_ID 2>&1",
    "tiny.sh": "srun vram ${MB:-4000}",
    "tinier.sh": "srun vram ${MB:-4000}",
}


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    (cluster.folder / "uses").mkdir()
    (cluster.folder / "uses").chmod(0o1777)
    library = ["-shared", "-fPIC", '-DUSES="/run/sandbox/uses"', Path(__file__).with_name("nvml.c")]
    subprocess.run(["cc", *library, "-o", cluster.folder / "opt/libnvidia-ml.so.1"], check=True)
    (cluster.folder / "opt/bin/vram").write_text(VRAM)
    (cluster.folder / "opt/bin/vram").chmod(0o755)
    command = cluster.folder / "opt/bin/sfit-node"
    real = command.resolve()
    command.unlink()
    command.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH=/run/sandbox/opt exec {real} "$@"\n')
    command.chmod(0o755)
    with cluster.stopped("agent"):
        pass
    now = int(time.time())
    # Two GPUs are too few to run each script three times, so its runs are imported.
    runs = [
        {
            **{"job_id": f"past-{name}-{run}", "user": "user1", "name": name, "state": "COMPLETED"},
            **{"submit": now - run, "start": now - run, "end": now - run, "cpus": gpus, "nodes": 1},
            "script": (
                cluster.home / cluster.script(name, CONSENT * (name != "silent.sh") + body)
            ).read_text(),
            "peak_vram_mb": int(re.search(r"\d{4,}", body)[0]),
            **{"gpus": gpus, "peak_mem_mb": 20, "req_mem_mb": ASKED_MB},
        }
        for name, body in SCRIPTS.items()
        for run, gpus in enumerate([1, 1, 1, 2, 2, 2] * (name != "small.sh"))
    ]
    cluster.script("small.sh", CONSENT + SCRIPTS["small.sh"])
    (cluster.home / "past.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    cluster.root("sfit", "import", "past.jsonl")
    until(lambda: cluster.predict(MEM, LARGE, "wrong.sh")["gpu"]["fits"])


@pytest.fixture(scope="module")
def moves_back_from_shards(cluster):
    return release_in(cluster.root("sinfo", "--version")) >= (23, 2)


def ran_on(cluster, job_id):
    """The GPUs of each attempt."""
    cluster.attempts(job_id)
    rows = cluster.root("sacct", "-nXPD", "-o", "AllocTRES", "-j", job_id).splitlines()
    return [re.search(r"gres/(gpu:\w+=\d+|shard=\d+)", row)[1] for row in rows]


def test_each_gpu_is_measured_by_process_on_shared_cards_and_mig(cluster):
    both = cluster.sbatch(LARGE, "--wrap=vram 3000 & vram 2000 & vram 4000 3 & vram 4500 4; wait")
    neighbour = cluster.sbatch("--gres=gpu:a100_80gb:1", "--wrap=vram 700")
    withheld = cluster.sbatch("--gres=gpu:a100_40gb:1", "--wrap=vram 0 3")
    jobs = [cluster.learned(job_id)[0] for job_id in (both, neighbour, withheld)]
    assert [job["peak_vram_mb"] for job in jobs] == [5000, 700, None]
    assert [job["vram_source"] for job in jobs] == ["nvml", "nvml", None]


def test_a_small_job_is_first_advised_then_moved_and_a_large_one_is_not(cluster):
    cluster.teach([MEM, LARGE, "small.sh"])
    advised = cluster.sbatch("--hold", MEM, LARGE, "small.sh")
    assert "a100_80gb" in cluster.show(advised, "tres-per-node")
    assert "would hold it" in cluster.run("sfit", "explain", advised)

    cluster.configure(rewrite=True)
    small = cluster.sbatch(MEM, LARGE, "--time=100", "small.sh")
    large = cluster.sbatch(MEM, LARGE, "--time=100", "large.sh")
    assert cluster.finish(small) == cluster.finish(large) == "COMPLETED"
    assert ran_on(cluster, small) + ran_on(cluster, large) == ["gpu:a100_40gb=1", "gpu:a100_80gb=1"]
    assert [cluster.show(job, "TimeLimit") for job in (small, large)] == ["2:05:00", "1:40:00"]
    assert "moved to gpu:a100_40gb, with 125 minutes" in cluster.run("sfit", "explain", small)
    (stored,) = cluster.learned(small)
    assert (stored["req_vram_mb"], stored["given_vram_mb"]) == (81920, 40960)


def test_a_wrong_move_is_rescued_unseen_and_not_made_again(cluster):
    with cluster.polling_sacct() as seen:
        job_id = cluster.sbatch(MEM, LARGE, "--time=100", "wrong.sh", MB=60000)
        after = [f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes", "--wrap=:"]
        assert cluster.finish(cluster.sbatch(*after)) == "COMPLETED"
    assert (job_id, "FAILED") not in seen
    assert ran_on(cluster, job_id) == ["gpu:a100_40gb=1", "gpu:a100_80gb=1"]
    assert cluster.show(job_id, "TimeLimit", "MinMemory") == ["1:40:00", f"{ASKED_MB}M"]
    assert "failed on the smaller GPU" in cluster.output(job_id)
    assert [job["out_of_vram"] for job in cluster.learned(job_id)] == [True, False]
    assert not cluster.predict(MEM, LARGE, "wrong.sh")["gpu"]["fits"]


def test_every_spelling_is_moved_with_its_count_and_moved_back(cluster):
    spellings = {
        "--gpus=a100_80gb:1": 1,
        "--gpus-per-node=a100_80gb:2 -c2": 2,
        "--gpus-per-task=a100_80gb:1 --ntasks=1": 1,
        "--gres=gpu:1 --constraint=ssd": 1,
    }
    ids = [cluster.sbatch("--hold", MEM, *one.split(), "spelled.sh", MB=60000) for one in spellings]
    assert all(cluster.explain(job_id)["gpu"]["is_moved"] for job_id in ids)
    cluster.run("scontrol", "release", ",".join(ids[:3]))
    for job_id, count in zip(ids[:3], spellings.values(), strict=False):
        assert cluster.finish(job_id) == "COMPLETED"
        assert ran_on(cluster, job_id) == [f"gpu:a100_40gb={count}", f"gpu:a100_80gb={count}"]
    cluster.root("sfit", "mode", "off")
    cluster.root("sfit", "mode", "default")
    record = cluster.root("scontrol", "show", "job", ids[3])
    assert re.search(r"ExcNodeList=\(null\).*TresPerNode=gres[:/]gpu:1\b", record, re.DOTALL)
    assert "moved=" not in record


def test_a_waiting_job_is_moved_back_if_it_is_changed_or_its_nodes_are_drained(cluster):
    changed, stranded = (cluster.sbatch("--hold", MEM, LARGE, "failing.sh") for _ in range(2))
    cluster.run("scontrol", "update", f"JobId={changed}", "ExcNodeList=n1")
    until(lambda: "a100_80gb" in cluster.show(changed, "tres-per-node"))
    assert cluster.run("squeue", "-h", "-o%x", "-j", changed) == "n1"
    assert "moved=" in cluster.show(stranded, "admin_comment")
    cluster.root("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    try:
        with cluster.stopped("sfit"):  # or it would take up to a minute to look
            pass
        until(lambda: "a100_80gb" in cluster.show(stranded, "tres-per-node"))
    finally:
        cluster.root("scontrol", "update", "NodeName=n1", "State=RESUME")
        # Until it answers, Slurm has it as not responding, which a new service would remember.
        until(lambda: "NOT_RESPONDING" not in cluster.root("scontrol", "show", "node", "n1"))
        with cluster.stopped("sfit"):
            pass


def test_only_a_failure_that_may_be_ours_is_rerun(cluster):
    own_fault = cluster.sbatch(MEM, LARGE, "failing.sh", DO="exit 3")
    mentions = cluster.sbatch(MEM, LARGE, "failing.sh", DO="set -x; : CUDA out of memory")
    redirected = cluster.sbatch(MEM, LARGE, "logged.sh", MB=60000)
    on_mig = "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp"
    asserts = cluster.sbatch(MEM, LARGE, "mig.sh", DO=f"[ $SLURMD_NODENAME = n2 ] || echo {on_mig}")
    assert cluster.attempts(asserts) == ["REQUEUED", "COMPLETED"]
    assert cluster.attempts(own_fault) == ["FAILED"]
    assert cluster.attempts(mentions) == ["COMPLETED"]
    assert cluster.finish(redirected) == "COMPLETED"
    assert ran_on(cluster, own_fault) == ["gpu:a100_40gb=1"]
    assert ran_on(cluster, redirected) == ["gpu:a100_40gb=1", "gpu:a100_80gb=1"]


def test_a_moved_job_that_outgrows_its_ram_grows_where_it_is(cluster):
    job_id = cluster.sbatch("--hold", MEM, LARGE, "greedy.sh", DO=f"hog {GROWN_MB} 3")
    assert cluster.memory(job_id) == FLOOR_MB
    cluster.run("scontrol", "release", job_id)
    assert cluster.finish(job_id) == "COMPLETED"
    assert ran_on(cluster, job_id) == ["gpu:a100_40gb=1"]


def test_without_consent_to_a_rerun_a_job_is_cut_but_not_moved(cluster):
    options = MEM, LARGE, "silent.sh"
    found = cluster.predict(*options)
    assert (found["action"], found["gpu"]["is_moved"]) == ("cut", False)
    assert "add --requeue" in found["gpu"]["why"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (["--partition=big"], "no nodes of its partition"),
        (["--partition=brief", "--time=90"], "cannot be stretched"),
        (["--no-requeue"], "has --no-requeue"),
        (["--nodelist=n2"], "or nodes"),
        (["--tmp=1"], "their disks"),
        (["--time=100", "--deadline=now+110minutes"], "--deadline"),
    ],
)
def test_a_move_that_would_change_more_is_only_advised(cluster, options, why):
    gpu = cluster.predict(MEM, LARGE, *options, "failing.sh")["gpu"]
    assert (gpu["fits"], gpu["is_moved"]) == ("gpu:a100_40gb", False)
    assert why in gpu["why"]


@pytest.mark.parametrize(("name", "option"), [("tiny.sh", LARGE), ("tinier.sh", "-Ga100_80gb:1")])
def test_shards_are_used_only_where_slurm_can_undo_that(
    cluster, moves_back_from_shards, name, option
):
    ids = [cluster.sbatch("--hold", MEM, option, name, MB=size) for size in (4000, 60000)]
    cluster.run("scontrol", "release", ",".join(ids))
    assert [cluster.finish(job_id) for job_id in ids] == ["COMPLETED"] * 2
    smallest = "shard=5" if moves_back_from_shards else "gpu:a100_40gb=1"
    assert [ran_on(cluster, job_id) for job_id in ids] == [
        [smallest],
        [smallest, "gpu:a100_80gb=1"],
    ]
