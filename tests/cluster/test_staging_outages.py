"""A staged job on a node where something else is wrong."""

import errno
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from slurm_plugins.node.spool import Spool, StagedAttempt
from slurm_plugins.node.volumes import MKFS
from slurm_plugins.sandbox.namespaces import Namespaces
from staging.tiers import IMAGES, WATCH_EVERY_S
from tests.cluster.harness import SLOWDOWN, until
from tests.cluster.shared_export import WHERE
from tests.staging.trees import texts

PROGRAMS = "/run/sandbox/opt/bin"
DISK, RAM, SPOOL, DISK_GB = "/run/sandbox/local", "/run/ram", "/run/sandbox/spool/slurmfit", 10
# Takes 9 GB of real blocks in tmp/, as fast as there is room for them.
TAKE = f"""{sys.executable} -c 'import ctypes, os, time
zero_range, part = 16, 256 << 20
for number in range(36):
    file = os.open(f"tmp/{{number}}", os.O_CREAT | os.O_WRONLY)
    while os.statvfs(file).f_bavail * 4096 < 1.2 * part: time.sleep(0.01)
    assert not ctypes.CDLL(None).fallocate(file, zero_range, *map(ctypes.c_long, (0, part)))'"""
DELAY_AN_UNINSTALL = f"""import types, slurm_plugins.setup.removal_blockers as blockers
print(*blockers.unsaved_here(types.SimpleNamespace(spool="{SPOOL}")))"""
EXTRA_CONF = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


@contextmanager
def without_agent(cluster):
    """Then waits until it is back, or the next test's job could run unstaged."""
    with cluster.stopped("agent"):
        yield
    until(Spool(str(cluster.folder / "spool/slurmfit")).has_agent)


def test_root_never_runs_a_program_from_a_users_copy(cluster, work):
    """Slurm's commands may be installed below a root. The mounter runs them to extend the limit."""
    witness = cluster.home / "squeue-ran-as"
    body = f"""printf '#!/bin/sh\\nid -u >>{witness}\\nexec /usr/bin/squeue "$@"' >{PROGRAMS}/squeue
chmod +x {PROGRAMS}/squeue; head -c 5M /dev/zero >out/big"""
    work.control(bw_mb=1)
    job_id = work.sbatch(body, "--time=1", "--stage-out=out", f"--stage-scratch={PROGRAMS}")
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.show(job_id, "State", "TimeLimit") == ["COMPLETED", "11:00"]
    assert not witness.exists()


def test_steps_go_on_while_the_agent_is_down(cluster, work):
    job_id = work.sbatch(f"pause; srun {WHERE} out >out/f", "--stage-out=out")
    until(work.gate.exists)
    with without_agent(cluster):
        work.gate.unlink()
        assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "local\n"}


def test_steps_find_the_copies_when_the_fastest_tier_is_full(cluster, work):
    until(lambda: not any((cluster.folder / "spool/slurmfit").glob("*/*.n?")))
    cluster.root("mount", "-o", "remount,size=4M", "/run/ram")
    try:
        cluster.call("sh", "-c", "cat /dev/zero >/run/ram/filler", user="root")
        body = f"srun {WHERE} out >out/f; ! head -c1 /dev/zero >/run/ram/probe"
        job_id = work.sbatch(body, "--stage-out=out")
        assert cluster.finish(job_id) == "COMPLETED"
    finally:
        cluster.root("sh", "-c", "rm /run/ram/filler; mount -o remount,size=2G /run/ram")
    assert texts(work.backing / "out") == {"f": "local\n"}


def test_a_damaged_note_holds_up_no_other_jobs_files(cluster, work):
    (damaged := cluster.folder / "spool/slurmfit/ended/0.0.n1").write_text("{")
    try:
        job_id = work.sbatch("exec 3>out/f; echo 1 >&3; pause", "--stage-out=out")
        with work.paused():
            cluster.run("scancel", job_id)
            until(lambda: texts(work.backing / "out") == {"f": "1\n"})
    finally:
        damaged.unlink()


def test_a_heterogeneous_job_has_its_files_in_place_when_it_completes(cluster, work):
    body = f"srun --het-group=1 bash -c '{WHERE} out >out/f'; cat out/f >out/seen"
    other = ":", "-wn2", "--mem=100", f"--chdir={work.path}"
    job_id = work.sbatch(body, "-wn1", "--mem=100", "--stage-out=out", *other)
    until(lambda: not cluster.root("squeue", "-h", "-j", job_id), 90)
    assert texts(work.backing / "out") == {"f": "shared\n", "seen": "shared\n"}


