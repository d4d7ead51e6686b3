"""Staging inside a job's life, on a slow export that squashes root."""

import errno
import json
import os
import re
import shutil

import pytest

from staging.lease import NAME as LEASE
from staging.linux import is_at_least
from tests.cluster.harness import ASKED_MB, GROWN_MB, PATIENT_SBATCH_S, until
from tests.cluster.reruns import where_jobs_cannot_grow
from tests.cluster.shared_export import NFS, WHERE
from tests.staging.trees import put, texts

KILLS = True


def test_the_script_and_its_steps_see_the_copies_and_dependents_find_the_files(cluster, work):
    put(work.backing, {"in/a": "input", "out/checkpoint": "1", "out/stale": ""})
    work.give_to_user()
    body = f"""#SBATCH --stage-in=in --stage-out=out
#SBATCH --stage-scratch=tmp --stage-skip=*.part,junk -o out/job.log
{WHERE} in out tmp .; srun -n2 {WHERE} out
env -i PATH=$PATH SLURM_JOB_ID=$SLURM_JOB_ID srun -n1 {WHERE} out  # as Snakemake starts it
cp in/a tmp/a; mkdir out/new; cd out/new; srun -n1 cp ../../tmp/a result 2>/dev/null
cd ..; printf 2 >>checkpoint; rm stale; touch x.part junk; echo last"""
    work.control(latency_us=50_000)
    job_id = work.sbatch(body, "-N1", "-n2")
    dependent = work.sbatch("cat out/new/result", f"--dependency=afterok:{job_id}")
    until(lambda: cluster.root("sacct", "-nXPo", "State", "-j", job_id) == "COMPLETED")
    log = "local\nlocal\nlocal\nshared\nlocal\nlocal\nlocal\nlast\n"
    assert texts(work.backing / "out") == {
        "job.log": log,
        "checkpoint": "12",
        "new/result": "input",
    }
    assert (cluster.finish(dependent), work.output(dependent)) == ("COMPLETED", "input")
    assert texts(work.backing / "tmp") == {}
    (row,) = (row for row in cluster.explain(job_id)["staged"] if row["role"] == "out")
    assert (row["bytes_in"], row["bytes_out"], row["seconds_out"] > 0) == (1, 6, True)
    assert re.search(r"Staged: +output .* saved 6 bytes to", cluster.run("sfit", "explain", job_id))
    until(lambda: not work.journals())


