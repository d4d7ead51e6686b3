"""Each figure, on a few jobs whose sums can be done in the head."""

import time
from dataclasses import astuple
from datetime import datetime

import pytest

from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report.figures import Totals
from slurm_plugins.report.query import period
from slurm_plugins.store import report_rows
from slurm_plugins.store.decisions import RequestChange
from slurm_plugins.store.peak_reports import PeakReports
from tests.slurm_plugins.report.stores import GB, HOUR, NOON

KILLED = {"given_mem_mb": 2 * GB, "peak_mem_mb": 2 * GB, "out_of_memory": True}
BYTES_A_GB = 2**30


def memory(totals):
    return totals.asked_gb_hours, totals.given_gb_hours, totals.used_gb_hours


def kills(totals):
    return totals.rescued, totals.rescued_late, totals.not_rerun


def test_a_cut_saves_on_every_node_for_as_long_as_it_ran(site):
    site.run(hours=3, nodes=2, given_mem_mb=2 * GB)
    site.run()
    total = site.report().total
    assert memory(total) == (48 + 8, 12 + 8, 6 + 1)
    assert (total.jobs, total.enforced, total.cut, total.saved_gb_hours) == (2, 2, 1, 36)
    assert total.waste_removed == 36 / 49


@pytest.mark.parametrize("sign", [{}, {"out_of_memory": False, "slowed": True}])
def test_a_rescued_job_is_one_job_and_its_first_attempt_is_all_cost(site, sign):
    first = site.run(hours=0.5, state="REQUEUED", **KILLED | sign)
    assert site.report().total.oom_rate == 1  # while the rerun runs
    site.rerun(first)
    total = site.report().total
    assert (total.jobs, total.cut, kills(total)) == (1, 1, (1, 0, 0))
    assert memory(total) == (16, 17, 8)
    assert (total.lost_gb_hours, total.lost_cpu_hours, total.lost_hours) == (1, 2, 0.5)


@pytest.mark.parametrize("state", ["OUT_OF_MEMORY", "FAILED", "REQUEUED"])
@pytest.mark.parametrize("is_first_marked", [True, False])
def test_the_fallbacks_rescues_are_counted_apart(site, state, is_first_marked):
    site.rerun(site.run(state=state, rescued_late=is_first_marked, **KILLED), rescued_late=True)
    total = site.report().total
    assert (total.jobs, total.cut, kills(total), total.saved_gb_hours) == (1, 1, (0, 1, 0), -2)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT", "OUT_OF_MEMORY"])
def test_a_rerun_that_fails_is_no_rescue(site, state, late):
    site.rerun(site.run(state="REQUEUED", rescued_late=late, **KILLED), state=state)
    total = site.report().total
    assert (kills(total), total.rerun_failed, total.killed) == ((0, 0, 0), 1, 1)


def test_a_job_that_grew_costs_what_it_was_given_and_its_wait_saves_nothing(site):
    grown = {"given_mem_mb": 2 * GB, "could_grow": True, "grown_mem_mb": 5 * GB}
    site.run(hours=3, peak_mem_mb=4 * GB, waited_s=HOUR, **grown)
    site.run(given_mem_mb=2 * GB, could_grow=True, waited_s=0)
    report = site.report()
    total = report.total
    assert memory(total) == (16 + 8, 15 + 2, 8 + 1)
    assert (total.cut, total.grew, total.grown_gb_hours, total.killed) == (2, 1, 9, 0)
    assert (total.waited, total.waited_hours) == (1, 1)
    assert report.peaks["cut"] == [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]


def test_a_growing_job_that_dies_at_its_own_request_was_not_killed_by_us(site):
    site.run(state="OUT_OF_MEMORY", could_grow=True, grown_mem_mb=8 * GB, **KILLED)
    total = site.report().total
    assert (total.jobs, total.killed, total.saved_gb_hours) == (1, 0, 0)


