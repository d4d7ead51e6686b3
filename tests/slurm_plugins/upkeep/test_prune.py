"""What needs a real queue is in tests/cluster/test_upkeep.py."""

import sqlite3
from contextlib import closing

import pytest

from predictor import History
from slurm_plugins.config import Config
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