def test_a_failed_flush_fails_the_job_and_the_agent_saves_it_later(cluster, work):
    log = f"--output={cluster.home}/slurm-%j.out"
    job_id = work.sbatch("echo result >out/f; pause", "--stage-out=out", log)
    dependent = work.sbatch("true", f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes")
    with work.paused():
        work.control(write_errno=errno.EDQUOT)
    until(lambda: cluster.show(job_id, "State") == "COMPLETING")
    where = re.search(r"quota exceeded. It is all in (\S+)", cluster.output(job_id))[1]
    assert cluster.run("cat", f"{where}/f") == "result"
    work.control(write_errno=0)
    assert (cluster.finish(job_id), cluster.finish(dependent)) == ("FAILED", "CANCELLED")
    assert (texts(work.backing / "out"), work.journals()) == ({"f": "result\n"}, [])


@pytest.mark.parametrize("ending", ["scancel", "scontrol requeuehold"])
def test_a_stopped_jobs_files_are_saved_without_holding_up_the_node(cluster, work, ending):
    body = "trap 'echo saved >out/checkpoint' TERM; yes | head -c 60M >out/big; pause"
    work.control(bw_mb=1)
    job_id = work.sbatch(body, "--stage-out=out", "-wn1")
    with work.paused():
        until(lambda: any(work.backing.glob("out/.sfit-tmp-*")))
        work.known_as_unsaved(job_id)
        cluster.run(*ending.split(), job_id)
        assert cluster.finish(cluster.sbatch("-wn1", "--wrap=true")) == "COMPLETED"
    assert not (work.backing / "out/big").exists()
    work.control(bw_mb=0)
    until(lambda: "agent" in [row["saved_by"] for row in cluster.explain(job_id)["staged"]])
    assert (work.backing / "out/big").stat().st_size == 60 << 20
    assert sorted(os.listdir(work.backing / "out")) == ["big", "checkpoint"]
    assert cluster.root("sinfo", "-hR") == ""
    cluster.run("scancel", job_id)


def test_what_waited_for_a_dead_agent_is_saved_when_it_returns(cluster, work):
    job_id = work.sbatch("trap 'echo 1 >out/f' TERM; pause", "--stage-out=out")
    until(work.gate.exists)
    with cluster.stopped("agent", "KILL"):
        unstaged = work.sbatch(f"{WHERE} other", "--stage-scratch=other")
        cluster.run("scancel", job_id)
        cluster.finish(unstaged)
        assert "agent is not running" in work.output(unstaged)
        lease = work.backing / "out" / LEASE
        assert lease.exists()  # until the last flush
    assert cluster.finish(job_id) == "CANCELLED"
    until(lambda: not lease.exists())
    assert texts(work.backing / "out") == {"f": "1\n"}


@pytest.mark.parametrize(
    ("before_the_signal", "in_the_trap"),
    [(":", ":"), ("touch marker", ":"), ("sbatch --wrap=:", ":"), (":", "sbatch --wrap=:")],
)
def test_a_stopped_jobs_trap_does_not_wait_for_a_slow_save(
    cluster, work, before_the_signal, in_the_trap
):
    body = f"""trap '{in_the_trap}; echo 42 >checkpoint; exit 1' TERM; mkdir -p out; : >$GATE.2
yes | head -c 60M >out/big; rm $GATE.2; {before_the_signal} || :; sleep 600 & wait"""
    work.control(bw_mb=1)
    job_id = work.sbatch(body, "--stage-out=out", GATE=work.gate)
    until(
        lambda: (
            any(work.backing.glob("out/.sfit-tmp-*")) and not work.gate.with_suffix(".2").exists()
        )
    )
    cluster.run("scancel", job_id)
    until(lambda: texts(work.backing).get("checkpoint") == "42\n")
    work.control(bw_mb=0)
    assert cluster.finish(job_id) == "CANCELLED"
    assert (work.backing / "out/big").stat().st_size == 60 << 20
    assert os.listdir(work.backing / "out") == ["big"]


def test_a_file_that_is_moving_into_a_copy_is_not_lost_when_the_job_is_killed(cluster, work):
    put(work.backing, {"big": b"x" * (20 << 20), "out/old": ""})
    work.give_to_user()
    work.control(bw_mb=1)
    job_id = work.sbatch("mv big out/", "--stage-out=out")
    until(lambda: any(work.backing.glob(".sfit-tmp-*")))
    cluster.run("scancel", job_id)
    until(lambda: cluster.root("sacct", "-nP", f"-j{job_id}.batch", "-oState").startswith("CANC"))
    work.control(bw_mb=0)
    assert cluster.finish(job_id) == "CANCELLED"
    until(lambda: not work.journals())
    assert {
        name: len(text)
        for name, text in texts(work.backing).items()
        if "big" in name or "sfit" in name
    } == {"out/big": 20 << 20}


def test_a_warning_signal_reaches_the_script_and_its_files_are_saved_in_the_job(cluster, work):
    """`--full` signals the script too, so its parent must not pass that one on."""
    body = """trap 'echo USR1 >>out/warned' USR1; trap 'echo TERM >>out/warned; exit 0' TERM
trap ': >$GATE.2' USR2; : >$GATE; while :; do sleep 0.1 || :; done"""
    job_id = work.sbatch(body, "--stage-out=out", GATE=work.gate)
    until(work.gate.exists)
    cluster.run("scancel", "--full", "--signal=USR1", job_id)
    cluster.run("scancel", "--batch", "--signal=USR2", job_id)
    until(work.gate.with_suffix(".2").exists)
    cluster.run("scancel", "--batch", "--signal=TERM", job_id)
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"warned": "USR1\nTERM\n"}


@pytest.mark.skipif(not is_at_least(6, 6), reason="needs vm.memfd_noexec")
def test_a_job_is_staged_where_programs_in_memory_are_forbidden(cluster, work):
    """That setting holds only in the sandbox's pid namespace. For the `mv`, the job is paused."""
    body = f"{WHERE} out >out/f; ps -o args= $PPID | cut -d: -f1 >>out/f; mv out new"
    cluster.root("sysctl", "vm.memfd_noexec=1")
    try:
        assert cluster.finish(work.sbatch(body, "--stage-out=out")) == "COMPLETED"
    finally:
        cluster.root("sysctl", "vm.memfd_noexec=0")
    assert texts(work.backing / "new") == {"f": "local\nslurmstepd\n"}


@pytest.mark.parametrize(("ending", "code"), [("exit 3", "3:0"), ("kill -USR1 $$", "0:10")])
def test_the_scripts_exit_status_stands(cluster, work, ending, code):
    job_id = work.sbatch(f"sleep 100 & echo 1 >out/f; {ending}", "--stage-out=out")
    assert cluster.finish(job_id) == "FAILED"
    until(lambda: cluster.root("sacct", "-nXPo", "ExitCode", "-j", job_id) == code)
    assert texts(work.backing / "out") == {"f": "1\n"}


