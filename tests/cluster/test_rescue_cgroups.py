"""What only the kernel's own enforcement can do to a job. `make test-guest` runs these."""

import subprocess
from pathlib import Path

import pytest

from tests.cluster.harness import ASKED_MB, CGROUPS, ENDED, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = pytest.mark.skipif(not CGROUPS, reason="needs cgroups; run `make test-guest`")

MEM = f"--mem={ASKED_MB}"
# A job on one node would grow under cgroup v2.
TWO_NODES = f"{CONSENT}#SBATCH -N2\n"
HOG = "hog ${MB:-20} 2"
SHARED = "/dev/shm/$SLURM_JOB_ID"
PARENT = f'{HOG}; echo "attempt ${{SLURM_RESTART_COUNT:-0}}: $?" >>result-$SLURM_JOB_ID'
SCRIPTS = {
    "shm.sh": f"dd if=/dev/zero of={SHARED} bs=1M count=${{MB:-1}} && hog 20 2 && rm {SHARED}",
    "parent.sh": PARENT,
    "step.sh": f"srun -N1 -n1 --nodelist=n2 bash -c '{PARENT}'",
    "lenient.sh": HOG,
    "swaps.sh": HOG,
    "bystander.sh": 'eval "${DO:-hog 20 2}"',
}


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    cluster.teach(
        *([MEM, cluster.script(name, TWO_NODES + body)] for name, body in SCRIPTS.items())
    )


def assert_rescued(cluster, job_id):
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.attempts(job_id) == ["REQUEUED", "COMPLETED"]
    assert "late=1" not in cluster.show(job_id, "admin_comment")


def test_a_job_whose_limit_is_filled_by_dev_shm_is_rescued(cluster):
    """The kill frees nothing, and slurmstepd has to work inside the same full cgroup."""
    assert_rescued(cluster, cluster.sbatch(MEM, "shm.sh", MB=GROWN_MB))


@pytest.mark.parametrize("name", ["parent.sh", "step.sh"])
def test_a_parent_that_lost_its_child_writes_no_result(cluster, name):
    """Several times, as the parent needs only a moment."""
    ids = [cluster.sbatch("--hold", MEM, name, MB=GROWN_MB) for _ in range(4)]
    cluster.run("scontrol", "release", ",".join(ids))
    for job_id in ids:
        assert_rescued(cluster, job_id)
    results = [(cluster.home / f"result-{job_id}").read_text() for job_id in ids]
    assert results == ["attempt 1: 0\n"] * len(ids)


def test_the_shim_leaves_a_kill_for_want_of_the_nodes_memory_alone(cluster):
    """The fallback may still rerun the job, since Slurm records both kinds of kill alike."""
    victim = "choom -n 1000 -- sh -c 'touch chosen; exec hog 20 1000'"
    job_id = cluster.sbatch(MEM, "bystander.sh", DO=f"[ -e chosen ] || {victim}")
    until((cluster.home / "chosen").exists)
    assert cluster.memory(job_id) == FLOOR_MB
    Path("/proc/sysrq-trigger").write_text("f")  # one round of the machine's OOM killer

    def ended():
        row = cluster.show(job_id, "State", "RestartCnt", "admin_comment")
        return row[0] in ENDED and row

    _, restarts, comment = until(ended)
    assert restarts == "0" or "late=1" in comment


def test_an_uncut_job_that_loses_a_child_goes_on(cluster):
    script = f"hog {GROWN_MB} 100; echo lost $?; sleep 5; echo went on"
    job_id = cluster.sbatch(f"--mem={FLOOR_MB}", f"--wrap={script}")
    assert cluster.finish(job_id) == "OUT_OF_MEMORY"  # as Slurm calls it, though it exits 0
    assert "lost 137\nwent on\n" in cluster.output(job_id)
    cluster.root("sfit", "sweep")
    assert cluster.show(job_id, "State", "RestartCnt") == ["OUT_OF_MEMORY", "0"]


def test_an_uncut_job_that_loses_a_child_does_not_wait_for_slurmctld(cluster):
    wait = "touch waiting; while [ -e waiting ]; do sleep 0.5; done"
    script = f"{wait}; hog {GROWN_MB} 100; sleep 5; echo went on"
    job_id = cluster.sbatch(f"--mem={FLOOR_MB}", f"--wrap={script}")
    until((cluster.home / "waiting").exists)
    with cluster.stopped("slurmctld"):
        (cluster.home / "waiting").unlink()
        until(lambda: "went on" in cluster.output(job_id), 15)


@where_jobs_cannot_grow
def test_a_staged_job_is_rescued_and_its_leftovers_are_set_aside(cluster):
    """The kernel kills the script's parent along with it."""
    body = "#SBATCH --stage-out=out --stage-room=10M\n"
    body += f"mkdir -p out; srun sh -c 'echo $MB >>out/log'; {HOG}"
    options = "--mem=1500", cluster.script("staged.sh", CONSENT + body)
    cluster.teach(options)
    cluster.run("rm", "-r", "out")
    assert_rescued(cluster, cluster.sbatch(*options, MB=GROWN_MB + 200))
    (aside,) = until(lambda: list(cluster.home.glob("out/.sfit-aside-*/log")))
    assert aside.read_text() == (cluster.home / "out/log").read_text() == f"{GROWN_MB + 200}\n"


def limit_with(cluster, settings):
    common = "IgnoreSystemd=yes\nConstrainRAMSpace=yes\n"
    (cluster.folder / "etc/cgroup.conf").write_text(f"{common}{settings}\n")
    for node in ("n1", "n2"):
        with cluster.stopped(node):
            pass


def test_a_job_does_not_crawl_where_the_site_allows_more_than_the_request(cluster):
    """Under v2 the kernel throttles a job from its request up, and kills only at the allowance."""
    limit_with(cluster, "AllowedRAMSpace=150")
    job_id = cluster.sbatch(MEM, "lenient.sh", MB=GROWN_MB)
    until(lambda: cluster.show(job_id, "RestartCnt") == "1", 15)
    assert_rescued(cluster, job_id)


@pytest.fixture
def swap():
    Path("/sys/block/zram0/disksize").write_text("1G")
    subprocess.run("mkswap /dev/zram0 && swapon /dev/zram0", shell=True, check=True)
    yield
    subprocess.run(["swapoff", "/dev/zram0"], check=True)
    Path("/sys/block/zram0/reset").write_text("1")


@pytest.mark.usefixtures("swap")
def test_a_job_does_not_swap_for_want_of_what_we_took(cluster):
    limit_with(cluster, "ConstrainSwapSpace=no")
    uncut = cluster.sbatch(f"--mem={FLOOR_MB}", f"--wrap=hog {GROWN_MB} 2")
    assert cluster.finish(uncut) == "COMPLETED"
    assert_rescued(cluster, cluster.sbatch(MEM, "swaps.sh", MB=GROWN_MB))
