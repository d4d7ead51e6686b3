"""Growth where the kernel holds jobs to their memory. `make test-guest` runs these."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.cluster.growing import REQUEST_MB
from tests.cluster.harness import CGROUPS, FLOOR_MB, until

pytestmark = [
    pytest.mark.skipif(not CGROUPS, reason="needs cgroups; run `make test-guest`"),
    pytest.mark.usefixtures("cleared"),
]

MIB = 2**20
DISK = Path("/guest/disk")
EXTRA_CONF = "PropagateResourceLimitsExcept=MEMLOCK,NOFILE\n"
ALLOCATORS = [
    "plain 480 1", "plain 480 32", "thp 480 1", "thp 480 32", "shm 480 1", "fallocate 480 1",
    "mlock 480 1", "read 480 1", "pipe 400 2", "populate 480 1", "populate 480 8",
]  # fmt: skip
# The limits of the step and of the job.
LIMITS = (
    "c=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat $c/../memory.max $c/../../../memory.max"
)


@pytest.fixture(scope="module", autouse=True)
def many_pipes():
    Path("/proc/sys/fs/pipe-user-pages-soft").write_text("0")


def cgroup_of(cluster, job_id):
    (note,) = cluster.folder.glob(f"spool/slurmfit/growth/jobs/{job_id}.*/job")
    return Path(note.read_text().split("\n")[7])


def megabytes(path):
    return int(path.read_text()) // MIB


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_each_allocator_waits_on_a_full_node_and_then_gets_all_its_memory(
    cluster, nodes, allocator
):
    """Only MAP_POPULATE with huge pages gets past the throttle."""
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(f"take {allocator} given-$SLURM_JOB_ID", "--time=10")
        nodes.waiting(job_id)
        over_mb = megabytes(cgroup_of(cluster, job_id) / "memory.current") - FLOOR_MB
        print(f"{allocator}: {over_mb} MB over")
        assert over_mb < 100 or allocator.startswith("populate")
    nodes.signal(f"given-{job_id}")
    nodes.completed(job_id)


def test_each_allocator_grows_on_a_node_with_room(nodes):
    nodes.completed(nodes.cut(" && ".join(f"take {one}" for one in ALLOCATORS)))


def test_a_slowed_job_sees_no_system_call_fail(nodes):
    with nodes.full(leaving_mb=2 * FLOOR_MB):
        kinds = ("plain", "fallocate")
        ids = [nodes.cut(f"take {kind} 600", "--time=10", NO_RETRY=1) for kind in kinds]
        for job_id in ids:
            nodes.waiting(job_id)
    nodes.completed(*ids)


def freeze(cluster, job_id):
    """As the agent would. A slowed job takes minutes to get there."""
    (folder,) = cluster.folder.glob(f"spool/slurmfit/growth/jobs/{job_id}.*")
    (folder / "frozen").touch()
    tasks = cgroup_of(cluster, job_id) / "step_batch/user"
    (tasks / "cgroup.freeze").write_text("1")
    until(lambda: "frozen 1" in (tasks / "cgroup.events").read_text())


def test_a_freeze_does_not_cut_short_a_read_of_zeros(cluster, nodes):
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut("dd if=/dev/zero bs=400M count=1 status=none | wc -c", "--time=10")
        nodes.waiting(job_id)
        freeze(cluster, job_id)
    nodes.completed(job_id)
    assert cluster.output(job_id).startswith(f"{400 << 20}\n")


def test_a_freeze_does_not_cut_short_a_write_to_a_pipe(cluster, nodes):
    writer = "perl -e 'syswrite STDOUT, q(x) x 1e6'"
    reader = "dd bs=1 count=1 status=none >/dev/null; take plain 400 </dev/null >/dev/null; wc -c"
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(f"{writer} | {{ {reader}; }}", "--time=10")
        nodes.waiting(job_id)
        freeze(cluster, job_id)
    nodes.completed(job_id)
    assert cluster.output(job_id).startswith("999999\n")


@pytest.mark.parametrize("step", ["", "srun", "srun --mem=500"])
def test_above_its_request_a_job_ends_as_the_uncut_one_does(cluster, nodes, step):
    script = f"{step} take plain {600 if '--mem' in step else REQUEST_MB + 100}"
    ends = []
    for submit in (nodes.cut, lambda script: nodes.uncut(script, REQUEST_MB)):
        cluster.finish(job_id := submit(script))
        ends.append(cluster.show(job_id, "State", "exit_code", "derived_ec", "RestartCnt"))
    assert ends[0] == ends[1]
    assert ends[0][0] == ("FAILED" if step else "OUT_OF_MEMORY")


def test_the_guard_holds_a_job_while_the_agent_hangs(cluster, nodes):
    job_id = nodes.cut(f"echo ready; {nodes.after('hung')}; take thp 1000 32")
    nodes.printed(job_id, "ready")
    cgroup, agent = cgroup_of(cluster, job_id), cluster.root("cat", "/run/pids/agent.pid")
    cluster.root("kill", "-STOP", agent)
    try:
        nodes.signal("hung")
        until(lambda: "frozen 1" in (cgroup / "step_batch/user/cgroup.events").read_text())
        print("held at", held_mb := megabytes(cgroup / "memory.current"))
        assert held_mb < FLOOR_MB + 200
        nodes.completed(job_id)  # once the guard has ended the agent, and started a stand-in
    finally:
        cluster.stop("agent", "KILL")
        cluster.start("agent")


def test_a_job_that_lives_on_its_page_cache_grows_and_one_that_streams_does_not(cluster, nodes):
    table = DISK / "table"
    subprocess.run(["dd", "if=/dev/zero", f"of={table}", "bs=4M", "count=150", "conv=fsync"])
    read = f"dd if={table} of=/dev/null bs=4M status=none; grep ^read_bytes /proc/$$/io"

    def passes(count):
        """The most that the job was backed with, and the MB that its last pass read from disk."""
        subprocess.run(["dd", f"if={table}", "iflag=nocache", "count=0"], check=True)
        job_id = nodes.cut(f"{'; '.join([read] * count)}; echo done; {nodes.after(f'read{count}')}")
        nodes.printed(job_id, "done")
        backed_mb = nodes.state(job_id)["most_backed_mb"]
        nodes.signal(f"read{count}")
        nodes.completed(job_id)
        *_, before, after = [0, *map(int, re.findall(r"read_bytes: (\d+)", cluster.output(job_id)))]
        return backed_mb, (after - before) // MIB

    assert passes(1)[0] == FLOOR_MB
    backed_mb, from_disk_mb = passes(12)
    assert backed_mb > 600
    assert from_disk_mb < 10


def test_if_the_node_runs_out_the_victim_is_the_job_that_got_past_its_throttle(cluster, nodes):
    """The guest has 4 GB. Each neighbour holds more than the culprit has when it is killed."""
    with nodes.full(leaving_mb=2 * 1300 + FLOOR_MB):
        script = f"echo ready; {nodes.after('populate')}; take populate 2400 8 spared"
        nodes.printed(culprit := nodes.cut(script, mb=3000), "ready")
        uncut = nodes.uncut("take plain 1200 1 spared", 1300)
        nodes.started(uncut)
        cut = nodes.cut("take plain 1200 1 spared", mb=1300)
        nodes.printed(uncut)
        nodes.printed(cut)
        nodes.signal("populate")
        until(lambda: nodes.state(culprit).get("was_killed"))
        nodes.signal("spared")
        nodes.completed(uncut, cut)
    assert cluster.finish(culprit) == "OUT_OF_MEMORY"
    assert "the node ran out, and a process was killed" in cluster.output(culprit)


def test_a_job_may_swap_as_the_uncut_one_may_but_only_at_its_request(cluster, nodes):
    swap_max = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/../../../memory.swap.max"
    script = f"{swap_max}; take plain 380 1 swapped-$SLURM_JOB_ID && {swap_max}"
    ids = nodes.cut(script, mb=400), nodes.uncut(script, 400)
    for job_id in ids:
        nodes.printed(job_id)
        nodes.signal(f"swapped-{job_id}")
    nodes.completed(*ids)
    cut, uncut = (cluster.output(job_id).split("took") for job_id in ids)
    assert (int(cut[0]), int(cut[1].split()[0])) == (0, int(uncut[1]))


@pytest.fixture(scope="module")
def extern_steps(cluster):
    """As for pam_slurm_adopt. They slow every job in the guest, so these tests come last."""
    with (cluster.folder / "etc/slurm.conf").open("a") as conf:
        conf.write("PrologFlags=Contain\n")
    with cluster.stopped("n2"), cluster.stopped("n1"), cluster.stopped("slurmctld"):
        pass


@pytest.mark.usefixtures("extern_steps")
def test_the_hard_limits_are_those_of_the_uncut_job(cluster, nodes):
    script = f"{LIMITS}; srun sh -c '{LIMITS}'; srun --mem=777 sh -c '{LIMITS}'"
    cut, uncut = nodes.cut(script), nodes.uncut(script, REQUEST_MB)
    nodes.completed(cut, uncut)
    assert cluster.output(cut) == cluster.output(uncut)
    assert cluster.output(cut).split()[-2:] == [str(777 * MIB), str(REQUEST_MB * MIB)]


@pytest.mark.usefixtures("extern_steps")
def test_later_steps_do_no_harm_to_a_job_that_has_grown(cluster, nodes):
    job_id = nodes.cut("take plain 450 1 stepped")
    nodes.printed(job_id)
    srun = f"srun --jobid={job_id} --overlap --mem=1000 echo step"
    assert cluster.run("sh", "-c", f"{srun} & " * 4 + "wait").split() == ["step"] * 4
    assert megabytes(cgroup_of(cluster, job_id) / "memory.max") == REQUEST_MB
    assert megabytes(cgroup_of(cluster, job_id) / "step_extern/user/memory.max") == REQUEST_MB
    assert "memory.max" not in cluster.root("cat", "/proc/self/mountinfo")
    nodes.signal("stepped")
    nodes.completed(job_id)


def test_a_job_that_slurm_has_suspended_stays_so_when_its_share_changes(cluster, nodes):
    with nodes.full(leaving_mb=2 * FLOOR_MB):
        lender = nodes.cut("echo idle; sleep 1000")
        nodes.printed(lender, "idle")
        freezer = cgroup_of(cluster, lender) / "step_batch/user/cgroup.freeze"
        cluster.root("scontrol", "suspend", lender)
        until(lambda: freezer.read_text() == "1\n")
        nodes.completed(nodes.cut("take plain 300"))
        assert freezer.read_text() == "1\n"


def test_no_job_is_cut_for_a_node_whose_kernel_cannot_be_probed(cluster, nodes):
    waiting = nodes.cut("take plain 400", "--hold")
    read_only = "mount -o remount,bind,ro /sys/fs/cgroup; exec sfit-node agent"
    with cluster.stopped("agent"):
        (cluster.folder / "spool/slurmfit/growth/probe").unlink()
        cluster.daemons["agent"] = f"unshare -m sh -c '{read_only}'", cluster.daemons["agent"][1]
    until(lambda: cluster.memory(waiting) == REQUEST_MB)
    assert "could not be probed" in cluster.status()["no_growth_nodes"]["n1"]
    assert cluster.predict("--mem=1000", "--wrap=:")["reason"] == "cannot_grow"