def test_a_job_that_srun_makes_from_a_staged_job_is_not_staged(cluster, work):
    body = f"env -u SLURM_JOB_ID -u SLURM_JOBID -u SLURM_JOB_NODELIST srun -Q -wn2 {WHERE} out"
    job_id = work.sbatch(body, "-wn1", "--stage-out=out")
    assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "shared\n")


def test_a_script_that_ends_its_python_processes_is_not_ended_with_them(cluster, work):
    job_id = work.sbatch(
        "kill $PPID; pkill -9 -u $UID -f 'pytho[n]' || :; sleep 1; echo 1 >out/f", "--stage-out=out"
    )
    assert cluster.finish(job_id) == "COMPLETED"


def test_a_node_that_has_staged_nothing_and_has_no_agent_runs_its_tasks_unstaged(cluster, work):
    """The sandbox's nodes share one spool, so the batch node's note is taken away."""
    body = f"pause; srun -N1 -n1 -wn2 bash -c '{WHERE} out >out/f'"
    job_id = work.sbatch(body, "-N2", "--stage-out=out", "--stage-per-node")
    until(work.gate.exists)
    with without_agent(cluster):
        (cluster.folder / f"spool/slurmfit/running/{job_id}.0.n1").unlink()
        work.gate.unlink()
        assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "shared\n"}


@pytest.mark.parametrize("then", ["true", "srun -N1 -n1 -wn2 true || true"])
def test_a_job_whose_copies_were_wiped_on_another_node_does_not_complete(cluster, work, then):
    body = f"srun -N1 -n1 -wn2 bash -c 'echo 1 >out/f'; pause; {then}"
    job_id = work.sbatch(body, "-N2", "--stage-out=out", "--stage-per-node")
    with work.paused():
        cluster.root("sh", "-c", f"rm -r /run/ram/*/*/*{job_id}.0.n2* /run/sandbox/local/*/*/*.n2*")
    assert cluster.finish(job_id) == "FAILED"
    assert "something deleted the job's local copies on n2" in work.output(job_id)


@contextmanager
def with_20_mb_in_ram(cluster):
    cluster.root("sh", "-c", "rm -rf /run/ram/*/cache/*; mount -o remount,size=20M /run/ram")
    try:
        yield
    finally:
        cluster.root("sh", "-c", "rm -f /run/ram/filler; mount -o remount,size=2G /run/ram")


def on_n2_in_ram(work, before, after=":"):
    """The scratch directory doubles the RAM that the job lends, so that the output fits there."""
    options = "-N2", "--mem=500M", "--stage-out=out", "--stage-per-node", "--stage-room=1M"
    step = "srun -N1 -n1 -wn2 bash -c"
    body = f"{step} '{before}'; pause; {step} '{after}'"
    job_id = work.sbatch(body, *options, "--stage-scratch=tmp")
    until(work.gate.exists)
    return job_id


def noted_as_full(cluster, job_id):
    spool = Spool(str(cluster.folder / "spool/slurmfit"))
    return spool.full_since_ns(StagedAttempt(int(job_id), 0, "n2"))


@pytest.mark.parametrize("state", ["FAILED", "CANCELLED"])
def test_a_write_to_a_full_tier_on_another_node_replaces_no_file(cluster, work, state):
    with with_20_mb_in_ram(cluster):
        job_id = on_n2_in_ram(work, "head -c 30M /dev/zero >out/f || :")
        until(lambda: noted_as_full(cluster, job_id))
    cluster.run("scancel", job_id) if state == "CANCELLED" else work.gate.unlink()
    assert cluster.finish(job_id) == state
    assert state == "CANCELLED" or "/run/ram on n2 was full" in work.output(job_id)
    until(lambda: list(work.backing.glob("out/.sfit-aside-*/f")))
    assert not (work.backing / "out/f").exists()


