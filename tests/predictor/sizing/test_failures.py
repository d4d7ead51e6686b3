"""The last defence, through the live predictor and its store."""

import random
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest

from predictor import PredictorError
from predictor.estimate import STOPPED, UNCUT_AFTER_FAILURE
from predictor.past.similarity import profile
from predictor.sizing.failures import EARLY_FAILURE_S, Failures
from predictor.store import retention
from predictor.store.history import digest
from predictor.store.stopped_scripts import StoppedScripts
from tests.predictor.workloads import REQUEST_MB, START, job, ran

SCRIPT = job()


@pytest.fixture
def site(site):
    site.run(SCRIPT, 100, 100, 100)
    return site


def submit(site, when_cut="COMPLETED", when_uncut="COMPLETED", asked=SCRIPT):
    """Runs it at the size that it is given. Returns whether that was a cut."""
    size_mb = site.size(replace(asked, submit=site.now))
    state = when_cut if size_mb else when_uncut
    site.run(asked, 100, state=state, given_mem_mb=size_mb, could_grow=bool(size_mb))
    return bool(size_mb)


def stop(site):
    assert [submit(site, "FAILED") for _ in range(8)] == [True, False] * 3 + [False] * 2


def why(site, asked=SCRIPT, **fields):
    return site.estimate(replace(asked, **{"submit": site.now} | fields)).why


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT"])
def test_the_run_after_a_cut_one_failed_is_uncut_and_the_next_is_cut_again(site, state):
    assert submit(site, state)
    assert why(site) == why(site, arguments="other", name="other") == UNCUT_AFTER_FAILURE
    assert why(site, user="bob") != UNCUT_AFTER_FAILURE
    assert [submit(site), submit(site)] == [False, True]


@pytest.mark.parametrize("state", ["CANCELLED", "PREEMPTED", "NODE_FAIL", "REQUEUED"])
def test_an_end_that_others_caused_is_no_failure(site, state):
    assert [submit(site, state), submit(site)] == [True, True]


def test_a_workflows_retry_is_uncut_though_its_script_is_new(site):
    first, retry = (job(f"cd work/{n}a/3f; ./align x", name="nf-ALIGN_(s1)") for n in (1, 2))
    site.run(first, 100, state="FAILED", given_mem_mb=300)
    assert why(site, retry) == UNCUT_AFTER_FAILURE
    assert why(site, retry, name="nf-SORT_(s1)") != UNCUT_AFTER_FAILURE


def test_a_stop_outlives_a_restart_and_the_jobs_behind_it(site, open_site, caplog):
    stop(site)
    assert caplog.text.count("stopped cutting 'job.sh' of ada") == 1
    assert not any(submit(site) for _ in range(20))
    assert why(open_site()) == STOPPED
    retention.prune(site.state_dir, jobs_before=site.now + 99)
    later = open_site()
    later.run(SCRIPT, 100, 100, 100)
    assert why(later) == STOPPED
    assert [(one.user, one.name) for one in later.predictor.stopped_scripts] == [("ada", "job.sh")]
    assert caplog.text.count("stopped cutting") == 1


def test_a_lifted_stop_stays_lifted_until_it_is_earned_again(site, open_site):
    stop(site)
    with closing(StoppedScripts(site.state_dir)) as store:
        store.lift(site.predictor.stopped_scripts[0].id, site.now)
        with pytest.raises(PredictorError, match="no stopped script has the id 1"):
            store.lift(1, site.now)
    assert site.predictor.refresh()
    assert open_site().size(SCRIPT)
    stop(site)
    assert why(site) == STOPPED


def test_a_forgotten_users_stop_goes_too(site):
    stop(site)
    retention.note_forgotten(site.state_dir, [(digest("ada"), site.now)])
    retention.prune(site.state_dir)
    site.predictor.refresh()
    assert not site.predictor.stopped_scripts


