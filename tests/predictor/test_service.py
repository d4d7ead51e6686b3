import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.predictor.workloads import REQUEST_MB, job, pipeline, ran, sample_job

NEW = sample_job("merge", 9999)


def test_refresh_says_whether_anything_is_new(site):
    assert not site.predictor.refresh()
    site.history.add(pipeline(1))
    assert site.predictor.refresh()
    assert not site.predictor.refresh()


def test_a_restart_decides_alike(trained_site, open_site):
    trained_site.add(pipeline(50, first=300))
    trained_site.kill(NEW, 1000)
    after, before = open_site().estimate(NEW), trained_site.estimate(NEW)
    assert (after.source, after.why.split(" near ")[0]) == ("model", before.why.split(" near ")[0])
    sizes = before.size_mb, before.expected_mb
    assert (after.size_mb, after.expected_mb) == pytest.approx(sizes, rel=1e-3)


def test_asking_changes_no_later_answer(trained_site):
    before = trained_site.estimate(NEW)
    for sample in range(50):
        trained_site.estimate(sample_job("merge", 5000 + sample), tasks=10)
    assert trained_site.estimate(NEW) == before


def test_cut_siblings_bring_caution_until_they_end(trained_site):
    before = trained_site.size(NEW)
    array = sample_job("merge", 5000, decision_id="d1")
    trained_site.predictor.note_cut(array, before, trained_site.now, tasks=50)
    assert (trained_site.size(NEW) or REQUEST_MB) > before
    trained_site.add(ran(array, None, trained_site.now + task) for task in range(50))
    assert trained_site.size(NEW) == before


def test_a_job_restored_to_its_request_is_no_longer_at_risk(trained_site):
    before, array = trained_site.size(NEW), sample_job("merge", 5000, decision_id="d1")
    for size_mb in (before, REQUEST_MB):
        trained_site.predictor.note_cut(array, size_mb, trained_site.now, tasks=50)
    assert trained_site.size(NEW) == before


def test_usual_nodes_are_those_of_the_last_like_run(site):
    site.run(job(cpus=64, nodes=4), 1000)
    site.run(job(cpus=64, nodes=2), None)
    assert site.predictor.usual_nodes(job(cpus=64, nodes=None)) == 2
    assert site.predictor.usual_nodes(job(cpus=32, nodes=None)) is None


def test_a_script_is_known_by_its_stored_form(site):
    for token in ("a", "b", "c"):
        site.run(job(f"export HF_TOKEN=hf_{token * 34}\n./run \udc80", name="\udcff"), 1000)
    assert site.size(job(f"export HF_TOKEN=hf_{'d' * 34}\n./run \udc80"))


def test_a_reason_says_nothing_of_other_users(trained_site):
    why = trained_site.estimate(sample_job("merge", 1, user="bob")).why
    assert why.startswith("its request and the site's earlier jobs")


@pytest.mark.parametrize(
    "fields",
    [
        {"script": "\0\udc80" * 20_000},
        {"script": "9" * 65_536, "arguments": "-Xmx" + "9" * 999},
        {"script": "#SBATCH " * 8000, "name": "(" * 9999},
        {"script": "", "name": None, "user": None, "cpus": None, "nodes": None},
        {"req_mem_mb": 1, "time_limit_s": 0, "cpus": 0},
        {"req_mem_mb": 2.0**60, "input_bytes": 2**62, "time_limit_s": 2**40},
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_job_gets_a_lawful_answer(trained_site, fields):
    asked = job(**fields)
    for _ in range(2):
        size_mb = trained_site.size(asked)
        assert size_mb is None or 256 <= size_mb < asked.req_mem_mb
        trained_site.run(asked, 500)


def test_sizing_goes_on_while_history_is_locked(trained_site):
    with closing(sqlite3.connect(trained_site.state_dir / "history.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert not trained_site.predictor.refresh()
        assert trained_site.size(NEW)


@pytest.mark.slow
def test_sizing_is_safe_beside_a_refresh(trained_site):
    trained_site.history.add(pipeline(1000, first=300))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            refreshing, sizes = pool.submit(trained_site.predictor.refresh), []
            while not sizes or not refreshing.done():
                sizes.append(trained_site.size(NEW))
    finally:
        sys.setswitchinterval(interval)
    assert refreshing.result()
    assert min(sizes) > 1500


def test_runs_that_were_stored_without_called_files_size_a_job_until_one_has_them(site):
    small, large = (job(called=f"==> a.yaml <==\nrows: {rows}\n") for rows in (1000, 10_000))
    site.run(job(), 1000, 1000, 1000)
    assert site.size(small, grows=True) == 1064
    site.run(small, 1000, 1000, 1000)
    assert (site.size(small, grows=True), site.size(large, grows=True)) == (1064, None)
