import json
import runpy
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import traces
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.past_submission import DefaultRules
from slurm_plugins.report.replay_page import replay_page
from slurm_plugins.report.replay_text import as_json, as_text, queue_rows
from slurm_plugins.report.replay_verdict import duration, saving, verdict_on
from slurm_plugins.slurm.accounting import Attempt
from tests.slurm_plugins.simulation.replays import GB, HOUR_S, T0, job, report_of, site

SHARED = Path(__file__).parents[4] / "shared"
REQUEUE = "sbatch --requeue a.sh"
NODE = site((8, 32, 4))


def backlog(at_once, jobs=800, users=8, **asks):
    """Jobs of an hour, sent together, that really ran so many at a time. Each has its own name."""
    names = ("".join(chr(97 + int(digit)) for digit in str(n)) for n in range(jobs))
    return [
        job(n, at=n // at_once, sent=0, user=f"u{n % users}", name=name, **asks)
        for n, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("size_mb", "given", "waste_removed"),
    [(None, 16, 0), (2 * GB, 4, 1), (5 * GB, 10, 0.5), (99 * GB, 16, 0), (GB, 18, -1 / 6)],
)
def test_a_killed_job_pays_for_both_runs(size_mb, given, waste_removed):
    total = report_of([job(nodes=2, line=REQUEUE)], size_mb).default_rules
    assert (total.asked, total.given, total.used) == (16, given, 4)
    assert (total.waste_removed, total.killed) == (pytest.approx(waste_removed), size_mb == GB)


@pytest.mark.parametrize(
    "changes", [{"state": "FAILED"}, {"peak_mem_mb": None}, {"req_mem_mb": None}, {"end": T0}]
)
def test_only_jobs_whose_need_is_known_are_scored(changes):
    assert report_of([job(**changes), job(1)], [GB, None]).default_rules.jobs == 1


@pytest.mark.skipif(not (SHARED / "traces").exists(), reason="needs ../shared")
@pytest.mark.parametrize("trace", ["nf-labs", "lsf-dtu-materials"])
@pytest.mark.slow
def test_scores_without_growth_agree_with_the_referee(trace):
    referee = runpy.run_path(str(SHARED / "tools" / "referee.py"))
    path = SHARED / "traces" / f"{trace}.jsonl.gz"
    jobs = traces.load(path)
    sizes = {each.job_id: zlib.crc32(each.job_id.encode()) % 9 * GB or None for each in jobs}
    scored = list(filter(referee["is_scored"], referee["read_lines"](str(path))))
    theirs = referee["score"](scored, sizes)
    attempts = [Attempt(job=replace(each, script=None), submit_line=REQUEUE) for each in jobs]
    ours = as_json(report_of(attempts, list(sizes.values())))["every_job"]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=0.002)


def test_a_job_that_is_left_alone_keeps_its_request():
    report = report_of([job(0), job(1, line="sbatch --exclusive a.sh")], 3 * GB)
    assert (report.default_rules.given, report.default_rules.cut) == (11, 1)
    assert as_json(report)["left_alone"] == {"exclusive": 1}


def test_a_job_on_one_node_grows_and_costs_what_its_agent_books():
    total = report_of([job()], GB).default_rules
    assert (total.cut, total.grew, total.killed) == (1, 1, 0)
    assert 2 <= total.given < 2.7


@pytest.mark.parametrize(
    ("changes", "line", "reason"),
    [
        ({}, "sbatch --mem=10G a.sh --mem=0", None),
        ({}, "sbatch --exclusive=user a.sh", Reason.EXCLUSIVE),
        ({"script": "#SBATCH --exclusive=mcs\n"}, "sbatch a.sh", Reason.EXCLUSIVE),
        ({}, "sbatch --exclus a.sh", Reason.EXCLUSIVE),
        ({}, "sbatch --exclude=n1 a.sh", None),
        ({"job_id": "7+1"}, "", Reason.HETEROGENEOUS),
        ({}, "srun a", Reason.INTERACTIVE),
        ({"name": "nf-SORT_(1)"}, "sbatch --no-requeue .command.run", None),
        ({"nodes": 2}, "sbatch a.sh", Reason.SEVERAL_NODES),
        ({"nodes": 2, "script": "#!/bin/sh\n#SBATCH -N 2  --requeue # why\n"}, "", None),
        ({}, "sbatch --mem 0G a.sh", Reason.ALL_MEMORY),
        ({"script": "#SBATCH --mem=0\n"}, "sbatch --mem=1G a.sh", None),
        ({"script": "srun --mem=1G a; sbatch b"}, "sbatch --mem-per-gpu=4G a.sh", None),
        ({"script": "é" * 40_000}, "sbatch a.sh", Reason.OVERSIZED),
        ({"script": "#!/bin/sh\n#SFIT off\n"}, "sbatch a.sh", Reason.OPTED_OUT),
        ({}, "sbatch --deadline=noon a.sh", Reason.DEADLINE),
        ({}, "sbatch --reservation course a.sh", Reason.RESERVATION),
        ({"partition": "gone", "cpus": 999, "gpus": 9}, "sbatch a.sh", None),
    ],
)
@pytest.mark.parametrize("on", [None, NODE], ids=["no site", "a site"])
def test_the_record_shows_why_a_job_is_left_alone(changes, line, reason, on):
    assert DefaultRules(on).verdict(job(line=line, **changes)).reason is reason