def test_a_script_that_fails_uncut_too_keeps_its_savings(site):
    assert [submit(site, "FAILED", "FAILED") for _ in range(20)] == [True, False] * 10
    assert all(submit(site) for _ in range(3))


def test_a_script_that_fails_every_other_time_keeps_its_savings(site):
    cuts = [submit(site, state, state) for state in ("FAILED", "COMPLETED") * 30]
    assert any(cuts[-4:])
    assert not site.predictor.stopped_scripts


def test_a_script_that_is_broken_and_fixed_again_and_again_keeps_its_savings(site):
    for _ in range(10):
        assert [submit(site, "FAILED"), submit(site), submit(site)] == [True, False, True]


@pytest.mark.parametrize(
    ("state", "more"),
    [("OUT_OF_MEMORY", {"req_mem_mb": 2 * REQUEST_MB}), ("TIMEOUT", {"time_limit_s": 120})],
)
def test_a_retry_that_asks_for_more_does_not_blame_the_cut(site, state, more):
    for _ in range(10):
        site.run(job(time_limit_s=60), 100, state=state, given_mem_mb=300, could_grow=True)
        site.run(job(**{"time_limit_s": 60} | more), 100)
    assert not site.predictor.stopped_scripts


def test_runs_that_began_before_a_fix_and_fail_late_do_not_blame_the_cut(site):
    began = site.now
    for number in range(10):
        late = ran(SCRIPT, 100, began, site.now - began, state="FAILED", given_mem_mb=300)
        site.add([replace(late, job_id=f"late{number}")])
        submit(site)
    assert not site.predictor.stopped_scripts


@cache
def ended(now, fails, is_cut):
    state = "FAILED" if fails else "COMPLETED"
    return profile(ran(SCRIPT, 100, now, state=state, given_mem_mb=300 * is_cut))


def is_ever_stopped(chance, failing_cut, failing_uncut, runs):
    failures, asked = Failures(), profile(SCRIPT)
    for number in range(runs):
        now = START + 10 * number
        is_cut = number >= 3 and not failures.why_not_to_cut(asked, now)
        fails = chance.random() < (failing_cut if is_cut else failing_uncut)
        if failures.learn(ended(now, fails, is_cut)):
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_scripts_that_fail_at_random_are_seldom_stopped(share):
    chance = random.Random(0)
    assert sum(is_ever_stopped(chance, share, share, 300) for _ in range(100)) <= 1


def test_scripts_that_fail_mostly_when_cut_are_stopped():
    chance = random.Random(0)
    assert all(is_ever_stopped(chance, 0.9, 0.05, 300) for _ in range(50))


def test_one_failed_task_uncuts_its_array_only_until_another_succeeds(site):
    array = replace(SCRIPT, submit=site.now, decision_id="array")

    def end(task, state):
        site.now += 10
        times = {"start": array.submit, "end": site.now}
        site.add([replace(array, job_id=f"7_{task}", state=state, given_mem_mb=300, **times)])

    end(1, "FAILED")
    assert not site.size(array, tasks=5000)
    end(2, "COMPLETED")
    assert site.size(array, tasks=5000)
    end(3, "FAILED")
    assert site.size(array, tasks=5000)

    retry = replace(SCRIPT, submit=site.now, decision_id="retry")
    assert not site.size(retry)
    site.predictor.note_uncut(retry)
    assert not site.size(retry)
    assert site.size(replace(retry, decision_id="another"))


def test_a_nodes_report_of_a_failure_holds_until_accounting_has_the_job(site):
    failing = replace(SCRIPT, job_id="9", decision_id="d9")
    site.predictor.note_failing(failing, site.now)
    assert why(site) == UNCUT_AFTER_FAILURE
    assert site.predictor.size(SCRIPT, site.now + EARLY_FAILURE_S).size_mb
    site.add([ran(failing, 100, site.now, job_id="9", state="CANCELLED", given_mem_mb=300)])
    assert site.size(SCRIPT)
