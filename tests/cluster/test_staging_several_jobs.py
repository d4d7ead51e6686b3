"""Jobs that share a staged directory or follow each other, and steps that share a view."""

import shutil
import sqlite3
import sys
from contextlib import ExitStack
from functools import partial

import pytest

from slurm_plugins.sandbox.files import SITE_FILES
from slurm_plugins.slurm.release import release_in
from tests.cluster.harness import until
from tests.cluster.installing import edited
from tests.cluster.shared_export import NFS, WHERE, Work
from tests.staging.test_several_jobs import INSERT
from tests.staging.trees import put, texts

# As with slurmrestd, the job's environment then says nothing of its dependency.
SETS_DEPENDENCY = """function slurm_job_submit(job)
    if job.name == "site" then job.dependency = job.comment end
end"""


def tasks_end(cluster, job_id, count):
    return [cluster.finish(f"{job_id}_{task}") for task in range(count)]


def one_that_saves_when_stopped(work):
    work.control(bw_mb=1)
    put(work.backing, {"out/checkpoint": "1\n"})
    work.give_to_user()
    save = "yes 2 | head -c 50M >out/new; mv out/new out/checkpoint"
    script = work.script(f"#SBATCH --stage-out=out -Jchain -wn1\ntrap '{save}; exit 1' TERM; pause")
    return f"-D{work.path}", script


def start_one_that_saves_when_stopped(work):
    job_id = work.cluster.sbatch(*one_that_saves_when_stopped(work))
    until(work.gate.exists)
    return job_id


@pytest.mark.skipif(not NFS, reason="needs the guest; run `make test-nfs`")
def test_an_automount_does_not_expire_under_a_staged_job(cluster, work, export):
    """Its log and its working directory are elsewhere, so only we keep the mount in use."""
    out, idle = f"{work.path}/out", Work(cluster, export, "idle")
    script = work.script(f"echo 1 >{out}/f; pause; {WHERE} {out} >>{out}/f")
    job_id = cluster.sbatch(f"--stage-out={out}", "--time=20", script)
    with work.paused():
        cluster.run("ls", idle.path)
        until(lambda: idle.path not in cluster.run("cat", "/proc/mounts"))
        assert work.path in cluster.run("cat", "/proc/mounts")
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"f": "1\nlocal\n"}


def test_an_arrays_tasks_share_a_log_a_database_and_a_claim(cluster, work):
    body = f"""flock out/lock sh -c 'echo row >>out/log'; {sys.executable} -c '{INSERT}'
if mkdir out/claim 2>/dev/null; then echo won >>winners; fi"""
    job_id = work.sbatch(body, "--array=0-5", "--stage-out=out")
    assert tasks_end(cluster, job_id, 6) == ["COMPLETED"] * 6
    rows = sqlite3.connect(work.backing / "out/db").execute("SELECT count(*) FROM t").fetchone()
    found = texts(work.backing)
    assert (found["out/log"], rows, found["winners"]) == ("row\n" * 6, (6,), "won\n")
    assert "the array's tasks would not see each other's files" in work.output(f"{job_id}_3")


@pytest.mark.parametrize(
    "options", [["--stage-out=out/%2a"], ["--stage-out=out", "--stage-separate"]]
)
def test_an_arrays_tasks_may_each_have_a_copy(cluster, work, options):
    body = f"own=out/0$SLURM_ARRAY_TASK_ID; mkdir $own; cd $own; {WHERE} . >f"
    job_id = work.sbatch(body, "--array=0-2", *options)
    assert tasks_end(cluster, job_id, 3) == ["COMPLETED"] * 3
    assert texts(work.backing / "out") == {f"0{task}/f": "local\n" for task in range(3)}


def test_a_job_that_stages_a_stopped_ones_output_resumes_from_its_last_checkpoint(cluster, work):
    first = start_one_that_saves_when_stopped(work)
    cluster.run("scancel", first)
    second = work.sbatch("head -1 out/checkpoint >out/result", "-wn2", "--stage-out=out")
    until(lambda: "waiting for" in texts(work.backing).get(f"slurm-{second}.out", ""))
    work.control(bw_mb=0)
    assert cluster.finish(second) == "COMPLETED"
    assert sorted(found := texts(work.backing / "out")) == ["checkpoint", "result"]
    assert found["result"] == "2\n"


def spawned_in(stack, cluster, *argv, user="user1"):
    stack.callback((process := stack.enter_context(cluster.spawn(*argv, user=user))).kill)
    return process


