"""What sfit says to someone who has mistyped a name, or may not run a command."""

import os
import time
from unittest import mock

import pytest

from predictor import History
from slurm_plugins.cli.explain import decision_lines
from slurm_plugins.cli.options import CommandLine

LEFT = {"action": "left", "mode": "enforce", "why": "because"}
LEFT_TEXT = "Given:   what it asked for\nWhy:     because\n"


@pytest.fixture(autouse=True)
def no_slurm_or_service(monkeypatch, tmp_path):
    monkeypatch.setattr("slurm_plugins.slurm.queue.jobs", list)
    monkeypatch.setattr("slurm_plugins.api.ask", mock.Mock())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    History(tmp_path / "state").close()


@pytest.mark.parametrize(
    "line",
    [
        "history --user",
        "history --json --user",
        "report --user",
        "forget",
        "override add --exempt --reason r --user",
    ],
)
def test_a_user_that_this_host_does_not_know_gets_a_warning(sfit, line):
    mistyped, known = (sfit(*line.split(), user) for user in ("rooot", "root"))
    assert mistyped.stderr == "sfit: this host has no user 'rooot'; check the spelling\n"
    assert (mistyped.returncode, known.returncode, known.stderr) == (0, 0, "")


@pytest.mark.parametrize("user", ["lab-*", "4711"])
def test_a_pattern_or_a_uid_is_not_a_mistyped_user(sfit, user):
    done = sfit("override", "add", "--exempt", "--reason=r", "--user", user)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("state", ["state", "only/on/the/controller"])
@pytest.mark.parametrize("line", ["history", "stopped", "sync", "prune", "forget ann"])
def test_an_admins_command_tells_a_user_what_to_run_instead(sfit, monkeypatch, line, state):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root passes every real check
    done = sfit(*line.split(), state=state)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"sfit: {line.split()[0]} is for admins, on the controller")
    assert "sfit report" in done.stderr


def test_sync_takes_an_age(sfit):
    before = time.time()
    with mock.patch("slurm_plugins.controller.learner.sync_once", return_value=0) as sync_once:
        sfit("sync", "--since=7d")
    since = sync_once.call_args.args[2]
    assert before - 3601 <= since + 7 * 86_400 <= time.time() + 3601  # the clocks may have changed


@pytest.mark.parametrize(
    ("reason", "refusal", "wanted"),
    [
        (
            "unknown_partition",
            "sbatch: error: invalid partition specified: nope allocation failure: Invalid name",
            "Slurm would refuse this job: invalid partition specified: nope; Invalid name\n",
        ),
        (
            "never_fits",
            "allocation failure: Too large",
            f"Slurm would refuse this job: Too large\n{LEFT_TEXT}",
        ),
        ("unknown_partition", "", LEFT_TEXT),
    ],
)
def test_predict_leads_with_slurms_refusal(sfit, monkeypatch, reason, refusal, wanted):
    monkeypatch.setattr("slurm_plugins.slurm.submit.dry_run", lambda *_: refusal)
    monkeypatch.setattr(CommandLine, "ask", lambda *_: {"decision": LEFT | {"reason": reason}})
    assert sfit("predict", "job.sh").stdout == wanted


@pytest.mark.parametrize(
    ("staged", "is_said"),
    [([], True), ([{"unstaged": "no room"}], True), ([{"unstaged": ""}], False)],
)
def test_a_job_that_is_staged_on_request_is_not_called_unstaged(staged, is_said):
    watched = {"state": "no gain", "why": "it hardly waits", "directories": []}
    lines = decision_lines(LEFT | {"auto_staging": watched, "staged": staged})
    assert ("not staged automatically" in " ".join(lines)) == is_said


@pytest.mark.parametrize("command", ["status", "recover"])
def test_a_wrong_tier_does_not_pass_for_an_empty_node(sfit, monkeypatch, command):
    monkeypatch.setattr("staging.linux.on_interrupt", mock.Mock())
    assert " in state; leave --tier out" in sfit("stage", command, "--tier=state").stdout
    assert "typo: No such file" in sfit("stage", command, "--tier=typo").stderr


def test_a_folder_that_the_job_renamed_is_not_said_to_have_held_no_files():
    folder = {"role": "out", "template": "out/tmp", "waited_s": 14.9, "obstacle": ""}
    folders = [folder | {"files": 0, "bytes": 0}, folder | {"files": 250, "bytes": 2**20}]
    watched = {"state": "watched", "why": "", "directories": folders}
    assert [line.strip() for line in decision_lines(LEFT | {"auto_staging": watched})][-2:] == [
        "output out/tmp: 14.9 s spent waiting",
        "output out/tmp: 250 files, 1.0 MB, 14.9 s spent waiting",
    ]
