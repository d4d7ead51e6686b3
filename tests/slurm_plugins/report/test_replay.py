import runpy
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import traces
from predictor import Estimate, Job, Replayed, Settings, replay
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.past_submission import reason_in_record
from slurm_plugins.report.replay import BudgetCurve, as_json, budget_curve, name_family, report_on
from slurm_plugins.report.replay_page import replay_page
from slurm_plugins.report.workload import Workload, key_of
from slurm_plugins.slurm.accounting import Attempt, Remarks

SHARED = Path(__file__).parents[4] / "shared"
T0, HOUR_S, GB = 1_700_000_000, 3600, 1024


def job(number=0, **changes):
    """It asks for 8 GB and uses 2, for the hour with this number."""
    start = T0 + number * HOUR_S
    usual = Job(
        job_id=str(number), submit=start, start=start, end=start + HOUR_S, user="ann", name="run",
        script="run", req_mem_mb=8 * GB, peak_mem_mb=2 * GB, state="COMPLETED",
    )  # fmt: skip
    return replace(usual, **changes)


def report_of(sizes, left_alone=None):
    workload = Workload("jobs.txt", list(sizes), left_alone or {}, Remarks())
    replayed = [Replayed(job, Estimate(size, None, "history", "")) for job, size in sizes.items()]
    return report_on(workload, replayed, Settings(), "start")


@pytest.mark.parametrize(
    ("size_mb", "given", "waste_removed"),
    [(None, 16, 0), (2 * GB, 4, 1), (5 * GB, 10, 0.5), (99 * GB, 16, 0), (GB, 18, -1 / 6)],
)
def test_a_killed_job_pays_for_both_runs(size_mb, given, waste_removed):
    total = report_of({job(nodes=2): size_mb}).every_job
    assert (total.asked, total.given, total.used) == (16, given, 4)
    assert (total.waste_removed, total.killed) == (pytest.approx(waste_removed), size_mb == GB)


@pytest.mark.parametrize(
    "changes", [{"state": "FAILED"}, {"peak_mem_mb": None}, {"req_mem_mb": None}, {"end": T0}]
)
def test_only_jobs_whose_need_is_known_are_scored(changes):
    assert report_of({job(**changes): GB, job(1): None}).every_job.jobs == 1


@pytest.mark.skipif(not (SHARED / "traces").exists(), reason="needs ../shared")
@pytest.mark.parametrize("trace", ["iu-mason", "nf-labs", "lsf-dtu-materials"])
@pytest.mark.slow
def test_scores_agree_with_the_referee(trace):
    referee = runpy.run_path(str(SHARED / "tools" / "referee.py"))
    path = SHARED / "traces" / f"{trace}.jsonl.gz"
    sizes = {each: zlib.crc32(each.job_id.encode()) % 9 * GB or None for each in traces.load(path)}
    scored = list(filter(referee["is_scored"], referee["read_lines"](str(path))))
    theirs = referee["score"](scored, {each.job_id: size for each, size in sizes.items()})
    ours = as_json(report_of(sizes))["every_job"]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs)


def test_under_the_default_rules_a_job_left_alone_keeps_its_request():
    report = report_of({job(0): 2 * GB, job(1): GB}, {key_of(job(1)): Reason.EXCLUSIVE})
    assert (report.every_job.given, report.every_job.killed) == (11, 1)
    assert (report.default_rules.given, report.default_rules.killed) == (10, 0)
    assert as_json(report)["left_alone"] == {"exclusive": 1}


def test_under_the_default_rules_a_job_on_one_node_grows_and_costs_what_it_used():
    alone, spread = (report_of({job(nodes=nodes): GB}).default_rules for nodes in (1, 2))
    assert (alone.given, alone.cut, alone.killed) == (2, 1, 0)
    assert (spread.given, spread.killed) == (18, 1)


@pytest.mark.parametrize(
    ("changes", "line", "reason"),
    [
        ({}, "sbatch --mem=10G a.sh --mem=0", None),
        ({}, "sbatch --exclusive=user a.sh", Reason.EXCLUSIVE),
        ({"job_id": "7+1"}, "", Reason.HETEROGENEOUS),
        ({}, "srun a", Reason.INTERACTIVE),
        ({"name": "nf-SORT_(1)"}, "sbatch --no-requeue .command.run", None),
        ({"nodes": 2}, "sbatch a.sh", Reason.SEVERAL_NODES),
        ({"nodes": 2, "script": "#!/bin/sh\n#SBATCH -N 2  --requeue # why\n"}, "", None),
        ({}, "sbatch --exclusive a.sh", Reason.EXCLUSIVE),
        ({}, "sbatch --mem 0G a.sh", Reason.ALL_MEMORY),
        ({"script": "#SBATCH --mem=0\n"}, "sbatch --mem=1G a.sh", None),
        ({"script": "srun --mem=1G a; sbatch b"}, "sbatch --mem-per-gpu=4G a.sh", None),
        ({"script": "é" * 40_000}, "sbatch a.sh", Reason.OVERSIZED),
        ({}, "sbatch --deadline=noon a.sh", Reason.DEADLINE),
        ({}, "sbatch --reservation course a.sh", Reason.RESERVATION),
    ],
)
def test_the_record_shows_why_a_job_is_left_alone(changes, line, reason):
    attempt = Attempt(job=job(**changes), submit_line=line, is_batch=not line.startswith("srun"))
    assert reason_in_record(attempt) is reason