def test_an_observed_job_that_would_grow_would_not_be_rerun(site):
    site.run(mode=Mode.OBSERVE, safe_mb=2 * GB, peak_mem_mb=3 * GB, grows=True)
    total = site.report().total
    assert (total.would_grow, total.would_kill, total.would_save_gb_hours) == (1, 0, 5)


def test_an_observed_job_grows_only_on_one_node(site):
    outgrown = {"mode": Mode.OBSERVE, "safe_mb": 2 * GB, "peak_mem_mb": 3 * GB, "nodes": 2}
    site.run(grows=True, **outgrown)  # it would have been given back, uncut
    for nodes in (1, 2):  # it may be rerun, and grows if Slurm puts it on one node
        site.run(nodes_can_grow=True, **outgrown | {"nodes": nodes})
    total = site.report().total
    assert (total.would_cut, total.would_grow, total.would_kill) == (2, 1, 1)


@pytest.mark.parametrize(
    ("hours", "waited_s", "delayed"), [(0.1, 60, 0), (0.1, 61, 1), (1.1, 360, 0), (1.1, 361, 1)]
)
def test_only_a_long_wait_counts_against_the_delay_budget(site, hours, waited_s, delayed):
    job = site.run(hours=hours, waited_s=waited_s, given_mem_mb=GB, could_grow=True)
    site.run()
    total = site.report().total
    assert (total.delayed, job.was_delayed, total.delay_rate) == (delayed, delayed, delayed / 2)


def test_waits_in_the_queue_and_stranded_cores_over_time(site):
    for end, waits in ((NOON, range(0, 101)), (NOON + 2 * HOUR, [700])):
        for wait_s in waits:
            site.run(mode=None, end=end, submit=end - HOUR - wait_s)
    peaks = PeakReports(site.folder, create=True)
    for now, stranded_hours in ((NOON, 1), (NOON + 60, 2), (NOON + 9 * HOUR, 4), (NOON - HOUR, 8)):
        peaks.add_cores(now, 10 * HOUR, stranded_hours * HOUR)
    report = site.report(since=NOON)
    assert list(map(astuple, report.queue_course.values())) == [
        (50, 95, 20, 3), (None, None, None, None), (700, 700, 10, 4),
    ]  # fmt: skip
    assert (report.queue.core_hours, report.queue.stranded_core_hours) == (30, 7)
    assert site.report(user="root").queue.stranded_core_hours is None


def test_only_a_kill_at_our_size_is_ours(site):
    site.run(state="OUT_OF_MEMORY", **KILLED)
    site.run(state="OUT_OF_MEMORY", out_of_memory=True)
    site.run(state="OUT_OF_MEMORY", out_of_memory=True, given_mem_mb=12 * GB)
    total = site.report().total
    assert (total.jobs, total.cut, total.raised, kills(total)) == (3, 1, 1, (0, 0, 1))
    assert total.saved_gb_hours == -2 - 4


def test_a_job_that_its_user_requeued_is_no_rescue(site):
    site.rerun(site.run(state="REQUEUED", given_mem_mb=2 * GB), hours=1, given_mem_mb=2 * GB)
    total = site.report().total
    assert (total.jobs, total.cut, total.killed, total.saved_gb_hours) == (1, 1, 0, 12)


@pytest.mark.parametrize(("changed", "saved"), [("7_1", 0), ("7", 0), ("7_2", 6)])
def test_a_size_set_by_hand_is_not_our_saving(site, changed, saved):
    job = site.run(job_id="7_1", given_mem_mb=2 * GB)
    site.decisions.note(job.decision_id, RequestChange(job.start - 1, changed, "sized"))
    assert site.report().total.saved_gb_hours == saved


def test_a_missing_peak_is_not_waste_and_a_job_that_never_ran_is_left_out(site):
    site.run(peak_mem_mb=None)
    site.run(req_mem_mb=None)
    site.run(start=None, state="CANCELLED")
    total = site.report().total
    assert (total.jobs, total.unmeasured, total.raised, memory(total)) == (2, 1, 0, (8, 8, 8))