def waits(cluster):
    return int(cluster.call("pgrep", "-cf", "sfit-node wait").stdout)


def test_sbatch_wait_and_any_singleton_wait_for_the_files_of_a_job_that_is_stopped(cluster, work):
    """Slurm lets them go on while that job is COMPLETING."""

    def singleton(command, *options):
        spawned = spawn(command, "-Q", "-dsingleton", "-Jchain", f"-D{work.path}", *options)
        assert "waiting for the files of a stopped job" in spawned.stderr.readline()
        return spawned

    def rename():
        """So that Slurm starts the next singleton beside the one that is waiting."""
        running = cluster.run("squeue", "-ho%i", "-nchain", "-tRUNNING")
        cluster.run("scontrol", "update", f"JobId={running}", "Name=other")

    read = "sh", "-c", "head -1 out/checkpoint; exit 3"
    with ExitStack() as stack:
        spawn = partial(spawned_in, stack, cluster)
        waiting = spawn("sbatch", "--wait", *one_that_saves_when_stopped(work))
        until(work.gate.exists)
        work.known_as_unsaved(first := cluster.run("squeue", "-ho%i", "-nchain"))
        cluster.run("scancel", first)
        cancelled = [singleton("salloc", *read)]
        cluster.run("scancel", "-nchain", "-tRUNNING")
        cancelled.append(singleton("srun", *read))
        cluster.run("scancel", "-nchain", "-tRUNNING")
        cancelled[-1].wait(60)
        srun = singleton("srun", "-n2", "-wn2", *read)
        rename()
        salloc = singleton("salloc", *read)
        rename()
        batch = work.sbatch("head -1 out/checkpoint >out/result", "-Jchain", "-wn2", "-dsingleton")
        until(lambda: "waiting for" in texts(work.backing).get(f"slurm-{batch}.out", ""))
        early = spawn("srun", "-Q", f"-dafterany:{first}", "-Jearly", f"-D{work.path}", *read)
        pending = until(lambda: cluster.run("squeue", "-ho%i", "-nearly"))
        cluster.run("scontrol", "update", f"JobId={pending}", "Dependency=")  # as a restart may
        assert "waiting for" in early.stderr.readline()
        until(lambda: waits(cluster) == 5)  # sbatch, both sallocs, and the two sruns that are left
        work.control(bw_mb=0)
        assert waiting.communicate(timeout=60) == (f"Submitted batch job {first}\n", "")
        assert (work.backing / "out/checkpoint").stat().st_size == 50 << 20
        assert [(one.stdout.read(), one.wait()) for one in (srun, salloc)] == [
            ("2\n2\n", 3),
            ("2\n", 3),
        ]
        assert [one.stdout.read() for one in (early, *cancelled)] == ["2\n", "", ""]
    assert cluster.finish(batch) == "COMPLETED"
    assert texts(work.backing / "out")["result"] == "2\n"


def hold_up_saving(work, job_id):
    """Stops the agent's saving for as long as a test needs. Returns what lets it go on."""
    cluster = work.cluster
    saver = until(
        lambda: cluster.call("pgrep", "-f", f"node .* salvage job{job_id}[.]").stdout.split()
    )
    cluster.root("kill", "-STOP", *saver)
    work.control(bw_mb=0)
    return partial(cluster.call, "kill", "-CONT", *saver, user="root")


def test_a_job_that_is_submitted_after_a_scancel_finds_the_cancelled_ones_files(
    cluster, work, request
):
    first = start_one_that_saves_when_stopped(work)
    work.known_as_unsaved(first)
    listed = f"cat /run/slurmfit/submit.sock.unsaved/user-{cluster.accounts.uids['user1']}"
    until(lambda: first in cluster.call("sh", "-c", listed, user="root").stdout.split())
    cluster.run("scancel", first)
    request.addfinalizer(go_on := hold_up_saving(work, first))
    second = work.sbatch("head -1 out/checkpoint; rm out/*")
    log = work.backing / f"slurm-{second}.out"
    until(lambda: log.exists() and "waiting for" in log.read_text())
    go_on()
    assert (cluster.finish(first), cluster.finish(second)) == ("CANCELLED", "COMPLETED")
    assert texts(work.backing / "out") == {}


