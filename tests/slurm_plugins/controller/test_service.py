"""The service without its sockets: damaged databases, budgets, and the metrics."""

import json
import os
import re
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from predictor import History, Job
from predictor.store import sqlite
from predictor.store.history import HISTORY
from slurm_plugins.cli.status import _lines
from slurm_plugins.config import Config, Mode
from slurm_plugins.controller import service as service_module
from slurm_plugins.controller.metrics import Metrics
from slurm_plugins.setup.doctor import controller_checks
from slurm_plugins.store.damage import damage_found
from slurm_plugins.store.decisions import DECISIONS
from slurm_plugins.store.overrides import OVERRIDES
from slurm_plugins.store.peak_reports import PEAKS
from slurm_plugins.store.staging_reports import STAGING

SCHEMAS = (HISTORY, DECISIONS, OVERRIDES, PEAKS, STAGING)
DASHBOARD = Path(__file__).parents[3] / "etc/grafana-dashboard.json"


def started(folder):
    service = service_module.start_service(folder, lambda: Config(mode=Mode.ENFORCE))
    service._updater.reload_overrides()
    return service


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "FIRST_WRITE_S", 0)
    for schema in SCHEMAS:
        sqlite.Database(tmp_path, schema).close()
    return tmp_path


@pytest.mark.parametrize("left", [0, 50, 4096, 6000])
@pytest.mark.parametrize("name", [schema.file for schema in SCHEMAS])
def test_a_truncated_database_is_kept_and_the_service_runs(state, name, left):
    os.truncate(state / name, left)
    content = (state / name).read_bytes()
    status = started(state)._status.of()
    (kept,) = state.glob("*.damaged-*[0-9]")
    assert (kept.name.startswith(name), kept.read_bytes()) == (True, content)
    can_be_spared = name not in ("history.db", "overrides.db")
    assert status["mode"] == ("enforce" if can_be_spared else "off")
    (line,) = (line for line in _lines(status) if f"{name} was damaged" in line)
    assert ("nothing need be done" if can_be_spared else "sfit restore BACKUP") in line
    findings = controller_checks.mode(SimpleNamespace(status=status))
    (level,) = (one.level for one in findings if f"{name} was damaged" in one.says)
    assert (level, line.split()[0]) == (
        ("note", "Note:") if can_be_spared else ("problem", "Trouble:")
    )
    kept.unlink()
    assert not damage_found(state)


def test_damage_that_the_quick_check_misses_is_found_when_it_stops_the_start(state, monkeypatch):
    with History(state) as history:
        history.add(Job(job_id=str(n), submit=n, end=n, name="x" * 99) for n in range(1, 3000))
    with closing(sqlite.sqlite3.connect(state / "history.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with (state / "history.db").open("r+b") as file:
        file.seek(-20 * 4096, os.SEEK_END)
        file.write(bytes(20 * 4096))
    monkeypatch.setattr(service_module, "QUICK_CHECK_S", -1)
    assert started(state)._status.of()["mode"] == "off"


def test_sound_databases_stay(state):
    assert (started(state)._status.of()["mode"], damage_found(state)) == ("enforce", {})


def after(state, **counts):
    """The service, once so many jobs of each kind have just ended."""
    service, now = started(state), int(time.time())
    cut = {"user": "ann", "start": now - 600, "end": now, "req_mem_mb": 900, "given_mem_mb": 300}
    kinds = {
        "fitted": {},
        "grew": {"could_grow": True, "grown_mem_mb": 600, "waited_s": 30},
        "delayed": {"could_grow": True, "grown_mem_mb": 600, "waited_s": 200},
        "killed": {"out_of_memory": True},
    }
    for kind, count in counts.items():
        for _ in range(count):
            service._count(Job(**cut | kinds[kind]), None)
    service._pause_if_due(now)
    service._updater.reload_overrides()
    return service


@pytest.mark.parametrize(
    ("counts", "said", "is_paused"),
    [
        ({"fitted": 200, "grew": 100, "delayed": 1, "killed": 1}, [], False),
        ({"fitted": 23, "killed": 2}, ["16 times oom_budget"], False),
        ({"grew": 23, "delayed": 2}, ["16 times delay_budget"], False),
        ({"grew": 90, "delayed": 10}, ["20 times delay_budget"], True),
        ({"delayed": 10, "killed": 10}, ["100 times oom_budget", "100 times delay_budget"], True),
    ],
)
def test_kills_and_delays_each_have_their_budget_and_growth_has_none(
    state, counts, said, is_paused
):
    status = after(state, **counts)._status.of()
    assert re.findall(r"\d+ times \w+", "\n".join(_lines(status))) == said
    assert status["paused"] == ["ann"] * is_paused


def samples(service):
    families = Metrics(service._handler.counters, service._status.of).collect()
    return [sample for family in families for sample in family.samples]


def test_the_metrics_judge_both_budgets(state):
    found = {
        (s.name, *s.labels.values()): s.value for s in samples(after(state, grew=6, delayed=2))
    }
    assert found["slurmfit_delayed_jobs_total",] == 2
    assert found["slurmfit_budget_spent_ratio", "delays"] == 0.25
    assert [found["slurmfit_budget_far_exceeded", kind] for kind in ("kills", "delays")] == [0, 1]


def test_every_metric_and_label_that_the_dashboard_queries_exists(state):
    exported = samples(started(state))
    panels = json.loads(DASHBOARD.read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert set(re.findall(r"slurmfit_\w+", DASHBOARD.read_text())) <= {s.name for s in exported}
    for target in targets:
        selectors = re.findall(r"(slurmfit_\w+)\{(.*?)\}", target["expr"])
        assert selectors
        named = re.findall(r"by \((\w+)\)|\{\{(\w+)\}\}", target["expr"] + target["legendFormat"])
        for name, labels in selectors:
            wanted = dict(re.findall(r'(\w+)="(\w+)"', labels))
            matching = [
                s for s in exported if s.name == name and s.labels.items() >= wanted.items()
            ]
            assert matching, target
            assert set(map("".join, named)) <= matching[0].labels.keys(), target