def test_jobs_from_before_slurmfit_do_not_flatter_the_kill_rate(site):
    site.rerun(site.run(state="REQUEUED", **KILLED))
    site.run()
    site.run(mode=None)
    site.run(mode=Mode.OBSERVE)
    total = site.report().total
    assert (total.jobs, total.oom_rate) == (4, 0.5)


@pytest.mark.parametrize("mode", [Mode.OBSERVE, Mode.ADVISE])
def test_what_enforcing_would_have_done(site, mode):
    site.run(mode=mode, safe_mb=2 * GB, hours=2)
    site.run(mode=mode, safe_mb=2 * GB, peak_mem_mb=3 * GB)
    site.run(mode=mode, safe_mb=2 * GB, needed_mem_mb=3 * GB)
    site.run(mode=mode, safe_mb=2 * GB, peak_mem_mb=None)
    site.run(mode=mode, safe_mb=2 * GB, reason=Reason.NO_REQUEUE)
    site.run(mode=mode)
    report = site.report()
    total = report.total
    assert (total.observed, total.would_cut, total.would_kill) == (6, 3, 2)
    assert (total.would_save_gb_hours, total.saved_gb_hours, total.cut) == (12 - 2 - 2, 0, 0)
    assert report.peaks == {"cut": [0] * 11, "would_cut": [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 2]}
    assert {name: one.waste_gb_hours for name, one in report.left_alone.items()} == {
        "no_requeue": 7
    }


def test_gpu_moves(site):
    moved = {"gpus": 2, "req_vram_mb": 80 * GB, "given_vram_mb": 20 * GB}
    site.run(hours=3, **moved)
    site.rerun(site.run(state="REQUEUED", out_of_vram=True, **moved))
    site.run(gpus=1, req_vram_mb=80 * GB, out_of_vram=True, state="FAILED")
    total = site.report().total
    assert (total.jobs, total.gpu_moved, total.gpu_killed, kills(total)) == (3, 2, 1, (1, 0, 0))
    assert (total.gpu_moved_hours, total.vram_saved_gb_hours) == (6, 6 * 60 - 2 * 20)
    assert (total.cut, total.saved_gb_hours) == (0, -8)


def test_staging_counts_each_directory_once_on_each_node(site):
    job = site.run(account="neuro")
    atlas = {"role": "in", "path": "/atlas", "tier": "/local", "bytes_in": 3 * BYTES_A_GB}
    results = {"role": "out", "path": "/out", "tier": "/local", "unsaved": "disk full"}
    site.stage(job, atlas | {"seconds_in": 900}, results)
    site.stage(job, atlas | {"cached": True}, node="n2", by="step")
    saved = {"unsaved": None, "bytes_out": BYTES_A_GB, "seconds_out": 900}
    site.stage(job, results | saved, by="agent")
    site.stage(site.run(), {"role": "in", "path": "/big", "unstaged": "no room"}, results)
    accounts = site.report().groups["account"]
    neuro, lab = accounts["neuro"], accounts["lab"]
    assert (neuro.staged, neuro.staged_in_gb, neuro.cached_gb, neuro.staged_out_gb) == (1, 3, 3, 1)
    assert (neuro.staging_hours, neuro.unsaved_directories) == (0.5, 0)
    assert (lab.unstaged_directories, lab.unsaved_directories) == (1, 1)


@pytest.mark.parametrize("wrong", [{"seconds_in": float("nan")}, {"bytes_in": -(10**30)}])
def test_a_nonsensical_report_of_staging_spoils_nothing(site, wrong):
    directory = {"role": "in", "path": "/atlas", "tier": "/local", "bytes_in": BYTES_A_GB}
    site.stage(site.run(), directory)
    site.stage(site.run(), directory | wrong)
    site.stage(site.run(user="someone else"), directory)
    assert site.report().total.staged_in_gb == 1


