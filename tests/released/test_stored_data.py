"""All that release 0.1.0 stored is still read whole. Each test works on its own copy."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from predictor import History, Job, Predictor
from predictor.store.history import HISTORY
from predictor.store.sqlite import Database
from slurm_plugins.config import load_config
from slurm_plugins.controller.explanation import describe
from slurm_plugins.controller.learner import _synced_until
from slurm_plugins.sandbox.invented_past import script_for
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.slurm.token import Token
from slurm_plugins.store.decisions import DECISIONS, DecisionStore
from slurm_plugins.store.overrides import OVERRIDES, OverrideStore
from slurm_plugins.store.peak_reports import PEAKS, PeakReports
from slurm_plugins.store.staging_reports import STAGING, StagingReports
from slurm_plugins.upkeep.last_upkeep import last_run
from staging import linux
from tests.released.archive import unpack
from tests.staging.trees import texts

SFIT = Path(sys.executable).with_name("sfit")
MADE_AT = 1798557600


@pytest.fixture
def released(tmp_path):
    return unpack(tmp_path)


@pytest.fixture(params=["as it was left", "once the service has opened it"])
def state(released, request):
    """After an upgrade, a command may run before the new service has migrated anything."""
    folder = released / "state"
    if request.param != "as it was left":
        History(folder).close()
        for store in (DecisionStore, PeakReports, StagingReports):
            store(folder, create=True)
    return folder


def sfit(state, *argv):
    places = "--config", state.parent / "slurmfit.toml", "--state", state
    env = os.environ | {"TZ": "UTC"}
    done = subprocess.run([SFIT, *places, *argv, "--json"], capture_output=True, text=True, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def said(state, name):
    return json.loads((state.parent / "said" / name).read_text())


def without_new_keys(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_keys(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_keys, now, then))
    return now


def assert_nothing_is_lost(now, then):
    assert without_new_keys(now, then) == then


def test_history_has_every_field_of_every_job(state):
    jobs = sfit(state, "history")
    assert len(jobs) == 341
    rescued = [job for job in jobs if job["job_id"] == "32"]
    assert [(job["state"], job["given_mem_mb"], job["peak_mem_mb"]) for job in rescued] == [
        ("REQUEUED", 256, 400.4),
        ("COMPLETED", None, 400.4),
    ]
    lines = (state.parent / "said/history.jsonl").read_text().splitlines()
    assert_nothing_is_lost(jobs, list(map(json.loads, lines)))


def test_the_report_has_the_same_figures(state):
    (report,) = sfit(state, "report", "--since=2026-12-01", "--until=2026-12-31")
    counts = [report["total"][key] for key in ("jobs", "cut", "rescued", "gpu_moved", "staged")]
    assert counts == [338, 7, 3, 2, 1]
    assert_nothing_is_lost(report, said(state, "report.json"))


def test_each_decision_keeps_its_sizes_reason_and_explanation(state):
    then, decisions, overrides = (
        said(state, "decisions.json"),
        DecisionStore(state),
        OverrideStore(state),
    )
    now = {key: describe(decisions.decision(key), overrides, True) for key in then}
    assert len({decision["reason"] for decision in now.values()} - {None}) == 21
    assert now["1a2c261511e27c015"]["reason"] == "step_memory"
    assert "srun refuses a step larger than its job" in now["1a2c261511e27c015"]["why"]
    assert_nothing_is_lost(json.loads(json.dumps(now)), then)
    assert "srun --mem=900 hog" in decisions.decision("1a2c261511e27c015").job.script
    changes = decisions.changes("1a2c26165c2007511")
    assert [(one.job_id, one.kind, one.size_mb) for one in changes] == [
        ("31", "resized", 600),
        ("31", "resized", 1000),
    ]


def test_overrides_and_their_log_are_kept(state):
    (listed,) = sfit(state, "override", "list")
    assert len(listed) == 11
    assert_nothing_is_lost(listed, said(state, "overrides.json"))
    (log,) = sfit(state, "override", "log", "--last=100")
    assert_nothing_is_lost(log, said(state, "override-log.json"))


def test_what_nodes_reported_is_kept(state):
    (peak,) = PeakReports(state).of(35, "user1", 1798557508, 1798557512)
    assert (peak.node, peak.source, peak.peak_mb) == ("n1", "proc", 400.2)
    (staged,) = StagingReports(state).of("user1", "10", 0, 10)
    assert [staged[key] for key in ("path", "bytes_out", "saved_by")] == [
        "/tmp/lab/home/out",
        2**20,
        "job",
    ]


def test_the_model_still_sizes_a_script_that_it_has_not_seen(released):
    state = released / "state"
    assert_nothing_is_lost(sfit(state, "model", "list"), [said(state, "models.json")])
    script = script_for("assemble the genome from its overlap graph", "novel")
    names = {"user": "ann", "account": "lab", "partition": "main", "name": "job.sh"}
    job = Job(**names, script=script, cpus=1, nodes=1, gpus=0, req_mem_mb=8000, submit=MADE_AT)
    predictor = Predictor(state, load_config(released / "slurmfit.toml").sizing)
    try:
        estimate = predictor.size(job, MADE_AT)
    finally:
        predictor.close()
    assert (estimate.source, estimate.expected_mb) == ("model", pytest.approx(907.27, rel=0.01))


def test_settings_and_the_notes_of_sync_upkeep_and_install_are_read(released):
    config = load_config(released / "slurmfit.toml")
    assert (config.mode, config.pause_after_rescues, config.gpus.rewrite) == ("enforce", 50, True)
    assert _synced_until(released / "state/sync.json", MADE_AT) == 1798557526
    steps = last_run(released / "state").steps
    assert [step.name for step in steps if not step.failed] == ["sync", "prune", "train", "backup"]
    assert steps[0].outcome == "0 new, 341 in all"
    stored = json.loads((released / "controller/installed.json").read_text())
    assert "JobFileAppend=1" in stored["lines"]
    assert_nothing_is_lost(asdict(Manifest.read(released / "controller")), stored)


def test_tokens_mean_the_same_and_are_written_back_unchanged(released):
    comments = json.loads((released / "tokens.json").read_text())
    tokens = {name: Token.find(f"a note {text}") for name, text in comments.items()}
    assert {name: str(token) for name, token in tokens.items()} == comments
    assert {name: (t.state, t.per, t.asked_mb, t.given_mb) for name, t in tokens.items()} == {
        "left": ("left", "node", 0, 0),
        "open": ("open", "node", 1000, 1000),
        "cut": ("cut", "node", 1000, 256),
        "per_cpu": ("cut", "cpu", 1000, 256),
        "raised": ("raised", "node", 1000, 2048),
        "oom": ("oom", "node", 1000, 256),
        "rescued": ("rescued", "node", 1000, 256),
        "moved": ("cut", "node", 1000, 256),
        "gpu_rescued": ("rescued", "node", 1000, 256),
    }
    assert not any(token.grows for token in tokens.values())
    move = tokens["moved"].move
    assert move.fields == (("node", "gres:gpu:a100_80gb:1", "gres:gpu:1"),)
    assert (move.way, move.minutes, move.stretched) == ("nodes", 100, 125)
    assert (tokens["gpu_rescued"].cause, tokens["gpu_rescued"].restarts) == ("gpu", 1)


def test_the_unsaved_files_of_a_killed_staged_run_are_recovered(released):
    tier, out = released / "staging/tier", released / "staging/out"
    area = (tier / "slurmfit-0").rename(tier / f"slurmfit-{os.geteuid()}")
    (header,) = area.glob("runs/*/header.json")
    # A journal names its machine's directory, file system and boot. These become this machine's.
    here = {"shared": str(out), "inode": out.stat().st_ino, "file_system": 0}
    header.write_text(json.dumps(json.loads(header.read_text()) | here | {"boot": linux.boot_id()}))
    subprocess.run([SFIT, "stage", "recover", "--tier", tier], check=True)
    assert texts(out) == {
        "notes.txt": "second draft\n",
        "results/loss.txt": "step 41: 0.93\n",
        "kept.txt": "same\n",
        "gone.txt": "old\n",  # a killed job's deletions are not trusted
    }
    assert not any((area / "runs").iterdir())


@pytest.mark.parametrize("schema", [HISTORY, DECISIONS, OVERRIDES, PEAKS, STAGING])
def test_a_migrated_database_has_the_tables_of_a_new_one(released, tmp_path, schema):
    def layout(folder):
        database = Database(folder, schema)
        return {
            name: database.query(f"PRAGMA {kind}_info({name})")
            for kind, name in database.query("SELECT type, name FROM sqlite_master")
        }

    assert layout(released / "state") == layout(tmp_path / "new")
