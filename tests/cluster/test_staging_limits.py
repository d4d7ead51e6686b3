"""Time limits, what a user can and cannot get root to mount, and a broken installation."""

import json
import os
import shutil
import sys

import pytest

from staging import linux
from tests.cluster.harness import until
from tests.cluster.shared_export import WHERE
from tests.staging.trees import put, texts

SETUID_READER = "/run/sandbox/opt/bin/id-as-root -u"
ASK_ROOT = """
import json, sys
from slurm_plugins import node_config
from slurm_plugins.node.staged.mounter import Guard
from slurm_plugins.node.staged.job_start import JobStart
from staging import linux
home = linux.Place.here()
linux.unshare(linux.CLONE_NEWNS)
linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)
job = JobStart("n1", 1, 64101, 64101, [], "/", None, None, {})
guard = Guard(job, node_config.load(None).staging, home)
guard.decide_on_setuid([])
guard.mount([json.loads(sys.argv[1])])
"""


def test_copying_may_outlast_the_time_limit_and_a_timed_out_job_is_saved(cluster, work):
    options = "--time=1", "--stage-out=out", "--stage-separate"
    work.control(bw_mb=1)
    finished = work.sbatch("head -c 200M /dev/zero >out/big", *options)
    endless = work.sbatch("exec 3>out/open; echo partial >&3; sleep 1000", *options)
    put(work.backing, {"in/f": b"x" * (12 << 20)})
    late = work.sbatch("sleep 30", "--time=1", "--stage-in=in")
    until(lambda: cluster.show(endless, "State") in ("COMPLETING", "TIMEOUT"), 120)
    assert cluster.show(finished, "State", "TimeLimit") == ["RUNNING", "11:00"]
    work.control(bw_mb=0)
    assert (cluster.finish(finished), cluster.finish(endless)) == ("COMPLETED", "TIMEOUT")
    assert cluster.finish(late) == "COMPLETED"
    assert cluster.show(late, "TimeLimit") in ("2:00", "3:00")
    assert (work.backing / "out/big").stat().st_size == 200 << 20
    until(lambda: (work.backing / "out/open").exists())
    assert (work.backing / "out/open").read_text() == "partial\n"


def test_roots_notes_do_not_get_the_jobs_umask_or_an_array_that_it_is_not_in(cluster, work):
    """A job that an array's task submits inherits that task's variables."""
    script = work.script("touch out/f; install -m 2755 /bin/true out/program; pause")
    submit = f"umask 0; exec sbatch --parsable --chdir={work.path} --stage-out=out {script}"
    inherited = "env", "SLURM_ARRAY_JOB_ID=9999", "SLURM_ARRAY_TASK_ID=7"
    job_id = cluster.run(*inherited, "sh", "-c", submit).strip()
    spool = cluster.folder / "spool/slurmfit"
    with work.paused():
        modes = [note.stat().st_mode & 0o777 for note in spool.glob(f"running/{job_id}.*")]
        markers = [json.loads(one.read_text()) for one in spool.glob(f"written/{job_id}.*")]
    assert cluster.finish(job_id) == "COMPLETED"
    assert (modes, [one["job_id"] for one in markers]) == ([0o644], [job_id])
    assert (work.backing / "out/f").stat().st_mode & 0o777 == 0o666
    assert (work.backing / "out/program").stat().st_mode & 0o7777 == 0o2755


def test_a_private_directory_on_an_export_that_squashes_root(cluster, work):
    work.backing.chmod(0o700)
    job_id = work.sbatch(f"{WHERE} out >out/f; findmnt -no OPTIONS out", "--stage-out=out")
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "local\n"}
    assert {"nosuid", "nodev"} <= set(work.output(job_id).split(","))
    assert (work.backing / "out/f").stat().st_uid == cluster.accounts.uids["user1"]
    assert cluster.call("ls", work.path, user="root").returncode


def test_only_directories_below_a_root_are_staged_however_they_are_named(cluster, work):
    (work.backing / "link").symlink_to("/etc")
    job_id = work.sbatch("! findmnt /etc", "--stage-scratch=/etc,link,../../../../etc")
    assert cluster.finish(job_id) == "COMPLETED"
    refusal = "sfit: /etc is not staged: only directories below these may be staged"
    assert work.output(job_id) == f"{refusal}: {cluster.folder}, /run/sandbox\n"


def test_setuid_programs_gain_nothing_where_someone_elses_directory_is_covered(cluster, work):
    shutil.copy("/usr/bin/id", program := cluster.folder / "opt/bin/id-as-root")
    program.chmod(0o4755)
    put(work.backing, {"roots/config": ""})
    jobs = [work.sbatch(SETUID_READER, f"--stage-scratch={name}") for name in ("own", "roots")]
    assert [cluster.finish(job_id) for job_id in jobs] == ["COMPLETED"] * 2
    assert [work.output(job_id) for job_id in jobs] == ["0\n", "64101\n"]


