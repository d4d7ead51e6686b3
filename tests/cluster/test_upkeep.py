"""The nightly work, beside a running service."""

import json
import re
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from predictor import History
from slurm_plugins.config import Config
from slurm_plugins.sandbox.files import ROOT, SITE_FILES
from slurm_plugins.sandbox.invented_past import invented_jobs
from slurm_plugins.upkeep import last_run
from tests.cluster.harness import ASKED_MB, FLOOR_MB, until

MEM = f"--mem={ASKED_MB}"


@pytest.fixture(scope="module")
def state(cluster):
    with History(cluster.folder / "slurmfit") as history:
        history.add(invented_jobs(40, ["user1"], int(time.time())))
    return cluster.folder / "slurmfit"


def sfit(cluster, *arguments):
    return json.loads(cluster.run("sfit", *arguments, "--json", user="slurm"))


def decided(state):
    with closing(sqlite3.connect(state / "decisions.db")) as database:
        return {row[0] for row in database.execute("SELECT id FROM decisions")}


def decision_id(cluster, job_id):
    return re.search("id=(\\w+)", cluster.show(job_id, "admin_comment"))[1]


def training_jobs(cluster):
    rows = cluster.root("squeue", "-h", "-o", "%i %j").splitlines()
    return [row.split()[0] for row in rows if "sfit-train" in row]


def test_the_cron_line_trains_and_backs_up_in_silence_and_respects_a_rollback(cluster, state):
    (line,) = re.findall(
        r"(?m)^\d+ \d+ \* \* \* +slurm +(.*)", (SITE_FILES / "slurmfit.cron").read_text()
    )
    cluster.root("install", "-d", "-o", "slurm", f"{ROOT}/backups")
    cluster.configure(backup_dir=f"{ROOT}/backups", keep_backups=1)
    night = cluster.call("sh", "-c", line, user="slurm")
    assert (night.returncode, night.stdout, night.stderr) == (0, "", "")
    until(lambda: "using model 1" in (cluster.folder / "log/sfit.out").read_text())
    assert [step.failed for step in last_run(state).steps] == [False] * 4
    sfit(cluster, "model", "rollback", "0")
    assert "paused" in sfit(cluster, "upkeep")[2]["outcome"]
    assert [model["in_use"] for model in sfit(cluster, "model", "list")] == [False]
    assert sfit(cluster, "model", "resume") == {"was_held": True}
    (backup,) = (cluster.folder / "backups").iterdir()
    assert {"decisions.db", "slurmfit.toml"} < set(
        sfit(cluster, "restore", "--check", backup)["files"]
    )


def test_training_in_a_job_clears_up_after_a_killed_run(cluster, state):
    script = "sfit train --sbatch -- --hold & echo $!; wait"
    with cluster.spawn("sh", "-c", script, user="slurm") as waiting:
        pid = waiting.stdout.readline().strip()
        (held,) = until(lambda: training_jobs(cluster))
        assert "another training is running" in cluster.call("sfit", "train", user="slurm").stderr
        cluster.root("kill", "-KILL", pid)
    trained = sfit(cluster, "train", "--sbatch")
    assert trained["in_use"]
    assert cluster.finish(held) == "CANCELLED"
    assert cluster.attempts(str(int(held) + 1)) == ["COMPLETED"]
    log = cluster.folder / "log/sfit.out"
    until(lambda: f"using model {trained['version']}" in log.read_text())
    assert not list(state.glob("sfit-train-*"))


def test_a_training_job_that_fails_says_why_and_changes_nothing(cluster, state):
    before = sfit(cluster, "model", "list")
    cluster.configure(train_sfit="/no/sfit")
    failed = cluster.call("sfit", "train", "--sbatch", user="slurm")
    assert failed.returncode == 2
    assert re.fullmatch(
        r"sfit: training job \d+ ended FAILED: .*/no/sfit: not found\n", failed.stderr
    )
    cluster.configure(train_dir=str(cluster.home))
    assert (
        "other users can change it"
        in cluster.call("sfit", "train", "--sbatch", user="slurm").stderr
    )
    assert sfit(cluster, "model", "list") == before


def test_a_forgotten_user_stays_forgotten_and_their_waiting_job_is_still_served(cluster, state):
    script = cluster.script("private.sh", "hog 20 1.5")
    cluster.teach((MEM, script))
    waiting = cluster.sbatch("--hold", MEM, script)
    assert cluster.memory(waiting) == FLOOR_MB
    until(lambda: decision_id(cluster, waiting) in decided(state))
    assert sfit(cluster, "forget", "user1")["jobs"] == 43
    sfit(cluster, "model", "rollback", "0")
    until(lambda: "has 0 of the 3" in cluster.predict(MEM, script)["why"])
    assert cluster.explain(waiting)["asked_mb"] == ASKED_MB
    sfit(cluster, "sync", "--since=2020-01-01")
    assert "user1" not in {job["user"] for job in cluster.history()}


def test_decisions_go_only_once_their_jobs_have_left_the_queue(cluster, state):
    waiting = cluster.sbatch("--hold", "--wrap=echo waits", user="user2")
    until(lambda: decision_id(cluster, waiting) in decided(state))
    before = decided(state)
    cluster.call("sbatch", "--test-only", "--wrap=echo private", user="user2")
    (never_queued,) = until(lambda: decided(state) - before)
    days = Config().keep_jobs_days + 1
    prune = f"""import time, pathlib; from slurm_plugins.config import Config
from slurm_plugins.upkeep.prune import prune
prune(pathlib.Path("{ROOT}/slurmfit"), Config(), int(time.time()) + {days} * 86400)"""
    assert b"echo private" in b"".join(map(Path.read_bytes, state.glob("decisions.db*")))
    assert (
        "queue cannot be read"
        in cluster.call("env", "PATH=", sys.executable, "-c", prune, user="root").stderr
    )
    assert never_queued in decided(state)
    cluster.root(sys.executable, "-c", prune)
    assert never_queued not in decided(state)
    assert decision_id(cluster, waiting) in decided(state)
    stored = b"".join(map(Path.read_bytes, state.glob("decisions.db*")))
    assert b"echo waits" in stored
    assert b"echo private" not in stored


def test_a_restored_service_sizes_as_it_did(cluster, state):
    script = cluster.script("kept.sh", "hog 20 1.5")
    cluster.teach((MEM, script))
    backup = sfit(cluster, "backup")["backup"]
    assert "stop the service" in cluster.call("sfit", "restore", backup, user="root").stderr
    with cluster.stopped("sfit", "KILL"):
        for path in state.glob("*.db*"):
            path.write_text("lost")
        cluster.root("sfit", "restore", backup)
        assert len(cluster.history()) >= 3
    until(lambda: cluster.memory(cluster.sbatch("--hold", MEM, script)) == FLOOR_MB)