def test_a_cluster_that_waits_for_memory_is_told_its_gain():
    report = report_of(backlog(4), 3 * GB, NODE)
    queue, verdict = report.queue, verdict_on(report)
    assert verdict.headline == (
        "Jobs here wait for memory. With slurmfit, they would have waited 50% less."
    )
    assert (verdict.install, verdict.caveats) == ("yes", [])
    assert queue.stock[:4] == queue.recorded[:4]
    assert (queue.stock.finish_s, queue.ours.finish_s) == (200 * HOUR_S, 100 * HOUR_S)
    assert (queue.work_gain, queue.nodes_worth) == pytest.approx((1, 1))
    assert queue.stock_full.stranded_core_s == pytest.approx(4 * 199 * HOUR_S, rel=0.01)
    assert (queue.stock.waiting[0], queue.ours.waiting[-1]) == pytest.approx((796, 0), abs=1e-6)
    assert next(as_text(report)) == verdict.headline
    assert json.loads(json.dumps(as_json(report), allow_nan=False))["verdict"]["install"] == "yes"
    assert f"<h1>{verdict.headline}</h1>" in replay_page(report)


@pytest.mark.parametrize(
    ("jobs", "waits_for", "words"),
    [
        (backlog(4, cpus=2), "cores", "wait for cores, not for memory"),
        (backlog(2, gpus=2), "gpus", "wait for GPUs, not for memory"),
        (backlog(4, line="srun a"), "memory", "left alone: srun and salloc jobs"),
        ([job(n, user=f"u{n % 9}") for n in range(600)], "nothing", "seldom wait"),
        (backlog(1), "nothing", "seldom wait"),
    ],
    ids=["cores", "gpus", "left alone", "idle", "throttled"],
)
def test_any_other_cluster_is_told_that_it_gains_little(jobs, waits_for, words):
    report = report_of(jobs, 3 * GB, NODE)
    verdict = verdict_on(report)
    assert (verdict.waits_for, verdict.install, report.queue.work_gain) == (waits_for, "no", 0)
    assert verdict.headline.endswith("slurmfit would gain little.")
    assert words in verdict.headline + verdict.advice


@pytest.mark.parametrize(("hosts", "words"), [("n1", "On the inferred nodes"), ("", "are unknown")])
def test_without_the_real_nodes_nobody_is_told_not_to_install(hosts, words):
    verdict = verdict_on(report_of(backlog(4, hosts=hosts), 3 * GB))
    assert words in verdict.headline
    assert (verdict.install, "--nodes" in verdict.advice) == ("unclear", True)


def test_a_small_sample_says_so_first():
    verdict = verdict_on(report_of(backlog(4, jobs=48, users=2), 3 * GB, NODE))
    assert verdict.headline == (
        "This sample is too small to judge by: 48 measured jobs of 2 users, in 12 h."
    )
    assert verdict.install == "unclear"
    assert verdict.caveats[0].startswith("In this sample: Jobs here wait for memory.")


def test_a_narrow_sample_missing_nodes_and_a_poor_fit_are_named():
    jobs = [*backlog(12, users=1), job(900, at=0, partition="old")]
    jobs += [job(1000 + number, state="PENDING", start=None, end=None) for number in range(30)]
    caveats = " ".join(verdict_on(report_of(jobs, None, NODE)).caveats)
    assert "it covers only 2 users and only 2.8 days" in caveats
    assert "30 jobs that had not started yet" in caveats
    assert "1 job that these nodes could not run (partition old)" in caveats
    assert "its mean wait is 4.1 days, and the recorded one is 33 h" in caveats


