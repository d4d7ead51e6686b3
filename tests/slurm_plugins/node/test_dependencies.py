"""What becomes of a batch job whose time to wait for another job's files is over."""

from types import SimpleNamespace

import pytest

from slurm_plugins.node.staged.dependencies import Dependencies, Dependent
from slurm_plugins.node.staged.worker import Worker
from slurm_plugins.node_config import NodeConfig, Staging


@pytest.mark.parametrize(
    ("states", "begins"), [({"guessed"}, True), ({"guessed", "saving"}, False)]
)
def test_it_fails_only_if_it_surely_follows_that_job(monkeypatch, states, begins):
    monkeypatch.setattr(Dependencies, "_look", lambda _: states)
    awaited = Dependencies(NodeConfig(Staging()), Dependent(60001))
    answers = {"must wait": awaited.are_unsaved, "surely needed": awaited.are_surely_needed}
    task = SimpleNamespace(mounter=SimpleNamespace(ask=lambda question: answers[question]()))
    worker = Worker(task, None, [], None, holds_calls=False)
    worker._limit = SimpleNamespace(patience_s=0)
    assert worker._wait_for_dependencies() is begins