def test_a_tier_that_others_filled_between_its_writes_does_not_fail_a_job(cluster, work):
    with with_20_mb_in_ram(cluster):
        job_id = on_n2_in_ram(work, "stat -fc %T out >out/f", "echo later >>out/f")
        time.sleep(4 * WATCH_EVERY_S * SLOWDOWN)  # a tier is taken as full from the look before
        cluster.call("sh", "-c", "cat /dev/zero >/run/ram/filler", user="root")
        until(lambda: noted_as_full(cluster, job_id))
    until(lambda: not noted_as_full(cluster, job_id))
    work.gate.unlink()
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert texts(work.backing / "out") == {"f": "tmpfs\nlater\n"}


def test_a_preempted_job_finds_its_checkpoint_when_it_runs_again(cluster, work):
    body = """[ ! -e out/checkpoint ] || { cp out/checkpoint out/result; exit; }
exec 3>out/checkpoint; echo half >&3; pause"""
    job_id = work.sbatch(body, "-wn1", "-c16", "--stage-out=out")
    with work.paused():
        urgent = cluster.sbatch("-purgent", "-c16", "--wrap=true")
        assert cluster.finish(urgent) == "COMPLETED"
        until(lambda: texts(work.backing / "out") == {"checkpoint": "half\n"})
    until(lambda: cluster.show(job_id, "State") == "PENDING")
    cluster.root("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")  # or slurmd refuses it
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    until(lambda: len(cluster.attempts(job_id)) > 1)  # the second reaches sacct seconds later
    assert cluster.attempts(job_id) == ["PREEMPTED", "COMPLETED"]
    assert texts(work.backing / "out") == {"checkpoint": "half\n", "result": "half\n"}


@pytest.fixture(scope="module")
def own_disk(cluster):
    """The disk tier becomes a file system of its own, which keeps no blocks for root."""
    make = f"""truncate -s {DISK_GB}G $0; {MKFS} -N $0; mkfs.ext4 -qm0 -O ^has_journal $0
    mount -o loop,noinit_itable $0 {DISK}; rm $0; chmod 1777 {DISK}"""
    before = (published := cluster.folder / "spool/slurmfit/tiers").read_text()
    made = cluster.call("sh", "-ec", make, "/run/sandbox/disk", user="root")
    if made.returncode or "xfs" not in Path("/proc/filesystems").read_text():
        pytest.skip(f"needs loop devices, ext4 and XFS: {made.stderr}")
    until(lambda: published.read_text() != before)


def loop_devices(cluster):
    device = cluster.root("findmnt", "-no", "MAJ:MIN", DISK)
    return cluster.root("losetup", "-nO", "BACK-MAJ:MIN").split().count(device)


@pytest.fixture
def volumes(cluster, work, own_disk):
    """Afterwards, no mount, image or loop device may be left."""
    yield
    until(lambda: not work.journals())
    until(lambda: not loop_devices(cluster))


@contextmanager
def taken(cluster, tier):
    """On ext4, a fallocate that fails keeps the blocks that it got."""
    take = "fallocate -l 1T $0/all; cat /dev/zero >>$0/all"
    assert "No space left" in cluster.call("sh", "-c", take, tier, user="user2").stderr
    try:
        yield
    finally:
        cluster.root("rm", f"{tier}/all")


@pytest.mark.parametrize("tier", [DISK, RAM])
def test_a_job_writes_on_while_its_tier_is_wiped_and_then_filled(cluster, work, volumes, tier):
    body = """exec 3>out/f 4>tmp/f; echo old | tee out/old >tmp/old
while [ ! -e stop ]; do echo $((++n)) >&3; sleep 0.01; done &
pause; seq 100000 >&4; touch stop; wait; cat tmp/old - <tmp/f >out/last"""
    options = (
        "--stage-out=out",
        "--stage-scratch=tmp",
        f"--stage-room={20 if tier == RAM else 900}M",
    )
    cluster.root("mount", "-o", "remount,size=100M", RAM)
    job_id = work.sbatch(body, "--mem=1G", *options)
    until(work.gate.exists)
    cluster.root("find", tier, "-mindepth", "1", "-delete")
    with taken(cluster, tier):
        work.gate.unlink()
        assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "")
    assert {row["tier"] for row in cluster.explain(job_id)["staged"]} == {tier}
    found = {name: text.split() for name, text in texts(work.backing / "out").items()}
    numbers = [str(number + 1) for number in range(100_000)]
    assert found == {"old": ["old"], "f": numbers[: len(found["f"])], "last": ["old", *numbers]}


