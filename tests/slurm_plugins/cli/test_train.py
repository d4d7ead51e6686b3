"""sfit train and sfit model, run as an admin runs them."""

import json
import subprocess
import sys
from pathlib import Path

from predictor import History
from tests.predictor.workloads import pipeline


def sfit(state_dir, *args):
    argv = [Path(sys.executable).with_name("sfit"), "--config", "/dev/null", "--state", state_dir]
    return subprocess.run([*argv, *args], capture_output=True, text=True)


def test_train_list_and_roll_back(tmp_path):
    with History(tmp_path) as history:
        history.add(pipeline(20))
        assert json.loads(sfit(tmp_path, "train", "--json").stdout)["jobs"] == 20
        history.add(pipeline(130))
    trained = sfit(tmp_path, "train")
    assert trained.stdout.startswith("Model 2 is in use. It learned from 104 jobs.\n")
    assert "Replayed on 26 recent jobs that neither model had seen" in trained.stdout
    assert trained.stdout.count("(kept)") == 1
    assert trained.stderr == ""
    assert sfit(tmp_path, "model", "rollback").stdout.startswith("Model 1 is in use. Nightly")
    assert [row[0] for row in sfit(tmp_path, "model", "list").stdout.splitlines()] == list(" * M")
    listed = json.loads(sfit(tmp_path, "model", "list", "--json").stdout)
    assert [(model["version"], model["in_use"]) for model in listed] == [(1, True), (2, False)]


def test_an_empty_site_is_told_what_to_do(tmp_path):
    for command in (["train"], ["model", "rollback"], ["model", "rollback", "x"], ["train", "x"]):
        refused = sfit(tmp_path, *command)
        assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "sfit train makes one" in sfit(tmp_path, "model", "list").stdout
