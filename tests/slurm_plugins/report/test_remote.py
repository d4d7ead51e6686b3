"""The service's end of a report."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.report import remote
from slurm_plugins.report.figures import Totals
from slurm_plugins.report.query import LAST_SECOND
from slurm_plugins.report.totals import report_on
from tests.slurm_plugins.report.stores import BUDGETS, GB

EVER = {"since": 0, "until": LAST_SECOND}
NAMELESS_UID = 1_999_999


def answered(site, uid, is_admin, **question):
    answer = remote.ReportRunner(site.folder).answer(uid, is_admin, EVER | question, BUDGETS)
    return remote.unpack(answer["report"])


@pytest.mark.slow
def test_an_admin_gets_what_the_store_would_give_and_a_user_their_own(site, monkeypatch):
    def make_here(_runner, question, *budgets):
        return remote.pack(report_on(site.folder, question, BUDGETS))

    site.run(user="ada", account="secret", given_mem_mb=2 * GB)
    site.run(user=str(NAMELESS_UID))
    assert answered(site, 0, True) == site.report()
    monkeypatch.setattr(remote.ReportRunner, "_make", make_here)  # one real child is enough
    assert answered(site, NAMELESS_UID, False) == site.report(user=str(NAMELESS_UID))
    nothing = answered(site, NAMELESS_UID, False, account="secret")
    assert (nothing.total, nothing.ends) == (Totals(), None)
    with pytest.raises(SfitError, match="your own jobs only"):
        answered(site, NAMELESS_UID, False, user="ada")


@pytest.mark.parametrize("question", [None, [], {}, EVER | {"until": 10**30}, EVER | {"user": 1}])
def test_a_malformed_question_is_refused(site, question):
    with pytest.raises(SfitError):
        remote.ReportRunner(site.folder).answer(0, True, question, BUDGETS)


@pytest.mark.slow
def test_a_child_that_fails_or_overruns_is_one_line(site, tmp_path, monkeypatch):
    with pytest.raises(SfitError, match=r"the report failed: .*unable to open"):
        remote.ReportRunner(tmp_path).answer(0, True, EVER, BUDGETS)
    monkeypatch.setattr(remote, "WORK_TIMEOUT_S", 0.001)
    with pytest.raises(SfitError, match="shorten the period"):
        answered(site, 0, True)


def test_reports_cannot_take_all_the_workers(site, monkeypatch):
    reporter, started, go_on = remote.ReportRunner(site.folder), Semaphore(0), Event()
    monkeypatch.setattr(reporter, "_make", lambda *_: started.release() or go_on.wait(30))

    def ask(uid):
        return reporter.answer(uid, True, EVER, BUDGETS)

    with ThreadPoolExecutor() as threads:
        for uid in range(remote.MOST_AT_ONCE):
            threads.submit(ask, uid)
            assert started.acquire(timeout=30)
            assert ask(uid) == {"busy": True}
        assert ask(99) == {"busy": True}
        go_on.set()
    assert "report" in ask(0)


def test_names_that_do_not_fit_in_an_answer_are_summed(site, monkeypatch):
    for number in range(60):
        site.run(user=os.urandom(40).hex(), given_mem_mb=GB + number)
    monkeypatch.setattr(remote, "MOST_PACKED_BYTES", 3000)
    whole = site.report()
    packed = remote.pack(whole)
    users = remote.unpack(packed).groups["user"]
    *named, last = users
    assert len(packed) <= 3000
    assert (named, last) == (list(whole.groups["user"])[: len(named)], "(others)")
    assert len(named) > 10
    assert sum(one.jobs for one in users.values()) == 60