def test_any_late_dependent_waits_for_a_stopped_jobs_files_but_its_node_does_not(
    cluster, work, request
):
    first = start_one_that_saves_when_stopped(work)
    work.known_as_unsaved(first)
    cluster.run("scancel", first)
    request.addfinalizer(go_on := hold_up_saving(work, first))
    beside = cluster.sbatch("-wn1", "--wrap=true")
    assert cluster.finish(beside) == "COMPLETED"
    cluster.root("scontrol", "reconfigure")
    until(lambda: cluster.call("squeue").returncode == 0)  # while it restarts, it loses a SIGTERM
    with cluster.stopped("slurmctld"):
        pass  # it kills its epilog, and runs it again when it starts
    after, read = f"afterany:{first}", "head -1 out/checkpoint"
    with ExitStack() as stack:

        def spawn(command, *options, user="user1"):
            argv = command, "-Q", f"-D{work.path}", *options, "sh", "-c", read
            return spawned_in(stack, cluster, *argv, user=user)

        def update(job_id, dependency=after):
            cluster.run("scontrol", "update", f"JobId={job_id}", f"Dependency={dependency}")
            cluster.run("scontrol", "release", job_id)
            return job_id

        batch = [work.sbatch(read, f"-d{after}"), update(work.sbatch(read, "--hold"))]
        others = [spawn(command, f"-d{after}") for command in ("srun", "salloc")]
        if release_in(cluster.run("sinfo", "--version")) < (26, 5):  # there, the restart did this
            queue = "squeue", "-ho%T %r", "-tPENDING,RUNNING"
            until(lambda: cluster.run(*queue).splitlines() == ["PENDING Dependency"] * 4)
            assert cluster.show(first, "State") == "COMPLETING"
            cluster.root("kill", *cluster.root("pgrep", "-f", "/epilog-slurmctld").split())
        assert cluster.finish(first) == "CANCELLED"

        for command in ("srun", "salloc"):
            others += spawn(command, f"-d{after}", user="user2"), spawn(command, "-H", "-Jheld")
        until(lambda: len(cluster.run("squeue", "-ho%i", "-nheld").split()) == 2)
        for job_id in cluster.run("squeue", "-ho%i", "-nheld").split():
            update(job_id)
        array = work.sbatch(read, "--hold", "--array=0-1")
        cluster.run("scontrol", "update", f"JobId={array}_0", "Comment=x")  # so it has two records
        batch += f"{update(array)}_0", f"{array}_1"
        (cluster.folder / "etc/job_submit.site.lua").write_text(SETS_DEPENDENCY)
        batch.append(work.sbatch(read, "-Jsite", f"--comment={after}"))
        others += (spawn(command, "-Jsite", f"--comment={after}") for command in ("srun", "salloc"))
        unrelated = update(work.sbatch("true", "--hold"), f"afterany:{beside}")
        assert all("waiting for the files" in one.stderr.readline() for one in others)
        logs = [work.backing / f"slurm-{job_id}.out" for job_id in batch]
        until(lambda: all(log.exists() and "waiting for" in log.read_text() for log in logs))
        assert (cluster.finish(unrelated), work.output(unrelated)) == ("COMPLETED", "")
        go_on()
        assert [one.communicate(timeout=60)[0] for one in others] == ["2\n"] * 8
    assert [cluster.finish(job_id) for job_id in batch] == ["COMPLETED"] * 5
    assert [work.output(job_id).splitlines()[-1] for job_id in batch] == ["2"] * 5


def test_srun_and_salloc_look_for_an_update_only_with_staging_and_never_for_a_holder(cluster):
    def callers():
        """The srun has the mark that the hook would give it."""
        (calls := cluster.home / "calls").write_text("")
        calls.chmod(0o666)
        cluster.run("srun", "--delay-boot=0:01", "true")
        cluster.run("salloc", "true")
        cluster.root("salloc", "--no-shell", "--partition=slurmfit", "--mem=99")
        cluster.root("scancel", "--partition=slurmfit")
        return calls.read_text().split()

    etc = cluster.folder / "etc"
    spy = cluster.home / cluster.script("spy", '[ "$1" = wait ] && echo $2 >>${0%spy}calls')
    spy.chmod(0o755)
    shutil.copy(SITE_FILES / "slurmfit.toml", etc / "shipped.toml")
    with edited(etc / "plugstack.conf", "opt/bin/sfit-node", "home/spy"):
        assert callers() == ["srun", "salloc"]
        with edited(etc / "plugstack.conf", "slurmfit.toml", "shipped.toml"):
            assert callers() == []


