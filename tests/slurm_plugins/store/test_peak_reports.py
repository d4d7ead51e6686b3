import sqlite3
import time
from dataclasses import replace

import pytest

from slurm_plugins.controller import node_status
from slurm_plugins.slurm.site import Node, NodeKind, Site
from slurm_plugins.store import peak_reports
from slurm_plugins.store.peak_reports import GrowthStatus, NodeStatus, PeakReports

SITE = Site(nodes={"n1": Node(NodeKind(8000, 4), ("main",))})
WAITING = {
    **{"kind": "growth", "job_id": 7, "uid": 0, "node": "n1", "began": 50},
    **{"booked_mb": 200, "backed_mb": 400, "waited_s": 1.0, "is_waiting": True},
}
ENDED = WAITING | {"backed_mb": 900, "waited_s": 30.0, "is_waiting": False}


def delivery(*reports, **status):
    return {"sent": 60, "plugins": {"n1": ""}, "reports": reports, "growth": {"n1": status}}


def test_a_jobs_latest_growth_counts_even_if_an_older_report_is_sent_again(tmp_path):
    store = PeakReports(tmp_path, create=True)
    for now, report in enumerate((WAITING, ENDED, WAITING, {"kind": "growth"}), start=260):
        store.take(delivery(report), now)
    grown = store.growth_of(7, "root", 250, 255)
    assert (grown.backed_mb, grown.waited_s, grown.is_waiting) == (900, 30, False)
    assert store.growth_of(7, "root", 260, 270) is store.growth_of(7, "another", 250, 255) is None
    assert store.of(7, "root", 250, 255) == []


def test_a_nodes_last_status_outlives_the_service(tmp_path):
    PeakReports(tmp_path, create=True).take(delivery(probe="old kernel", jobs=3), 60)
    assert PeakReports(tmp_path).nodes["n1"].growth == GrowthStatus(probe="old kernel", jobs=3)


def test_peaks_of_the_first_format_still_count(tmp_path):
    record = '{"job_id":7,"uid":0,"node":"n1","began":50,"steps":1,"source":"proc","peak_mb":9}'
    sqlite3.connect(tmp_path / "peaks.db").executescript(f"""{peak_reports.TABLES}
        INSERT INTO reports VALUES (7, 'n1', 50, 'root', 60, '{record}');
        INSERT INTO nodes VALUES ('n1', '', 60); PRAGMA user_version = 1""")
    store = PeakReports(tmp_path)
    assert [report.peak_mb for report in store.of(7, "root", 50, 55)] == [9]
    assert store.nodes == {"n1": NodeStatus("", 60, None)}


@pytest.mark.parametrize(
    ("site", "heard", "why"),
    [
        (SITE, NodeStatus("", 1, GrowthStatus()), None),
        (SITE, NodeStatus("", 1, GrowthStatus(trouble="holders are refused")), None),
        (SITE, NodeStatus("", 1, GrowthStatus(probe="cgroup v1")), "cgroup v1"),
        (
            replace(SITE, enforces_memory=False),
            NodeStatus("", 1, GrowthStatus(probe="cgroup v1")),
            None,
        ),
        (
            replace(SITE, polls_memory=True),
            NodeStatus("", 1, GrowthStatus()),
            node_status.KILLS_AT_BOOKING,
        ),
        (
            replace(SITE, suspends_jobs=True),
            NodeStatus("", 1, GrowthStatus()),
            node_status.SUSPENDS_JOBS,
        ),
        (SITE, NodeStatus("no plugin", 1, GrowthStatus()), "no plugin"),
        (SITE, NodeStatus("", 1), node_status.EARLIER_RELEASE),
        (SITE, None, node_status.NEVER_HEARD),
    ],
)
def test_which_nodes_cannot_let_a_job_grow(site, heard, why):
    assert node_status.no_growth(site, {"n1": heard} if heard else {}).get("n1") == why


def test_a_node_of_an_earlier_release_gets_no_cuts_even_if_nodes_are_trusted():
    heard = {"n1": NodeStatus("", 1)}
    assert node_status.unguarded(SITE, heard, trust_nodes=True) == {
        "n1": node_status.EARLIER_RELEASE
    }
    assert node_status.unguarded(SITE, {}, trust_nodes=True) == {}


def test_a_running_jobs_wait_counts_up_to_now(tmp_path, monkeypatch):
    store, began = PeakReports(tmp_path, create=True), int(time.time()) - 100
    monkeypatch.setattr(time, "time", lambda: began + 100)
    store.take(delivery(WAITING | {"began": began}) | {"sent": began + 10}, began + 10)
    assert store.growth_of(7, "root", began, None).waited_s == 91