@pytest.mark.parametrize(
    ("jobs", "words"),
    [
        (backlog(12), "do not match the record"),
        ([*backlog(4), job(900, at=0, hours=200, partition="old")], "could not run 20% of"),
        ([replace(one, job=replace(one.job, submit=None)) for one in backlog(4)], "no submit"),
        (backlog(4, cpus=None), "no CPU counts"),
        (backlog(1, users=1), "something that the file does not show"),
    ],
    ids=["poor fit", "missing nodes", "no submit times", "no CPUs", "own jobs only"],
)
def test_a_queue_that_cannot_be_trusted_gives_no_advice_and_no_gain(jobs, words):
    report = report_of(jobs, 3 * GB, NODE)
    verdict = verdict_on(report)
    assert (verdict.install, words in verdict.headline) == ("unclear", True)
    assert "gain is worth" not in "".join([*as_text(report), replay_page(report)])


def test_the_finding_agrees_with_what_the_jobs_lacked():
    report = report_of(backlog(32, jobs=1600), 3 * GB, site((33, 256, 0)))
    text = "\n".join(as_text(report))
    assert text.startswith("Jobs here wait for memory, but it idles few cores, so slurmfit would")
    assert "lacked: memory 100%. Memory stranded 3.1 cores for each 100 at work." in text
    assert verdict_on(report).install == "no"


def test_no_rate_of_work_is_given_for_a_queue_that_was_never_full():
    rows = {name: cells for name, *cells in queue_rows(report_of([job()], GB, NODE).queue)}
    assert rows["Cores at work then"] == ["", "-", "-"]


def test_long_waits_that_are_not_for_room_are_explained():
    (caveat,) = verdict_on(report_of(backlog(1), 3 * GB, NODE)).caveats
    assert caveat.startswith("100% of the recorded waiting happened beside plenty of room")


def test_waits_that_both_simulations_copy_are_not_passed_off_as_a_good_fit():
    copied, modelled = (report_of(backlog(n, jobs=40), 3 * GB, NODE) for n in (1, 4))
    for shown in ("\n".join(as_text(copied)), replay_page(copied)):
        assert "100% of the recorded waiting was not for room" in shown
    assert "not for room" not in "\n".join(as_text(modelled))


def test_a_saving_is_claimed_only_for_the_jobs_that_were_measured():
    assert saving(report_of([job()], 3 * GB)).startswith("These jobs would")
    assert saving(report_of([job(), job(1, state="TIMEOUT")], 3 * GB)).startswith("The measured")


def test_the_nodes_may_fit_none_of_the_measured_jobs():
    report = report_of([job(partition="old"), job(1, state="FAILED")], 3 * GB, NODE)
    assert (report.default_rules.given, report.queue.left_out) == (3, {"old": 1})


def test_durations_have_two_or_three_digits():
    seconds = (0, 99, 100, 5000, 3 * HOUR_S, 1000 * HOUR_S)
    assert [*map(duration, seconds)] == ["0 s", "99 s", "1.7 min", "83 min", "3.0 h", "42 days"]


def test_memory_hours_accrue_as_jobs_run():
    report = report_of([job(0), job(2)])
    assert report.running_total("asked", 6) == pytest.approx([0, 4, 8, 8, 8, 12, 16])
    assert report.running_total("used", 2) == pytest.approx([0, 2, 4])


def test_numbered_jobs_gain_as_one_family():
    names = {"sort (a)": 7 * GB, "sort (b)": 7 * GB, "run_1": 3 * GB, "run_22": None}
    report = report_of([job(2 * n, name=name) for n, name in enumerate(names)], [*names.values()])
    shown, in_all = report.best_savers("family", 8)
    assert [(name, one.saved) for name, one in shown.items()] == [("run_#", 5), ("sort", 2)]
    assert report.best_savers("family", 1) == ({"run_#": shown["run_#"]}, in_all)


def test_the_page_says_what_was_wrong_with_the_file():
    report = report_of([job()])
    report.workload.remarks.note("no <Submit> column")
    report.workload.remarks.skip(7, "a <short> row")
    html = " ".join(replay_page(report).split())
    assert "no &lt;Submit&gt; column" in html
    assert "Skipped 1 row of the file, as at line 7: a &lt;short&gt; row </li>" in html


@pytest.mark.parametrize("size_mb", [None, GB, 3 * GB])
def test_the_page_stands_alone_and_shows_users_text_as_text(size_mb):
    hostile = '"><script>$style\x1b\ud800'
    jobs = [job(0, name=hostile, user=hostile, partition=hostile), job(1, name="align:<b>")]
    html = replay_page(report_of(jobs, size_mb, NODE)).encode().decode()
    assert "&#34;&gt;&lt;script&gt;$style\\x1b\\ud800" in html
    assert "align:<wbr>&lt;b&gt;" in html
    assert not any(outside in html for outside in ("<script", "src=", "url(", "http:", "https:"))
