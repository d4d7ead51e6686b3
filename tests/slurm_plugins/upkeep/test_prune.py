"""What needs a real queue is in tests/cluster/test_upkeep.py."""

import sqlite3
from contextlib import closing

import pytest

from predictor import History
from predictor.store.history import digest
from predictor.store.retention import note_forgotten
from slurm_plugins.config import Config, Mode
from slurm_plugins.policy.decision import Decision
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.store.retention import remove
from slurm_plugins.upkeep.prune import DAY_S, forget, prune
from tests.predictor.workloads import START, job, ran


@pytest.fixture
def state(tmp_path):
    with History(tmp_path) as history:
        history.add(ran(job(f"run {days}"), 1, START - days * DAY_S) for days in (800, 400, 1))
    return tmp_path


@pytest.mark.parametrize(
    ("days", "scripts"),
    [
        ({}, [None, "run 1"]),
        ({"keep_jobs_days": 0}, [None, None, "run 1"]),
        ({"keep_jobs_days": 0, "keep_scripts_days": 0}, ["run 800", "run 400", "run 1"]),
    ],
)
def test_the_settings_say_what_is_kept(state, days, scripts):
    prune(state, Config(**days), START)
    with History(state) as history:
        assert [one.script for one in history.jobs()] == scripts


def test_peaks_are_forgotten_but_not_pruned_and_overrides_are_left(state):
    rows = [("ada", START), ("ada", START + 9), ("bob", 1)]
    for name in ("peaks.db", "overrides.db"):
        with closing(sqlite3.connect(state / name)) as database, database:
            for table in ("reports", "growth"):
                database.execute(f"CREATE TABLE {table} (user, time)")
                database.executemany(f"INSERT INTO {table} VALUES (?, ?)", rows)
    assert forget(state, "ada", START).reports == 2
    prune(state, Config(), START)
    for name, left in (("peaks.db", rows[1:]), ("overrides.db", rows)):
        with closing(sqlite3.connect(state / name)) as database:
            assert database.execute("SELECT * FROM reports").fetchall() == left
            assert database.execute("SELECT * FROM growth").fetchall() == left


def test_called_files_are_kept_expire_and_are_forgotten_as_scripts_are(tmp_path):
    def stored():
        with History(tmp_path) as history:
            learned = [one.called for one in history.jobs()]
        return learned, [decisions.decision(name).job.called for name in ids]

    texts = [f"==> a.yaml <==\nproject: {name}\n" for name in ("older", "newer")]
    times = START - 400 * DAY_S, START - DAY_S
    jobs = [ran(job(user="ada", called=text), 1, at) for text, at in zip(texts, times, strict=True)]
    ids = [f"{at * 1000:011x}" for at in times]
    decisions = DecisionStore(tmp_path, create=True)
    for name, one in zip(ids, jobs, strict=True):
        decisions.record(Decision(id=name, uid=1, mode=Mode.OBSERVE, job=one, why=""))
    with History(tmp_path) as history:
        history.add(jobs)
    assert stored() == (texts, texts)
    remove(tmp_path, 0, START - 365 * DAY_S, set)
    assert stored() == ([None, texts[1]], [None, texts[1]])
    note_forgotten(tmp_path, [(digest("ada"), START)])
    remove(tmp_path, 0, 0, set)
    assert not any(b"project:" in path.read_bytes() for path in tmp_path.iterdir())
