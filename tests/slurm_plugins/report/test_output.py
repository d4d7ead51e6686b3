"""sfit report, run as an admin runs it."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import pytest

from predictor import History
from slurm_plugins.config import Mode
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report.html import savings_page
from slurm_plugins.report.plain_text import as_csv, as_text
from tests.slurm_plugins.report.stores import GB, NOON

HOSTILE = '"><script>$style\x1b[2J\u202e\n'


def test_all_four_forms_agree(sfit_report, site, tmp_path):
    site.run(user="ada", given_mem_mb=2 * GB, hours=1000)
    site.run(user="ζωή")
    site.run(user="later", end=NOON + 40 * 86_400)
    march = ["--since=2026-03", "--until=2026-03"]
    text = sfit_report(site.folder, *march, "--html", tmp_path / "page.html").stdout
    assert text.startswith("2 jobs: all users, 2026-03-01 to 2026-03-31\n")
    assert text.endswith(f"Wrote the web page to {tmp_path}/page.html.\n")
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "These jobs reserved 75% less memory than they asked for" in shown
        assert "6,000" in shown
    answer = json.loads(sfit_report(site.folder, *march, "--json").stdout)
    saved = [(row["user"], row["saved_gb_hours"]) for row in answer["by_user"]]
    assert saved == [("ada", 6000), ("ζωή", 0)]
    rows = csv.DictReader(
        io.StringIO(sfit_report(site.folder, *march, "--csv", "--by=user").stdout)
    )
    assert [(row["name"], float(row["saved_gb_hours"])) for row in rows] == saved


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--since", "last spring"], "--since last spring: not a time"),
        (["--user", ""], "--user: "),
        (["--account", "\udcff"], "--account: "),
        (["--csv", "--json"], "choose one"),
        (["--html", "/nonexistent/page.html"], "/nonexistent/page.html"),
    ],
)
def test_a_mistake_gets_one_line(sfit_report, site, args, cause):
    done = sfit_report(site.folder, *args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_a_store_that_is_missing_newer_or_damaged_is_named(sfit_report, site, tmp_path):
    assert "no history" in sfit_report(tmp_path / "typo").stderr
    assert not (tmp_path / "typo").exists()
    with closing(sqlite3.connect(site.folder / "staging.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "staging.db: format 99" in sfit_report(site.folder).stderr
    History(tmp_path).close()
    (tmp_path / "decisions.db").write_text("not a database " * 100)
    assert "decisions.db" in sfit_report(tmp_path).stderr


def test_imported_jobs_alone_will_do_and_an_empty_period_says_where_they_are(
    sfit_report, site, tmp_path
):
    with History(tmp_path) as history:
        history.add([site.run(mode=None)])
    empty = sfit_report(tmp_path, "--since=2020-01", "--until=2020-01", "--html", tmp_path / "p")
    assert "The stored jobs ended 2026-03-10" in empty.stdout
    assert "No jobs ended" in (tmp_path / "p").read_text()
    assert "changed no job" in sfit_report(tmp_path, "--since=2026-03", "--until=2026-03").stdout
    assert not (tmp_path / "decisions.db").exists()


def test_observing_is_never_passed_off_as_a_saving(site):
    site.run(mode=Mode.OBSERVE, safe_mb=2 * GB)
    report = site.report()
    for shown in (as_text(report), savings_page(report)):
        assert "In enforce mode, these jobs would have reserved 75% less memory" in shown
        assert "GB-hours saved" not in shown
    site.run(given_mem_mb=4 * GB)
    report = site.report()
    for shown in (as_text(report), savings_page(report)):
        assert "These jobs reserved 25% less memory" in shown
        assert "GB-hours it would save" in shown


def test_a_reason_and_a_kill_are_given_in_plain_words(site):
    site.run(reason=Reason.OPTED_OUT)
    site.run(given_mem_mb=2 * GB, state="OUT_OF_MEMORY")
    for shown in (as_text(site.report()), savings_page(site.report())):
        assert Reason.OPTED_OUT.value in shown
        assert "Kills and reruns" in shown
        assert not any(word in shown for word in ("opted_out", "Rescue", "rescues"))


def test_more_kills_than_the_budget_allows_are_said_plainly(site):
    site.run(given_mem_mb=2 * GB)
    assert "within the budget of 0.5%" in as_text(site.report())
    site.run(given_mem_mb=2 * GB, state="OUT_OF_MEMORY")
    assert "50.00% of jobs, over the budget of 0.5%" in as_text(site.report())
    assert 'class="figure alarm">50.00%' in savings_page(site.report())


def test_growth_is_no_fault_and_delays_have_their_own_budget(site):
    grown = {"given_mem_mb": GB, "could_grow": True, "grown_mem_mb": 2 * GB}
    site.run(waited_s=5, **grown)
    assert "over the budget" not in as_text(site.report()) + savings_page(site.report())
    site.run(waited_s=900, submit=NOON - 7200, **grown)
    for shown in (as_text(site.report()), savings_page(site.report())):
        assert "50.00% of jobs, over the budget of 1%" in shown
        assert "Median wait" in shown


@pytest.mark.parametrize("facts", [{"hours": 0}, {"req_mem_mb": None}, {"given_mem_mb": 2 * GB}])
def test_the_page_stands_alone_and_names_stay_text(site, facts):
    site.run(user=HOSTILE, account=HOSTILE, **facts)
    site.run(account=HOSTILE, **facts)
    report = site.report(account=HOSTILE)
    html, text = savings_page(report), as_text(report)
    assert html.count("&#34;&gt;&lt;script&gt;$style\\x1b[2J\\u202e\\n") == 3
    assert not any(outside in html for outside in ("<script", "src=", "url(", "http:", "https:"))
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("\t=1", "\\t=1"),
        ("a;=1+1", "a;'=1+1"),
        ('a,"b\r\n=1', 'a,"b\\r\\n=1'),
        ("gpu-a100", "gpu-a100"),
    ],
)
def test_no_name_is_a_formula_in_the_csv(site, name, cell):
    site.run(account=name, given_mem_mb=9 * GB)
    rows = list(csv.DictReader(io.StringIO(as_csv(site.report()))))
    assert [row["by"] for row in rows] == ["total", "user", "account", "partition"]
    assert (rows[2]["name"], rows[2]["saved_gb_hours"]) == (cell, "-1")
