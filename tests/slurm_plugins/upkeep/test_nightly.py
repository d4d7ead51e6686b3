"""sfit upkeep on a machine with no Slurm, so that its sync always fails."""

import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from predictor import History, Models, Settings, train
from predictor.store import model_files
from slurm_plugins.upkeep import backups, last_run
from slurm_plugins.upkeep.state_folder import work_lock
from tests.predictor.workloads import pipeline

SFIT = Path(sys.executable).with_name("sfit")
# For each number N that it reads, runs sfit and kills it just before its Nth rename. Prints each
# run's exit status. The runs are forked, so that the libraries are imported only once.
KILLING = """
import os, sys
import lightgbm, slurm_plugins.upkeep.nightly
from slurm_plugins.cli.main import main
def hook(event, _):
    global left
    left -= event == "os.rename"
    if event == "os.rename" and not left:
        os.kill(os.getpid(), 9)
for left in map(int, sys.stdin):
    if not os.fork():
        os.dup2(2, 1)
        sys.addaudithook(hook)
        sys.exit(main())
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
NO_SLURM = {"PATH": "/nowhere"}

pytestmark = pytest.mark.slow


@pytest.fixture
def state(tmp_path):
    (tmp_path / "c.toml").write_text(
        f"keep_jobs_days = 0\nkeep_scripts_days = 0\nbackup_dir = '{tmp_path}/backups'"
    )
    with History(tmp_path / "state") as history:
        history.add(pipeline(15))
    return tmp_path / "state"


def arguments(state):
    return ["--config", state.parent / "c.toml", "--state", state, "upkeep"]


def upkeep(state):
    return subprocess.run([SFIT, *arguments(state)], capture_output=True, text=True, env=NO_SLURM)


def test_a_step_that_fails_is_one_line_and_stops_no_other(state):
    night = upkeep(state)
    assert night.returncode == 1
    assert night.stderr.startswith("sfit: sync failed: cannot run ")
    assert night.stderr.count("\n") == 1
    assert "train: Model 1 is in use" in night.stdout
    assert [step.failed for step in last_run(state).steps] == [True, False, False, False]


def test_a_new_site_is_not_told_each_night_that_training_failed(tmp_path):
    (tmp_path / "c.toml").touch()
    assert "train: skipped: training needs 1 completed" in upkeep(tmp_path / "new").stdout


def test_a_second_run_stands_down(state):
    with work_lock(state, "upkeep"):
        night = upkeep(state)
    assert (night.returncode, night.stdout) == (0, "")
    assert "another upkeep is running" in night.stderr
    assert Models(state).current() == 0


def test_a_run_that_is_killed_at_any_point_of_no_return_does_no_harm(state):
    train(state, Settings())
    models, argv = Models(state), [sys.executable, "-c", KILLING, *arguments(state)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, env=NO_SLURM, **pipes) as runs:
        for renames in count(1):
            print(renames, file=runs.stdin, flush=True)
            if int(runs.stdout.readline()) != -signal.SIGKILL:
                break
            assert model_files.read(models.folder(models.current()))
            assert all(map(backups.check, state.parent.glob("backups/slurmfit-*")))
    assert renames > 4
    assert [step.failed for step in last_run(state).steps[1:]] == [False] * 3
    assert models.current() == models.trainings()[-1].version
    assert not [*state.glob("models/draft"), *state.parent.glob("backups/.*")]
