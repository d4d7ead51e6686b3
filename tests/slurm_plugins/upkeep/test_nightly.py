"""sfit upkeep on a machine with no Slurm, so that its sync always fails."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from predictor import History, Models, Settings, train
from predictor.store import model_files
from slurm_plugins.upkeep import backups, last_run
from slurm_plugins.upkeep.state_folder import turn
from tests.predictor.workloads import pipeline

SFIT = Path(sys.executable).with_name("sfit")
# Kills the process just before it would rename a file or a folder for the Nth time.
DYING = """
import os, sys
from slurm_plugins.cli.main import main
left = int(sys.argv.pop(1))
def hook(event, _):
    global left
    left -= event == "os.rename"
    if event == "os.rename" and not left:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
sys.exit(main())
"""


@pytest.fixture
def state(tmp_path):
    (tmp_path / "c.toml").write_text(
        f"keep_jobs_days = 0\nkeep_scripts_days = 0\nbackup_dir = '{tmp_path}/backups'"
    )
    with History(tmp_path / "state") as history:
        history.add(pipeline(15))
    return tmp_path / "state"


def upkeep(state, program=(SFIT,)):
    argv = [*program, "--config", state.parent / "c.toml", "--state", state, "upkeep"]
    return subprocess.run(argv, capture_output=True, text=True, env={"PATH": "/nowhere"})


def test_a_step_that_fails_is_one_line_and_stops_no_other(state):
    night = upkeep(state)
    assert night.returncode == 1
    assert night.stderr.startswith("sfit: sync failed: cannot run ")
    assert night.stderr.count("\n") == 1
    assert "train: Model 1 is in use" in night.stdout
    assert [step.failed for step in last_run(state).steps] == [True, False, False, False]


def test_a_new_site_is_not_told_each_night_that_training_failed(tmp_path):
    (tmp_path / "c.toml").touch()
    assert "train: skipped: training needs 10" in upkeep(tmp_path / "new").stdout


def test_a_second_run_stands_down(state):
    with turn(state, "upkeep"):
        night = upkeep(state)
    assert (night.returncode, night.stdout) == (0, "")
    assert "another upkeep is running" in night.stderr
    assert Models(state).current() == 0


def test_a_run_that_is_killed_at_any_point_of_no_return_does_no_harm(state):
    train(state, Settings())
    models, renames = Models(state), 1
    while upkeep(state, (sys.executable, "-c", DYING, str(renames))).returncode == -signal.SIGKILL:
        assert model_files.read(models.folder(models.current()))
        assert all(map(backups.check, state.parent.glob("backups/slurmfit-*")))
        renames += 1
    assert renames > 4
    assert [step.failed for step in last_run(state).steps[1:]] == [False] * 3
    assert models.current() == models.trainings()[-1].version
    assert not [*state.glob("models/draft"), *state.parent.glob("backups/.*")]