def test_the_page_leads_with_the_default_rules():
    report = report_of({job(0): GB, job(1): GB}, {key_of(job(1)): Reason.EXCLUSIVE})
    html = replay_page(report, BudgetCurve({0.005: report.every_job}, 2))
    assert "would have reserved 38% less memory</h1>" in html
    assert (report.running_total("given", 2), report.every_job.given) == ([0, 2, 10], 18)
    assert report.best_savers(name_family, 1)[0] == {"run": report.default_rules}


def test_memory_hours_accrue_as_jobs_run():
    report = report_of({job(0): None, job(2): None})
    assert report.running_total("asked", 6) == pytest.approx([0, 4, 8, 8, 8, 12, 16])
    assert report.running_total("used", 2) == pytest.approx([0, 2, 4])


def test_numbered_jobs_gain_as_one_family():
    names = {"sort (a)": 7 * GB, "sort (b)": 7 * GB, "run_1": 2 * GB, "run_22": None}
    report = report_of({job(n, name=name): names[name] for n, name in enumerate(names)})
    shown, in_all = report.best_savers(name_family, 8)
    assert [(name, one.saved) for name, one in shown.items()] == [("run_#", 6), ("sort", 2)]
    assert report.best_savers(name_family, 1) == ({"run_#": shown["run_#"]}, in_all)


@pytest.mark.slow
def test_each_budget_is_a_replay_and_a_large_file_says_of_how_much(monkeypatch):
    monkeypatch.setattr("slurm_plugins.report.replay.MOST_JOBS_A_BUDGET", 20)
    jobs = [job(number) for number in range(30)]
    report = report_of(dict.fromkeys(jobs))
    curve = budget_curve(report, lambda done, total: None)
    again = replay(jobs[:20], Settings(oom_budget=0.05))
    assert curve.scores[0.05] == report_of({r.job: r.estimate.size_mb for r in again}).every_job
    assert Settings().oom_budget in curve.scores
    assert "only the first 20 jobs" in replay_page(report, curve)


def test_a_budget_whose_first_jobs_all_failed_scores_nothing(monkeypatch):
    monkeypatch.setattr("slurm_plugins.report.replay.MOST_JOBS_A_BUDGET", 1)
    report = report_of(
        {job(0, state="FAILED"): None, job(1): None}, {key_of(job(1)): Reason.DEADLINE}
    )
    curve = budget_curve(report, lambda done, total: None)
    assert {(one.jobs, one.saved, one.oom_rate) for one in curve.scores.values()} == {(0, 0, 0)}
    assert f"<td>{Reason.DEADLINE.value}</td><td>1</td>" in replay_page(report, curve)


def test_the_page_says_what_was_wrong_with_the_file():
    report = report_of({job(): None})
    report.workload.remarks.note("no <Submit> column")
    report.workload.remarks.skip(7, "a <short> row")
    html = " ".join(replay_page(report, BudgetCurve({0.005: report.every_job}, 1)).split())
    assert "Reading the file: no &lt;Submit&gt; column" in html
    assert "Skipped 1 row of the file, as at line 7: a &lt;short&gt; row </li>" in html


@pytest.mark.parametrize("size_mb", [None, GB, 3 * GB])
def test_the_page_stands_alone_and_shows_users_text_as_text(size_mb):
    hostile = '"><script>$style\x1b\ud800'
    report = report_of(
        {job(0, name=hostile, user=hostile): size_mb, job(1, name="align:<b>"): size_mb}
    )
    html = replay_page(report, BudgetCurve({0.005: report.every_job}, 2)).encode().decode()
    assert "&#34;&gt;&lt;script&gt;$style\\x1b\\ud800" in html
    assert "align:<wbr>&lt;b&gt;" in html
    assert not any(outside in html for outside in ("<script", "src=", "url(", "http:", "https:"))
    assert f"{report.every_job.waste_removed:.1%}" in html
