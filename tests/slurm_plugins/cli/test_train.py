"""sfit train and sfit model."""

import json

import pytest

from predictor import History, encoder_choice
from tests.predictor.workloads import pipeline


@pytest.mark.slow
def test_train_list_and_roll_back(sfit, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_choice, "has_extra", lambda: False)
    with History(tmp_path / "state") as history:
        history.add(pipeline(20))
        assert json.loads(sfit("train", "--json").stdout)["jobs"] == 20
        history.add(pipeline(130))
    trained = sfit("train")
    assert trained.stdout.startswith("Model 2 is in use. It learned from 104 jobs.\n")
    assert "Replayed on 26 recent jobs that neither model had seen" in trained.stdout
    assert trained.stdout.count("(kept)") == 1
    assert trained.stderr == ""
    assert sfit("model", "rollback").stdout.startswith("Model 1 is in use. Nightly")
    assert [row[0] for row in sfit("model", "list").stdout.splitlines()] == list(" * M")
    listed = json.loads(sfit("model", "list", "--json").stdout)
    assert [(model["version"], model["in_use"]) for model in listed] == [(1, True), (2, False)]


def test_an_empty_site_is_told_what_to_do(sfit):
    for command in (["train"], ["model", "rollback"], ["model", "rollback", "x"], ["train", "x"]):
        refused = sfit(*command)
        assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "sfit train makes one" in sfit("model", "list").stdout