@where_jobs_cannot_grow
def test_a_rescued_attempts_files_are_set_aside(cluster, work):
    body = "echo ${SLURM_RESTART_COUNT:-0} | tee out/result >>out/log; hog ${MB:-20} 2"
    options = f"--mem={ASKED_MB}", "--requeue", "--stage-out=out"
    cluster.teach([f"--chdir={work.path}", *options, work.script(body)])
    shutil.rmtree(work.backing / "out")
    work.mkdir("out")
    work.control(latency_us=20_000)
    job_id = work.sbatch(body, *options, MB=GROWN_MB + 200)
    assert (cluster.finish(job_id), cluster.attempts(job_id)) == (
        "COMPLETED",
        ["REQUEUED", "COMPLETED"],
    )
    until(lambda: not work.journals())
    found = {
        re.sub(r"job.*/", "/", name): text for name, text in texts(work.backing / "out").items()
    }
    aside = {".sfit-aside-/result": "0\n", ".sfit-aside-/log": "0\n"}
    assert found == {"result": "1\n", "log": "1\n", **aside}


@pytest.mark.parametrize("per_node", [False, True])
def test_on_several_nodes_outputs_are_staged_only_if_each_writes_its_own(cluster, work, per_node):
    put(work.backing, {"in/a": "input"})
    body = f"srun -N2 -n4 bash -c 'echo $({WHERE} in out) >out/$SLURM_PROCID'"
    options = ["--stage-per-node"] * per_node
    job_id = work.sbatch(body, "-N2", "-n4", "--stage-in=in", "--stage-out=out", *options)
    assert cluster.finish(job_id) == "COMPLETED"
    seen = f"local {'local' if per_node else 'shared'}\n"
    assert texts(work.backing / "out") == dict.fromkeys("0123", seen)
    assert ("--stage-per-node" in work.output(job_id)) != per_node
    assert {row["node"] for row in cluster.explain(job_id)["staged"]} == {"n1", "n2"}
    until(lambda: not work.journals())


@pytest.mark.skipif(NFS, reason="a mount inside the export is not served")
def test_every_node_lists_an_input_on_its_disk_as_the_shared_one(cluster, work):
    """The shared files are on a tmpfs, so that their order is not the disk's."""
    work.mkdir("in")
    fill = "for n in $(seq 30); do seq 20000 >$0/$n; done"
    cluster.root("sh", "-c", f"mount -t tmpfs none $0; {fill}", work.backing / "in")
    cluster.configure(ram_percent=0)
    body = "srun -N2 -n4 bash -c '{ stat -c %d in; find in; } >out/$SLURM_PROCID'"
    assert cluster.finish(work.sbatch(body, "-N2", "-n4", "--stage-in=in")) == "COMPLETED"
    cluster.configure(ram_percent=10)
    listed = cluster.root("sh", "-c", "cd $0; find in; umount --lazy in", work.backing)
    seen = [texts(work.backing / "out")[task].split("\n", 1) for task in "0123"]
    assert [names for _, names in seen] == [f"{listed}\n"] * 4
    assert cluster.root("stat", "-c%d", work.path) not in [device for device, _ in seen]
    until(lambda: not work.journals())


def test_a_failed_flush_on_another_node_fails_the_job(cluster, work):
    options = "-N2", "--stage-out=out", "--stage-per-node", f"--output={cluster.home}/slurm-%j.out"
    job_id = work.sbatch("srun -N1 -n1 -wn2 bash -c 'echo 1 >out/f'; pause", *options)
    with work.paused():
        work.control(write_errno=errno.EDQUOT)
    until(lambda: cluster.show(job_id, "State") == "COMPLETING")
    assert "quota exceeded. It is all in" in cluster.output(job_id)
    work.control(write_errno=0)
    assert cluster.finish(job_id) == "FAILED"
    until(lambda: texts(work.backing / "out") == {"f": "1\n"})


def test_only_what_the_admin_calls_sealed_is_sealed(cluster, work):
    put(work.backing, {"sets/one/a": "", "sets2/a": ""})
    work.give_to_user()
    cluster.configure(sealed=[f"{work.path}/sets"])
    for folder, seals in (("sets2", "0"), ("sets/one", "1")):
        job_id = work.sbatch(":", f"--stage-in={folder}")
        assert cluster.finish(job_id) == "COMPLETED"
        count = "find /run/ram /run/sandbox/local -name seal | wc -l"
        assert cluster.root("sh", "-c", count) == seals


def test_a_prefetched_input_takes_the_shared_ones_place(cluster, work):
    put(work.backing, {"in/big": b"x" * (60 << 20)})
    work.control(bw_mb=1)
    body = (
        f"{WHERE} in; pause; until [ $({WHERE} in) = local ]; do sleep 0.1; done; srun {WHERE} in"
    )
    job_id = work.sbatch(body, "--stage-in=in", "--stage-prefetch")
    with work.paused():
        work.control(bw_mb=0)
    assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "shared\nlocal\n")