def test_a_job_sees_and_gets_its_whole_tier_and_then_the_shared_directory(cluster, work, volumes):
    body = f"""df -BG --output=avail tmp | tail -1; exec 3>out/f; echo 1 >&3; {TAKE}
until [ $({WHERE} out) = shared ]; do sleep 0.05; done; echo 2 >&3"""
    job_id = work.sbatch(
        body, "--mem=100", "--stage-out=out", "--stage-scratch=tmp", "--stage-room=1G"
    )
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert int(work.output(job_id).split("G")[0]) >= 7
    assert texts(work.backing / "out") == {"f": "1\n2\n"}


def test_an_output_leaves_its_image_whole_when_the_tier_is_taken_at_once(cluster, work, volumes):
    body = f"""exec 3>out/f; pause; seq 1000 >&3
until [ $({WHERE} out) = shared ]; do sleep 0.05; done; echo 1001 >&3"""
    job_id = work.sbatch(body, "--stage-out=out")
    until(work.gate.exists)
    with taken(cluster, DISK):
        work.gate.unlink()
        assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert (work.backing / "out/f").read_text().split() == [str(n + 1) for n in range(1001)]


def test_an_image_does_not_grow_for_a_folder_that_cannot_fit(cluster, work, volumes):
    """The scratch directory keeps the image, so its size can be seen afterwards."""
    body = f"pause; until [ -e out/new ]; do sleep 0.05; done; {WHERE} out; pause"
    options = "--stage-out=out", "--stage-scratch=tmp", "--stage-room=1G"
    job_id = work.sbatch(f"touch out/f tmp/f; {body}", "--mem=100", *options)
    with work.paused():
        before_mb = int(cluster.root("du", "-sm", DISK).split()[0])
        (new := work.backing / "new").mkdir()
        (new / "0").write_bytes(b"x" * (50 << 20))
        for number in range(1, 400):
            os.link(new / "0", new / str(number))
        new.rename(work.backing / "out/new")
    with work.paused():
        assert int(cluster.root("du", "-sm", DISK).split()[0]) < before_mb + 1000
    assert (cluster.finish(job_id), work.output(job_id).split()[0]) == ("COMPLETED", "shared")


def test_scratch_gets_the_room_that_another_job_does_not_use(cluster, work, volumes):
    """The other job's image takes 3 GB, and saving its output is slower than filling the rest."""
    take = "fallocate --zero-range --length"
    body = f"touch tmp/f; {take} 4G tmp/f; rm tmp/f; head -c 4M /dev/zero >out/f; pause"
    work.control(bw_mb=2)
    first = work.sbatch(body, "-wn1", "--mem=100", "--stage-out=out", "--stage-scratch=tmp")
    with work.paused():
        body = f"{take} 6200M new/a; sleep 0.5; touch new/b new/c; {take} 2G new/b"
        second = work.sbatch(f"touch new/a; {body}", "-wn1", "--mem=100", "--stage-scratch=new")
        assert (cluster.finish(second), work.output(second)) == ("COMPLETED", "")
    assert cluster.finish(first) == "COMPLETED"
    assert (work.backing / "out/f").read_bytes() == bytes(4 << 20)


def test_an_image_evicts_idle_inputs_and_keeps_only_what_is_unsaved(cluster, work, volumes):
    """Then its note is lost, and the agent meets a damaged image first."""
    idle = f"{DISK}/slurmfit-$(id -u)/cache/an-input"
    make = f"mkdir -p {idle}; fallocate -l 5G {idle}/data; echo {5 << 30} >{idle}/size"
    cluster.run("sh", "-ec", make)
    log = cluster.home / "unsaved.out"
    job_id = work.sbatch("pause; echo 1 >out/f", "--stage-out=out", f"--output={log}")
    with work.paused():
        assert loop_devices(cluster) == 1
        work.control(write_errno=errno.EDQUOT)
    try:
        until(lambda: int(cluster.root("du", "-sm", DISK).split()[0]) < 200)
        assert loop_devices(cluster) == 1
    finally:
        work.control(write_errno=0)
    with without_agent(cluster):
        cluster.root(
            "sh", "-ec", f"rm {SPOOL}/*/{job_id}.0.n?; touch {DISK}/{IMAGES}/job0.0.n1+0.img"
        )
        assert job_id in cluster.root(sys.executable, "-c", DELAY_AN_UNINSTALL).split()
        cluster.run("sfit-node", "stage", "recover")
    until(lambda: not loop_devices(cluster))
    cluster.root("sh", "-ec", f"rm {DISK}/{IMAGES}/job0.*; rmdir {SPOOL}/volumes/job0.*")
    assert [row["unsaved"] for row in cluster.explain(job_id)["staged"]] == [None]
    assert texts(work.backing / "out") == {"f": "1\n"}


