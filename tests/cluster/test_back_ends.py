"""The contract of both back ends, and what a broken pyslurm may cost."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest

from slurm_plugins.slurm.queue import REQUEUE_HOLD_REASON
from slurm_plugins.slurm.release import release_in
from tests.cluster.harness import ASKED_MB, FLOOR_MB, until
from tests.cluster.reruns import CONSENT

KILLS = True
MEM = f"--mem={ASKED_MB}"
ASKER = Path(__file__).with_name("ask_back_end.py")
# Longer than the 64 characters at which Slurm abridges a list of tasks.
SCATTERED = ",".join(str(number**2) for number in range(2, 30))
ODD_NAME = "a|b\n2|é"
ODD_SCRIPT = f"#!/bin/sh\nhog 50 2\nexit 3\nBatch Script for 1\n{'-' * 80}\nno newline at the end"


def release_of(cluster):
    return release_in(cluster.root("sacct", "--version"))


def call(cluster, back_end, *question, **variables):
    exports = [f"{name}={value}" for name, value in variables.items()]
    done = cluster.call("env", *exports, sys.executable, ASKER, back_end, *question, user="slurm")
    assert done.returncode == 0, done.stderr
    return {**json.loads(done.stdout), "log": done.stderr}


@pytest.fixture(params=["commands", "pyslurm"])
def ask(request, cluster):
    """Also checks who answered, and that pyslurm's answer is the commands' in every field."""
    if request.param == "pyslurm":
        found = next(iter(metadata.distributions(name="pyslurm")), None)
        if not found or release_in(found.version) != release_of(cluster):
            pytest.skip("needs a pyslurm for this Slurm")

    def ask(*question, passed_on=False):
        reply = call(cluster, request.param, *question)
        assert bool(reply["ran"]) == (passed_on or request.param == "commands"), reply["log"]
        if request.param == "pyslurm":
            assert "not pyslurm" not in reply["log"]
            assert reply["answer"] == call(cluster, "commands", *question)["answer"]
        return reply["answer"]

    return ask


@pytest.fixture(scope="module")
def ids(cluster):
    """Jobs of every kind, which no longer change."""
    (cluster.home / "odd.sh").write_text(ODD_SCRIPT)
    (cluster.home / "latin.sh").write_bytes(b"#!/bin/sh\n# caf\xe9\n")
    again = cluster.script("again.sh", 'hog 60 2; [ "$SLURM_RESTART_COUNT" ] || sleep 600')
    ids = {
        "requeued": cluster.sbatch(MEM, again),
        "odd": cluster.sbatch(MEM, "--time=7", "--job-name", ODD_NAME, "odd.sh", "two words"),
        "latin": cluster.sbatch(MEM, "--job-name", b"caf\xe9", "latin.sh"),
        "steps": cluster.sbatch("--mem-per-cpu=300", "-N2", "-n4", "--wrap=srun hog 100 6"),
        "killed": cluster.sbatch("--mem=100", "--no-requeue", "--wrap=exec hog 300 30"),
        "array": cluster.sbatch(MEM, "--array=0-1", cluster.script("tasks.sh", "hog 40 2")),
        "gpu": cluster.sbatch(MEM, "--gres=gpu:2", "--wrap=:"),
        "het": cluster.sbatch("--mem=200", ":", "--mem=300", "--wrap=:"),
        "cancelled": cluster.sbatch("--hold", MEM, "--wrap=:"),
        "running": cluster.sbatch(MEM, "--wrap=sleep 3000"),
        "later": cluster.sbatch("--begin=now+1day", "--mem-per-cpu=700", "--wrap=:", user="user2"),
        "waiting": cluster.sbatch("--hold", MEM, f"--array={SCATTERED}%2", "--wrap=:"),
        "held": cluster.sbatch(MEM, "--wrap=sleep 3000"),
    }
    with cluster.stopped("sfit"):
        ids["not ours"] = cluster.sbatch("--hold", MEM, "--wrap=:")
    cluster.run("scancel", ids["cancelled"])
    for name in ("odd", "latin", "steps", "killed", "gpu"):
        cluster.attempts(ids[name])
    cluster.root("scontrol", "requeuehold", f"{ids['requeued']},{ids['held']}")
    until(lambda: "COMPLETING" not in cluster.root("squeue", "-ho", "%T"))
    cluster.root("scontrol", "update", f"JobId={ids['requeued']}", "StartTime=now+2")
    cluster.root("scontrol", "release", ids["requeued"])
    until(lambda: cluster.attempts(ids["requeued"]) == ["REQUEUED", "COMPLETED"])
    until(lambda: sum(job["job_id"] == ids["requeued"] for job in cluster.history()) == 2)
    return ids


def pick(record, *keys):
    return tuple(record[key] for key in keys)


def test_the_queue_holds_our_jobs_with_the_most_urgent_first(ask, ids):
    jobs = {job["job_id"]: job for job in ask("queue")}
    assert ids["not ours"] not in jobs
    assert {f"{ids['array']}_0", f"{ids['array']}_1"} <= set(jobs)
    waiting = f"{ids['waiting']}_[{SCATTERED}]"
    assert list(jobs).index(ids["later"]) < list(jobs).index(waiting)
    assert pick(jobs[waiting], "state", "reason") == ("PENDING", "JobHeldUser")
    assert pick(jobs[ids["later"]], "uid", "reason", "memory_mb") == (64102, "BeginTime", 700)
    assert pick(jobs[ids["running"]], "state", "may_requeue") == ("RUNNING", True)
    assert pick(jobs[ids["odd"]], "state", "exit_statuses") == ("FAILED", [3 << 8, 0])
    assert pick(jobs[ids["killed"]], "may_requeue", "exit_statuses") == (False, [9, 0])
    held = jobs[ids["held"]]
    assert (held["restarts"], held["reason"].replace("_", " ")) == (1, REQUEUE_HOLD_REASON)


def test_pending_jobs_are_listed_alone(ask, ids):
    pending = {job["job_id"].partition("_")[0] for job in ask("queue", "", "PENDING")}
    assert pending - {ids["held"]} == {ids["later"], ids["waiting"]}


def test_one_job_is_looked_up_in_the_queue(ask, ids):
    (job,) = ask("queue", ids["running"])
    assert pick(job, "job_id", "memory_mb") == (ids["running"], ASKED_MB)
    assert ask("queue", "99999") == []
    assert len(ask("queue", ids["array"], passed_on=True)) == 2


def test_an_attempt_has_all_that_was_submitted(ask, ids, cluster):
    (attempt,) = ask("attempts", ids["odd"])
    job = attempt["job"]
    assert pick(job, "user", "account", "partition", "name") == ("user1", "lab", "main", ODD_NAME)
    assert pick(job, "state", "req_mem_mb", "time_limit_s") == ("FAILED", ASKED_MB, 420)
    assert pick(job, "workdir", "arguments") == (str(cluster.home), "two words")
    assert job["submit"] <= job["start"] < job["end"]
    assert attempt["admin_comment"].startswith("sfit1:")
    assert attempt["settled"]


def test_steps_give_the_peak_and_show_a_kill(ask, ids):
    (steps,), (killed,) = ask("attempts", ids["steps"]), ask("attempts", ids["killed"])
    assert 300 <= steps["job"]["peak_mem_mb"] <= 360
    assert pick(steps, "mem_per_cpu", "alloc_cpus") == (True, 4)
    assert (steps["job"]["out_of_memory"], killed["job"]["out_of_memory"]) == (False, True)


@pytest.mark.parametrize(
    ("name", "suffix", "states"),
    [
        ("requeued", "", ["REQUEUED", "COMPLETED"]),
        ("held", "", ["REQUEUED", "PENDING"]),
        ("array", "_0", ["COMPLETED"]),
        ("array", "_1", ["COMPLETED"]),
        ("cancelled", "", ["CANCELLED"]),
        ("running", "", ["RUNNING"]),
        ("running", "999", []),
    ],
)
def test_every_attempt_is_there_oldest_first(ask, ids, name, suffix, states):
    found = [pick(a["job"], "job_id", "state") for a in ask("attempts", ids[name] + suffix)]
    assert found == [(ids[name] + suffix, state) for state in states]


def test_what_pyslurm_cannot_show_comes_from_sacct(ask, ids):
    def column(name, key):
        return [attempt["job"][key] for attempt in ask("attempts", ids[name], passed_on=True)]

    assert column("gpu", "gpus") == [2]
    assert column("het", "job_id") == [f"{ids['het']}+0", f"{ids['het']}+1"]
    assert sorted(column("array", "job_id")) == [f"{ids['array']}_0", f"{ids['array']}_1"]


def test_scripts_are_as_they_were_submitted(ask, ids, cluster):
    tasks = [f"{ids['array']}_0", f"{ids['array']}_1"]
    shared = dict.fromkeys(tasks, (cluster.home / "tasks.sh").read_text())
    assert dict(ask("scripts", ids["odd"], *tasks)) == {ids["odd"]: ODD_SCRIPT, **shared}
    again = [ids["requeued"], (cluster.home / "again.sh").read_text()]
    assert ask("scripts", ids["requeued"], passed_on=True) == [again, again]


def test_text_need_not_be_utf8(ask, ids, cluster):
    """A database whose tables are UTF-8 has put `?` for the byte, and then pyslurm can show it."""
    is_kept = cluster.root("sacct", "-nXPo", "JobName", "-j", ids["latin"]) != "caf?"
    word = "caf\\xe9" if is_kept else "caf?"
    (attempt,) = ask("attempts", ids["latin"], passed_on=is_kept)
    assert attempt["job"]["name"] == word
    ((_, script),) = ask("scripts", ids["latin"], passed_on=is_kept)
    assert script == f"#!/bin/sh\n# {word}\n"


FITS = "__version__ = '{}.{}.0'\n"
BROKEN = {
    "does not import": ("raise ImportError('no libslurmfull.so')", "no libslurmfull.so"),
    "exits as it loads": ("import os; os._exit(1)", "died"),
    "is for another release": ("__version__ = '21.8.1'", "it is 21.8.1, and Slurm is"),
    "has another interface": (FITS, "AttributeError"),
    "crashes": (FITS + "def __getattr__(_): import os; os.kill(os.getpid(), 11)", "died"),
}


def stand_in(cluster, folder, source):
    package = cluster.home / folder / "pyslurm"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(source.format(*release_of(cluster)))
    (package / "settings.py").touch()
    return cluster.home / folder


@pytest.mark.parametrize("fault", BROKEN)
def test_the_commands_answer_for_a_pyslurm_that(cluster, ids, fault):
    source, cause = BROKEN[fault]
    folder = stand_in(cluster, fault, source)
    reply = call(cluster, "pyslurm", "queue", ids["running"], PYTHONPATH=folder)
    assert [job["state"] for job in reply["answer"]] == ["RUNNING"]
    assert cause in reply["log"].splitlines()[-1]


def test_jobs_are_sized_and_rescued_while_pyslurm_hangs(cluster):
    """It hangs in C, and keeps the interpreter's lock, as the real one does."""
    hang = "def __getattr__(_): import ctypes; ctypes.PyDLL(None).sleep(3000)"
    folder = stand_in(cluster, "hangs", FITS + hang)
    with cluster.stopped("sfit"):
        script = f"echo $$ >/run/pids/hung.pid; PYTHONPATH={folder} exec sfit serve"
        service = cluster.spawn("sh", "-c", script, user="slurm")
        try:
            until(lambda: cluster.call("pgrep", "-f", "via_pyslurm.child").returncode == 0)
            cluster.teach([MEM, cluster.script("grows.sh", CONSENT + "hog ${MB:-20} 2")])
            job_id = cluster.sbatch("--hold", MEM, "grows.sh", MB=400)
            assert cluster.memory(job_id) == FLOOR_MB
            cluster.run("scontrol", "release", job_id)
            assert cluster.finish(job_id) == "COMPLETED"
            until(lambda: cluster.call("pgrep", "-f", "via_pyslurm.child").returncode == 1)
        finally:
            cluster.stop("hung")
    assert service.communicate()[1].count("not pyslurm: it gave no answer") == 1


def test_only_a_question_to_slurm_loads_pyslurm(cluster):
    loaded = cluster.home / "loaded"
    folder = stand_in(cluster, "watched", f"open('{loaded}', 'w')")
    for command in ("sfit", "sfit-node"):
        cluster.run("env", f"PYTHONPATH={folder}", command, "--help")
    assert not loaded.exists()
    swept = cluster.call("env", f"PYTHONPATH={folder}", "sfit", "sweep", user="slurm")
    assert loaded.exists()
    assert (swept.returncode, swept.stderr) == (0, "")  # cron would mail it