def test_every_grouping_adds_up_to_the_total_across_batches(site):
    site.run(user="ada", account=None, given_mem_mb=7 * GB)
    site.run(user="bo", partition="gpu", given_mem_mb=2 * GB, end=NOON + 2 * HOUR)
    with site.history._database.writing() as database:  # as after old jobs were pruned
        database.execute("UPDATE sqlite_sequence SET seq = ?", [report_rows.IDS_A_BATCH - 1])
    for user in ("ada", "cy"):
        site.run(user=user)
    report = site.report()
    assert [(n, one.jobs) for n, one in report.groups["user"].items()] == [
        ("bo", 1), ("ada", 2), ("cy", 1),
    ]  # fmt: skip
    assert "(unknown)" in report.groups["account"]
    assert list(report.shortened(1).groups["user"]) == ["bo", "(others)"]
    for by_name in (*report.groups.values(), report.shortened(1).groups["user"], report.course):
        assert sum(by_name.values(), Totals()) == report.total
    assert [one.jobs for one in report.course.values()] == [3, 0, 1]
    assert site.report(user="ada", account="lab").total.jobs == 1
    assert site.report(partition="gpu").total.saved_gb_hours == 6
    assert site.report(user="' OR 1 --").total.jobs == 0


def test_what_automatic_staging_gained_is_counted_for_the_jobs_own_user(site):
    ada, bo = site.run(user="ada"), site.run(user="bo")
    gains = [("ada", ada.job_id, None, HOUR), ("bo", bo.job_id, 2 * HOUR, None)]
    with site.staged._database.writing() as database:
        insert = f"INSERT INTO gains VALUES (?, ?, {NOON}, ?, ?)"
        database.executemany(insert, [*gains, ("bo", ada.job_id, HOUR, HOUR)])
    assert {
        user: (one.staging_saved_hours, one.would_stage, one.would_stage_saving_hours)
        for user, one in site.report().groups["user"].items()
    } == {"ada": (1, 0, 0), "bo": (0, 1, 2)}


def test_a_job_that_ends_while_the_report_is_read_is_left_for_the_next(site):
    site.run()
    with report_rows.open_report_rows(site.folder, site.report().question.model_dump()) as rows:
        site.run(end=NOON + 2 * HOUR)
        assert [list(batch["end"]) for batch in rows.runs(lambda done, total: None)] == [[NOON]]


def test_periods_that_meet_share_no_job(site):
    for end in (NOON - 1, NOON, NOON + 1):
        site.run(end=end)
    assert (site.report(until=NOON).total.jobs, site.report(since=NOON).total.jobs) == (1, 2)


def test_days_are_the_calendars_when_the_clocks_change(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        for day in (27, 29, 31):
            site.run(end=int(datetime(2026, 3, day, 23, 30).timestamp()))
        course = {
            f"{datetime.fromtimestamp(t):%d %H}": v.jobs for t, v in site.report().course.items()
        }
    time.tzset()
    assert course == {"27 00": 1, "28 00": 0, "29 00": 1, "30 00": 0, "31 00": 1}


@pytest.mark.parametrize(
    ("since", "until", "first", "last"),
    [
        ("2025-12", "2025-12", "2025-12-01", "2026-01-01"),
        ("2026-02-01", "2026-2-28", "2026-02-01", "2026-03-01"),
        ("2026-02-01T09:30", "2026-02-01 10:00:05", "2026-02-01T09:30", "2026-02-01T10:00:05"),
        ("yesterday", "Today", "2026-03-09", "2026-03-11"),
        ("now-1week", "12h", "2026-03-03T12:00", "2026-03-10"),
        ("7d", "now", "2026-03-03T12:00", "2026-03-10T12:00:01"),
    ],
)
def test_a_period_takes_in_the_whole_of_its_last_day(since, until, first, last):
    edges = period(since, until, datetime.fromtimestamp(NOON))
    assert edges == tuple(datetime.fromisoformat(edge).timestamp() for edge in (first, last))


@pytest.mark.parametrize("since", ["", "3m", "03/04/2026", "2026-13", "2026-02-30", "2027-01", "7"])
def test_a_time_that_is_unclear_is_refused(since):
    with pytest.raises(SfitError, match="--since"):
        period(since, "now", datetime.fromtimestamp(NOON))