def test_a_stopped_jobs_volume_is_mounted_again_as_after_a_reboot(cluster, work, volumes):
    job_id = work.sbatch("exec 3>out/f; echo 1 >&3; pause", "--stage-out=out")
    until(work.gate.exists)
    assert "running  out" in cluster.run("sfit-node", "stage", "status", "--tier", DISK)
    agent = cluster.root("pgrep", "-f", "sfit-node agent$")
    cluster.root("kill", "-STOP", agent)
    try:
        cluster.run("scancel", job_id)
        until(lambda: list(cluster.folder.glob(f"spool/slurmfit/ended/{job_id}.*")))
        cluster.root("sh", "-ec", f"umount -l {SPOOL}/volumes/*; rmdir {SPOOL}/volumes/*")
        until(lambda: not loop_devices(cluster))
    finally:
        cluster.root("kill", "-CONT", agent)
    assert cluster.finish(job_id) == "CANCELLED"
    until(lambda: texts(work.backing / "out") == {"f": "1\n"})


def test_direct_writes_may_be_as_small_as_on_the_tier(cluster, work, volumes):
    body = "dd if=/dev/zero of=out/f bs=512 count=3 oflag=direct status=none; stat -fc %T out"
    job_id = work.sbatch(body, "--stage-out=out")
    assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "xfs\n")
    assert (work.backing / "out/f").read_bytes() == bytes(1536)


def test_a_new_image_leaves_the_room_that_another_job_has_claimed(cluster, work, volumes):
    first = work.sbatch("pause", "-wn1", "--mem=100", "--stage-scratch=tmp", "--stage-room=8G")
    with work.paused():
        body = f"df -BG --output=avail {DISK} | tail -1 >out/f"
        second = work.sbatch(body, "-wn1", "--mem=100", "--stage-out=out")
        assert (cluster.finish(second), work.output(second)) == ("COMPLETED", "")
    assert cluster.finish(first) == "COMPLETED"
    assert (work.backing / "out/f").read_text().split() == [f"{DISK_GB}G"]


def test_an_output_leaves_its_image_for_a_call_that_would_fail_there(cluster, work, volumes):
    work.mkdir("big")
    body = f"""ln -s {"a/" * 600}z out/link; echo 1 >big/f
fallocate --zero-range --keep-size --length 4G big/f 2>big/said || :"""
    job_id = work.sbatch(body, "--stage-out=out,big")
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert (work.backing / "out/link").readlink() == Path(f"{'a/' * 600}z")
    assert "zeroes more than its volume" in work.output(job_id)
    assert "No space" not in (work.backing / "big/said").read_text()


@pytest.mark.parametrize(
    ("spoil", "mend"),
    [
        ("mount --bind /dev/null /dev/loop-control", "umount /dev/loop-control"),
        ("mkdir -pm700 $0; chown user2 $0", "rmdir $0"),
    ],
    ids=["no loop devices", "a user has the folder for images"],
)
def test_without_an_image_the_copy_lies_on_the_tier_itself(cluster, work, volumes, spoil, mend):
    cluster.root("sh", "-ec", spoil, f"{DISK}/{IMAGES}")
    try:
        job_id = work.sbatch("stat -fc %T out >out/f", "--stage-out=out")
        assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "")
    finally:
        cluster.root("sh", "-ec", mend, f"{DISK}/{IMAGES}")
    assert texts(work.backing / "out") == {"f": "ext2/ext3\n"}


def test_a_job_is_staged_where_mounts_do_not_propagate(cluster, work, volumes, monkeypatch):
    """As in a container. It is last, because the mounts stay private."""
    cluster.root("mount", "--make-rprivate", "/")
    enter = Namespaces.enter
    with monkeypatch.context() as patch, cluster.stopped("n1"):
        patch.setattr(Namespaces, "enter", lambda self, opened: enter(self))  # init's mounts
    job_id = work.sbatch(f"{WHERE} out >out/f", "-wn1", "--stage-out=out")
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "local\n"}
