from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor import Growth, Job, Rerun, Settings, replay, workload_replay
from predictor.model import fitting, trees
from predictor.timeline import decided_at
from tests.predictor.workloads import REQUEST_MB, START, job, pipeline, ran

PEAKS = st.none() | st.sampled_from([5, 900, 1000, 1100, 4000, 20_000])
STATES = st.sampled_from(["COMPLETED"] * 6 + ["FAILED", "OUT_OF_MEMORY"])
MOMENTS = st.sampled_from(["start", "submit"])
WORKLOAD = [
    replace(one, start=one.start + 40 * (number % 3))
    for number, one in enumerate(pipeline(45, spread=0.4))
] + [ran(job(), 1000, START + 150 * number + 1, 100) for number in range(15)]


def grows_or_is_rerun(asked):
    return Rerun() if asked.name.startswith("count") else Growth(8 * REQUEST_MB)


def waits_if_short(ended):
    is_short = ended.could_grow and (ended.peak_mem_mb or 0) > ended.given_mem_mb
    return [replace(ended, waited_s=600, end=ended.end + 600) if is_short else ended]


@cache
def replayed_in_full(jobs, at):
    """With thresholds so low that these few jobs also fit trees and tune the networks."""
    with (
        mock.patch.multiple(fitting, LEAST_TO_FIT=20, EXAMPLES_PER_STEP=10),
        mock.patch.object(trees, "ROUNDS", 5),
    ):
        return list(replay(jobs, Settings(), at, rules=grows_or_is_rerun, waits=waits_if_short))


def decisions(jobs, at, before):
    replayed = replayed_in_full(tuple(jobs), at)
    return {one.job.job_id: one.estimate for one in replayed if decided_at(one.job, at) < before}


@pytest.mark.slow
@settings(max_examples=20, deadline=None)
@given(st.integers(0, 3000), MOMENTS, st.data())
def test_the_future_changes_no_decision(elapsed_s, at, data):
    """Of a running job, its outcome is the future. Of one not yet sized, everything is."""
    now = START + elapsed_s

    def changed(one):
        if one.end < now:
            return one
        one = replace(one, peak_mem_mb=data.draw(PEAKS), state=data.draw(STATES))
        if decided_at(one, at) >= now:
            moved = now + data.draw(st.integers(0, 500))
            asked = {"req_mem_mb": data.draw(PEAKS), "script": data.draw(st.text(max_size=9))}
            one = replace(one, submit=moved, start=moved, name="align_1", **asked)
        return replace(one, end=max(now, one.start) + data.draw(st.integers(0, 500)))

    assert decisions(map(changed, WORKLOAD), at, now) == decisions(WORKLOAD, at, now)


def test_a_second_process_changes_no_decision(monkeypatch):
    monkeypatch.setattr(workload_replay, "MOST_IN_BATCH", 2)
    on = {"rules": grows_or_is_rerun, "waits": waits_if_short}
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        counted = mock.Mock(wraps=executor)
        elsewhere = list(replay(WORKLOAD, Settings(), executor=counted, **on))
    assert counted.submit.called
    assert elsewhere == list(replay(WORKLOAD, Settings(), **on))


def test_equal_jobs_share_a_forecast_only_until_more_is_known(monkeypatch):
    monkeypatch.setattr(workload_replay, "BATCH_SHARE", 100)
    scriptless = job(script=None)
    ended = [ran(scriptless, 1000, START, 100), ran(scriptless, 4000, START + 1, 330)]
    tasks = [ran(scriptless, 1000, START + at, 5000) for at in (200, 300, 350, 1000)]
    replayed = replay(ended + tasks, Settings(), "submit", rules=lambda _: Growth(64_000))
    first, soon, after_a_run, much_later = [one.estimate.expected_mb for one in replayed][2:]
    assert first == soon != after_a_run != much_later


def test_a_killed_job_shows_its_peak_only_after_its_rerun():
    def later_decisions(peak_mb):
        steady = [ran(job(), 1000, START + at) for at in (0, 10, 20)]
        killed = ran(job(), peak_mb, START + 100, seconds=100)
        probes = [ran(job(), None, START + at) for at in (150, 250, 350)]
        return [one.estimate for one in replay([*steady, killed, *probes], Settings())][4:]

    running, rerunning, ended = later_decisions(5000)
    assert later_decisions(9000)[:2] == [running, rerunning]
    assert running.size_mb < 1300 < 2400 <= rerunning.size_mb
    assert ended.size_mb is None


def test_sizing_at_start_learns_from_siblings_that_ended_meanwhile():
    queued = [replace(ran(job(), 1000, START + 60 * turn), submit=START) for turn in range(6)]
    for at, cut in (("submit", 0), ("start", 3)):
        assert sum(bool(one.estimate.size_mb) for one in replay(queued, Settings(), at)) == cut


def test_every_job_gets_an_answer_in_the_order_of_deciding():
    jobs = [*pipeline(30), Job(job_id="bare"), job(job_id="pending", submit=START + 1)]
    reports = []
    replayed = list(replay(reversed(jobs), Settings(), progress=lambda *done: reports.append(done)))
    assert [one.job for one in replayed] == [jobs[30], jobs[0], jobs[31], *jobs[1:30]]
    assert replayed[0].estimate.size_mb is replayed[2].estimate.size_mb is None
    assert reports[-1] == (32, 32)
    assert list(replay([], Settings())) == []


@pytest.mark.slow
@pytest.mark.parametrize("oom_budget", [0.005, 0.02])
def test_the_budget_holds_through_drift(oom_budget):
    """Every 300 jobs, all peaks change by half or more."""
    jobs = [
        one
        for era, scale in enumerate([0.5, 1, 0.4, 0.8])
        for one in pipeline(300, spread=0.25, seed=era, first=300 * era, scale=scale)
    ]
    replayed = replay(jobs, Settings(oom_budget=oom_budget, encoder="none"))
    sizes = [(one.estimate.size_mb or REQUEST_MB, one.job.peak_mem_mb) for one in replayed]
    assert sum(size < peak for size, peak in sizes) <= 2 * oom_budget * len(jobs)
    assert sum(size for size, _ in sizes) < 0.6 * REQUEST_MB * len(jobs)


@pytest.mark.slow
def test_jobs_that_grow_are_booked_near_their_use_until_nodes_report_waits():
    jobs = list(pipeline(400, spread=0.25))

    def later_half(**nodes):
        replayed = replay(jobs, Settings(encoder="none"), rules=lambda _: Growth(64_000), **nodes)
        return np.array(
            [(one.estimate.size_mb or REQUEST_MB, one.job.peak_mem_mb) for one in replayed][200:]
        ).T

    booked, used = later_half()
    assert booked.sum() < 1.25 * used.sum()
    booked_after_waits, _ = later_half(waits=waits_if_short)
    assert (booked_after_waits < used).sum() < 2 / 3 * (booked < used).sum()


def test_a_job_that_the_rules_leave_alone_is_not_cut_but_is_learned_from():
    runs = [ran(job(), 1000, START + 60 * turn, job_id=str(turn)) for turn in range(5)]
    replayed = replay(
        runs, Settings(), rules=lambda one: Growth(64_000) if one.job_id == "4" else None
    )
    assert [one.estimate.size_mb for one in replayed] == [None, None, None, None, 1064]