def test_a_user_cannot_take_over_our_processes_that_run_as_them(cluster):
    """They are outside the job's limits. Opening `mem` needs the same rights as ptrace."""
    program = "from slurm_plugins.node.users import become; become(64101, 64101, []); import os"
    program += "; os.execvp('sh', ['sh', '-c', 'echo $$; exec sleep 600'])"
    with cluster.spawn(sys.executable, "-c", program, user="root") as started:
        pid = started.stdout.readline().strip()
        attempt = cluster.call("sh", "-c", f"exec </proc/{pid}/mem")
        rights = cluster.root("grep", "-E", "^(Uid|CapPrm)", f"/proc/{pid}/status").split()
        cluster.run("kill", pid)
    assert "Permission denied" in attempt.stderr
    assert rights == ["Uid:", *["64101"] * 4, "CapPrm:", f"{1 << linux.CAP_WAKE_ALARM:016x}"]


def test_the_mounter_judges_what_it_opens_not_what_it_is_told(cluster, work):
    """As if the user had swapped in a symbolic link after every earlier check."""
    area = "/run/sandbox/local/slurmfit-64101"
    cluster.run("sh", "-c", f"mkdir -p {area}/copy {work.path}/own; ln -s /root {area}/link")
    cluster.run("ln", "-s", "/etc", f"{work.path}/link")
    put(work.backing, {"roots/config": ""})

    def refusal(source, target, is_copy=True, layer=""):
        mount = json.dumps([source, f"{work.path}/{target}", is_copy, False, layer, False])
        return (
            cluster.call(sys.executable, "-c", ASK_ROOT, mount, user="root")
            .stderr.strip()
            .rpartition("\n")[2]
        )

    assert refusal(f"{area}/copy", "own") == ""
    assert "not a copy of yours" in refusal(f"{area}/copy", "own", layer=f"{area}/link")
    assert "/etc is not below a root" in refusal(f"{area}/copy", "link")
    assert "no longer yours" in refusal(f"{area}/copy", "roots")
    assert "not a copy of yours" in refusal(f"{area}/link", "own")
    assert "only at its own path" in refusal("/etc", "own", is_copy=False)


def test_one_users_cached_input_is_never_shown_to_another(cluster, work):
    put(work.backing, {"in/secret": "s"})
    work.give_to_user()
    (work.backing / "in").chmod(0o700)
    assert cluster.finish(work.sbatch("cat in/secret", "--stage-in=in")) == "COMPLETED"
    peek = (
        f"cat {work.path}/in/secret /run/ram/*/cache/*/data/* /run/sandbox/local/*/cache/*/data/*"
    )
    job_id = cluster.sbatch(
        f"--stage-in={work.path}/in", f"--wrap={peek} 2>/dev/null", user="user2"
    )
    assert cluster.finish(job_id) == "FAILED"
    assert cluster.output(job_id) == f"sfit: {work.path}/in is not staged: Permission denied\n"


AS_AN_OLDER_PLUGIN_CALLS_IT = 'shift 2; exec $real mounter batch "$@"'


@pytest.mark.parametrize("program", [None, "exit 1", AS_AN_OLDER_PLUGIN_CALLS_IT])
def test_with_sfit_node_missing_or_broken_the_job_runs_unstaged(cluster, work, program):
    path = cluster.folder / "opt/bin/sfit-node"
    real, options = os.readlink(path), ("--stage-out=out", "--stage-scratch=a b/c")
    path.unlink()
    try:
        if program:
            path.write_text(f"#!/bin/sh\nreal={real}\n{program}\n")
            path.chmod(0o755)
        job_id = work.sbatch(f"srun {WHERE} out >out/f; ls -d 'a b/c'", *options)
        assert cluster.finish(job_id) == "COMPLETED"
    finally:
        path.unlink(missing_ok=True)
        path.symlink_to(real)
    assert "nothing is staged: sfit-node" in work.output(job_id)
    assert ("run sfit install" in work.output(job_id)) == (program == AS_AN_OLDER_PLUGIN_CALLS_IT)
    assert texts(work.backing / "out") == {"f": "shared\n"}


def test_staging_needs_no_service(cluster, work):
    with cluster.stopped("sfit"):
        job_id = work.sbatch(f"{WHERE} out >out/f", "--stage-out=out", "--export=NONE")
        assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "local\n"}


def test_a_size_that_is_none_is_refused_at_once(cluster):
    refused = cluster.call("sbatch", "--stage-room=lots", "--wrap=true")
    assert refused.returncode
    assert "not a size" in refused.stderr