def test_sbatch_gives_up_on_sizing_an_input_whose_server_does_not_answer(cluster, work):
    put(work.backing, {"a.fq": "x", "b.fq": "x"})
    name = cluster.script("reads.sh", 'cat "$1"')
    assert cluster.predict(name, f"{work.path}/a.fq")["input_bytes"] == 1
    work.control(latency_us=round(1.5e6 * PATIENT_SBATCH_S))
    assert cluster.predict(name, f"{work.path}/b.fq")["input_bytes"] is None


@pytest.mark.parametrize(
    ("option", "then"), [("--wait", "shared"), ("-d after:$SLURM_JOB_ID", "local")]
)
def test_a_job_that_a_staged_job_submits_finds_its_files(cluster, work, option, then):
    child = f"sbatch -Q {option} -o child.log --wrap='cat out/f; srun {WHERE} out'"
    job_id = work.sbatch(f"echo 1 >out/f; {child}; {WHERE} out; pause", "--stage-out=out")
    with work.paused():
        until(lambda: texts(work.backing).get("child.log") == "1\nshared\n")
    assert (cluster.finish(job_id), work.output(job_id).split()[0]) == ("COMPLETED", then)


def test_a_job_that_has_to_keep_its_copy_sees_the_files_of_one_that_it_waited_for(cluster, work):
    child = "sbatch -QW -o /dev/null --wrap='echo 2 >out/f'"
    job_id = work.sbatch(f"flock out/lock {child}; cat out/f; {WHERE} out", "--stage-out=out")
    assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "2\nlocal\n")


def test_our_copying_counts_neither_in_the_jobs_peak_nor_against_its_limit(cluster, work):
    """Its list of files alone takes more than the job has left, and so does an idle Python."""
    put(
        work.backing,
        {"in/big": os.urandom(1 << 20) * 100} | {f"out/{n % 50}/{n}": "" for n in range(8000)},
    )
    work.give_to_user()
    work.control(bw_mb=0, latency_us=0)
    staged = work.sbatch(
        f"{WHERE} in out; hog 490 3", "--mem=500", "--stage-in=in", "--stage-out=out"
    )
    plain = work.sbatch("hog 490 3", "--mem=500")
    assert [cluster.finish(job_id) for job_id in (staged, plain)] == ["COMPLETED"] * 2
    assert work.output(staged).startswith("local\nlocal\n")
    ours, theirs = (cluster.learned(job_id)[0]["peak_mem_mb"] for job_id in (staged, plain))
    assert ours == pytest.approx(theirs, abs=2)
    assert cluster.explain(staged)["staged"][0]["tier"] == "/run/ram"


def test_our_copying_on_another_node_does_not_count_against_the_jobs_limit(cluster, work):
    """Slurm polls the processes below a task. With real cgroups, the limit itself is the test."""
    body = f"pause; srun -N1 -n3 -wn2 bash -c '{WHERE} out >out/$SLURM_PROCID'"
    options = "-N2", "--ntasks-per-node=3", "--mem=40", "--stage-out=out", "--stage-per-node"
    job_id = work.sbatch(body, *options)
    with work.paused():
        put(work.backing, {"out/uncached": os.urandom(15 << 20)})
        work.give_to_user()
        work.control(bw_mb=1)
    until(lambda: cluster.call("pgrep", "-cf", "sfit-node step$").stdout == "3\n")
    tasks = cluster.root("pgrep", "-d,", "-f", f"^slurmstepd: .{job_id}[.]0")
    children = cluster.root("ps", "-o", "comm=", "--ppid", tasks).split()
    work.control(bw_mb=0)
    assert len(children) == 3  # the tasks themselves
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert [(work.backing / "out" / task).read_text() for task in "012"] == ["local\n"] * 3


def test_the_agent_evicts_the_least_recently_used_input_of_any_user(cluster, work):
    """A tier of 2 GB in RAM may keep 205 MB of idle inputs."""
    cluster.root("sh", "-c", "rm -rf /run/ram/*/cache/*; mount -o remount,size=2G /run/ram")
    put(work.backing, {"in/f": os.urandom(1 << 20) * 120})
    work.control(bw_mb=0)
    stage = "sfit", "stage", "run", "--json", "--always", f"--in={work.path}/in", "true"
    for user in ("user2", "user1"):
        assert not json.loads(cluster.call(*stage, user=user).stderr)[0]["cached"]
    cluster.finish(work.sbatch("true", "--stage-out=out"))
    owners = "stat -c %U /run/ram/*/cache/*/data"
    until(lambda: cluster.call("sh", "-c", owners, user="root").stdout == "user1\n", 90)
