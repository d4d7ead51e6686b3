import base64
import gzip
import json
import sqlite3
from dataclasses import replace

import pytest

from predictor import Job
from slurm_plugins.policy.attempts import as_asked
from slurm_plugins.policy.node_reports import PeakReport
from slurm_plugins.slurm.accounting import Attempt
from slurm_plugins.slurm.hostlist import hosts_in
from slurm_plugins.slurm.site import Counted, Site
from slurm_plugins.store import staging_reports
from slurm_plugins.store.peak_reports import PeakReports

RAN = Attempt(
    job=Job(
        job_id="7", user="root", req_mem_mb=2000, peak_mem_mb=1900, peak_source="sacct", end=99
    ),
    step_nodes=("n1", "n[1-2]"),
)
MODERN, OLD = Site(counted=Counted.CACHE), Site(counted=Counted.ANONYMOUS)
FIRST = PeakReport(job_id=7, uid=0, node="n1", began=50, steps=2, source="kernel", peak_mb=100)
SECOND = FIRST.model_copy(update={"node": "n2", "steps": 1, "source": "sampled", "peak_mb": 90})


def jobstats(text):
    return replace(RAN, admin_comment="JS1:" + base64.b64encode(gzip.compress(text)).decode())


SUMMED = jobstats(json.dumps({"nodes": {"n1": {"used_memory": 300 << 20}, "n2": {}}}).encode())


@pytest.mark.parametrize(
    ("attempt", "reports", "site", "expected"),
    [
        (RAN, [FIRST, SECOND], MODERN, (100, "sampled")),
        (RAN, [FIRST], MODERN, (1900, "sacct+cache")),
        (RAN, [FIRST, SECOND.model_copy(update={"is_whole": False})], OLD, (1900, "sacct")),
        (SUMMED, [], MODERN, (300, "jobstats")),
        (SUMMED, [], None, (300, "jobstats")),
        (SUMMED, [], OLD, (1900, "sacct")),  # Slurm caught what jobstats missed
        (replace(RAN, admin_comment="JS1:Short"), [], OLD, (1900, "sacct")),
        (jobstats(b'{"nodes": [1]}'), [], OLD, (1900, "sacct")),
        (jobstats(b" " * (1 << 25)), [], OLD, (1900, "sacct")),
    ],
)
def test_the_best_source_is_chosen_and_named(attempt, reports, site, expected):
    job = as_asked(attempt, None, reports, site)
    assert (job.peak_mem_mb, job.peak_source) == expected


@pytest.mark.parametrize(
    ("refaulted_mb", "stalled_s", "slowed"), [(3000, 0, False), (5000, 0, True), (3000, 20, True)]
)
def test_a_cut_job_that_read_its_request_again_was_slowed(refaulted_mb, stalled_s, slowed):
    cut = replace(RAN, admin_comment="sfit1:id=1,state=cut,per=node,asked=4000,given=2000")
    strained = SECOND.model_copy(update={"refaulted_mb": refaulted_mb, "stalled_s": stalled_s})
    assert as_asked(cut, None, [FIRST, strained], MODERN).slowed == slowed


def test_a_report_counts_once_for_its_own_attempt_whatever_the_nodes_clock_says(tmp_path):
    store = PeakReports(tmp_path, create=True)
    for sent in (60, 61):
        reports = [FIRST.model_dump(), {"job_id": "damaged"}]
        store.take({"sent": sent, "plugins": {"n1": ""}, "reports": reports}, now=sent + 200)
    assert store.of(7, "root", 250, 255) == [FIRST]
    assert store.of(7, "root", 253, 260) == store.of(7, "another", 250, 255) == []
    assert PeakReports(tmp_path).nodes == {"n1": ("", 261, None)}


def test_staging_reports_of_format_2_still_open(tmp_path):
    database = sqlite3.connect(tmp_path / "staging.db")
    values = """60, 25, '[{"path": "/data"}]', NULL, NULL"""
    row = f"INSERT INTO reports VALUES ('root', '7', '7', 0, 'n1', 'job', {values});"
    database.executescript(f"{staging_reports.TABLES} {row} PRAGMA user_version = 2")
    (found,) = staging_reports.StagingReports(tmp_path).of("root", "7", since=50, most=9)
    assert (found["path"], found["node"]) == ("/data", "n1")


def test_host_lists():
    assert hosts_in("r[1-2]n[08-09,11],login") == [
        *(f"r{rack}n{number}" for rack in "12" for number in ("08", "09", "11")),
        "login",
    ]


def test_gpu_time_comes_from_every_nodes_agent_or_else_from_jobstats():
    nodes = {"n1": {"gpu_utilization": {"0": 50, "1": 25.0}}}
    attempt = jobstats(json.dumps({"nodes": nodes}).encode())
    attempt = replace(attempt, job=replace(attempt.job, gpus=2, start=59))
    first, second = (one.model_copy(update={"gpu_busy_s": 4}) for one in (FIRST, SECOND))
    assert as_asked(attempt, None, [first, second]).gpu_busy_s == 8
    assert as_asked(attempt, None, [first, SECOND]).gpu_busy_s == 30