def test_with_no_service_the_nodes_epilog_keeps_a_stopped_job_completing(cluster, work):
    read = "head -1 out/checkpoint"
    with ExitStack() as stack:
        spawn = partial(spawned_in, stack, cluster)
        waiting = spawn("sbatch", "--wait", *one_that_saves_when_stopped(work))
        until(work.gate.exists)
        first = cluster.run("squeue", "-ho%i", "-nchain")
        second = work.sbatch(f"{read} >out/result", "-wn2", f"-dafterany:{first}")
        stack.enter_context(cluster.stopped("sfit"))
        cluster.run("scancel", first)
        stack.callback(go_on := hold_up_saving(work, first))
        assert [cluster.show(one, "State") for one in (first, second)] == ["COMPLETING", "PENDING"]
        assert cluster.run("srun", "-dsingleton", "-Jother", "-wn2", "echo", "1") == "1"
        options = "-Q", "-dsingleton", "-Jchain", "-wn2", f"-D{work.path}"
        singleton = spawn("srun", *options, "sh", "-c", read)
        assert "waiting for the files" in singleton.stderr.readline()
        until(lambda: waits(cluster) == 2)
        go_on()
        waiting.wait(60)
        assert (work.backing / "out/checkpoint").stat().st_size == 50 << 20
        assert singleton.stdout.read() == "2\n"
        assert cluster.finish(second) == "COMPLETED"
    assert texts(work.backing / "out")["result"] == "2\n"


def test_a_cancelled_job_leaves_what_it_would_have_left_unstaged(cluster, work):
    put(work.backing, {"out/todo/item": "i", "out/done/other": "o"})
    work.give_to_user()
    body = "cd out; touch lock; trap 'rm lock' EXIT; mv todo/item done; sbatch -d1 -V; pause"
    job_id = work.sbatch(body, "--stage-out=out")
    until(work.gate.exists)
    assert (work.backing / "out/lock").exists()
    cluster.run("scancel", job_id)
    until(lambda: texts(work.backing / "out") == {"done/item": "i", "done/other": "o"})


def test_a_cancelled_job_is_explained_as_saved_if_it_made_its_output_itself(cluster, work):
    job_id = work.sbatch("mkdir new; echo 1 >new/f; pause", "--stage-out=new")
    until(work.gate.exists)
    cluster.run("scancel", job_id)
    until(lambda: "after the job ended" in cluster.run("sfit", "explain", job_id))


def test_a_killed_job_that_is_rerun_finds_a_row_for_each_marker(cluster, work):
    body = """exec 3>>out/rows.csv; for n in 1 2 3; do [ ! -e out/$n.done ] || continue
echo $n >&3; touch out/$n.done; [ $n != 2 ] || pause; done"""
    job_id = work.sbatch(body, "--stage-out=out")
    until(work.gate.exists)
    cluster.run("scontrol", "requeue", job_id)
    until(lambda: cluster.show(job_id, "State") == "PENDING")
    cluster.root("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")  # or slurmd refuses it
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out")["rows.csv"] == "1\n2\n3\n"


def test_a_step_may_make_and_move_a_directory_and_the_script_sees_that(cluster, work):
    body = f"""srun sh -c '[ ! -e asm ] && mkdir asm && echo 1 >asm/f'; {WHERE} asm
srun mv asm old; {WHERE} old; cat old/f"""
    job_id = work.sbatch(body, "--stage-out=asm")
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert work.output(job_id).startswith("local\nlocal\n1\n")


def test_its_owner_sees_the_copy_from_outside_with_srun(cluster, work):
    job_id = work.sbatch("exec 3>out/f; echo 1 >&3; pause", "--stage-out=out")
    with work.paused():
        look = "srun", "--overlap", f"--jobid={job_id}", WHERE, f"{work.path}/out"
        assert cluster.run(*look) == "local"
    assert cluster.finish(job_id) == "COMPLETED"


def test_a_job_whose_worker_is_killed_fails_and_its_files_are_saved(cluster, work):
    body = "echo 1 >out/f; pkill -9 -u $UID -xf 'sfit-node worker'; mkdir out/d; echo 2 >out/d/f"
    job_id = work.sbatch(body, "--stage-out=out")
    assert cluster.finish(job_id) == "FAILED"
    until(lambda: texts(work.backing / "out") == {"f": "1\n", "d/f": "2\n"})


def test_srun_may_work_and_write_its_output_in_a_folder_that_the_job_made(cluster, work):
    body = f"mkdir out/a out/b; srun -D out/a sh -c '{WHERE} . >f'; srun -o out/b/%t echo 1"
    job_id = work.sbatch(body, "--stage-out=out")
    assert cluster.finish(job_id) == "COMPLETED"
    assert texts(work.backing / "out") == {"a/f": "local\n", "b/0": "1\n"}
    assert "chdir" not in work.output(job_id)
