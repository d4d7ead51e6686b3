import os
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from predictor import History, Job, PredictorError
from predictor.past.similarity import profile
from predictor.store.history import HISTORY
from predictor.store.recent_jobs import RecentJobs
from predictor.store.sqlite import Database
from tests.predictor.workloads import START, job, pipeline, ran

SERVICE_UID = 4242


def sql(state_dir, statement):
    with closing(sqlite3.connect(state_dir / "history.db")) as connection, connection:
        return connection.execute(statement).fetchall()


def test_jobs_come_back_as_they_were_stored(tmp_path):
    jobs = [*pipeline(2100), Job(job_id="bare", out_of_memory=True, input_bytes=2**40)]
    with History(tmp_path) as history:
        assert history.add(iter(jobs)) == len(jobs)
    with History(tmp_path) as history:
        assert list(history.jobs()) == jobs


@pytest.mark.parametrize("submit", [START, None])
def test_adding_an_attempt_again_changes_nothing(site, submit):
    first = replace(ran(job(), 100, START), submit=submit)
    assert site.history.add([first, first]) == 1
    assert site.history.add([replace(first, peak_mem_mb=999)]) == 0
    assert list(site.history.jobs()) == [first]
    assert site.history.has(first.job_id, submit)


def test_a_reused_id_is_another_attempt(site):
    site.history.add([ran(job(), 100, START, job_id="7"), ran(job(), 100, START + 9, job_id="7")])
    assert len(site.history) == 2
    assert not site.history.has("7", START + 1)


def test_attempts_without_a_submit_time_are_told_apart_by_their_start(site):
    attempts = [Job(job_id="7", start=START + at, peak_mem_mb=100) for at in (0, 9, 9)]
    assert site.history.add(attempts) == 2


def test_stored_readings_give_the_profile_that_the_job_itself_does(site):
    jobs = [ran(job(arguments=f"--size {n} --password swordfish"), 100, START - n) for n in (1, 9)]
    site.history.add(jobs)
    sql(site.state_dir, "UPDATE jobs SET arguments_reading = NULL WHERE id = 1")
    with closing(RecentJobs(site.state_dir)) as recent_jobs:
        found = [replace(ended, job=None) for ended in recent_jobs.new_jobs(scripts=0)]
    assert found == [replace(profile(ended), job=None) for ended in reversed(jobs)]


def test_secrets_never_reach_the_disk(site):
    site.run(job("export DB_PASSWORD=hunter2hunter2\n./run", arguments="--password swordfish"), 100)
    stored = b"".join(path.read_bytes() for path in site.state_dir.iterdir())
    assert b"./run" in stored
    assert b"hunter2" not in stored
    assert b"swordfish" not in stored


def test_a_script_is_stored_once(site):
    site.run(job(), 100, 100, 100)
    assert sql(site.state_dir, "SELECT count(*) FROM scripts") == [(1,)]


def test_files_are_private(site):
    site.run(job(), 100)
    assert stat.S_IMODE(site.state_dir.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in site.state_dir.iterdir()} == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_what_root_writes_belongs_to_the_owner_of_the_directory(tmp_path, open_site):
    (tmp_path / "state").mkdir()
    os.chown(tmp_path / "state", SERVICE_UID, SERVICE_UID)
    site = open_site()
    site.add(pipeline(20))
    site.train()
    owners = {path.name: path.stat().st_uid for path in site.state_dir.rglob("*")}
    assert {"history.db-wal", "history.db-shm", "current", "model.json"} <= owners.keys()
    assert set(owners.values()) == {SERVICE_UID}


def test_writers_that_start_together_lose_nothing(tmp_path):
    def write(writer):
        with History(tmp_path) as history:
            return history.add(pipeline(50, first=50 * writer))

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(write, range(6))) == 300
    assert sql(tmp_path, "SELECT count(*) FROM jobs") == [(300,)]


def test_an_older_format_is_migrated(site):
    site.run(job(), 100)
    added = "ALTER TABLE jobs ADD COLUMN note TEXT DEFAULT 'new'"
    later = replace(HISTORY, migrations=(*HISTORY.migrations, added))
    for _ in range(2):
        Database(site.state_dir, later).close()
    assert sql(site.state_dir, "SELECT note FROM jobs") == [("new",)]


def test_a_newer_format_is_refused(tmp_path):
    sql(tmp_path, "PRAGMA user_version = 99")
    with pytest.raises(PredictorError, match=r"format 99 is newer.*upgrade"):
        History(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "history.db").write_text("not a database\n" * 100)
    with pytest.raises(PredictorError, match=r"history\.db: .*backup"):
        History(tmp_path)


def test_a_full_disk_is_reported_and_loses_nothing_stored(site):
    site.run(job(), 100)
    site.history._database.query("PRAGMA max_page_count = 1")
    with pytest.raises(PredictorError, match="full"):
        site.history.add(pipeline(500))
    assert len(site.history) == 1


def test_a_number_too_large_to_store_is_refused(site):
    with pytest.raises(PredictorError, match="too large"):
        site.history.add([Job(job_id="1", cpus=2**70)])


def test_a_format_that_no_release_wrote_is_refused_and_left_as_it_is(tmp_path):
    sql(tmp_path, "PRAGMA user_version = 3")
    with pytest.raises(PredictorError, match="no release wrote format 3"):
        History(tmp_path)
    assert sql(tmp_path, "PRAGMA user_version") == [(3,)]


def test_format_4_opens_with_cuts_that_were_limits_and_takes_jobs_that_grew(tmp_path):
    Database(tmp_path, replace(HISTORY, migrations=())).close()
    columns = "job_id, arguments, req_mem_mb, given_mem_mb"
    sql(tmp_path, f"INSERT INTO jobs ({columns}) VALUES ('7', '', 4000, 300)")
    new = ran(job(), 900, START, given_mem_mb=300, could_grow=True, grown_mem_mb=950, waited_s=2)
    with History(tmp_path) as history:
        history.add([new])
        assert list(history.jobs()) == [Job(job_id="7", req_mem_mb=4000, given_mem_mb=300), new]


def test_workflow_jobs_of_format_5_get_their_task(tmp_path):
    run = "9a1b2c3d-1111-4222-8333-444455556660"
    rows = [
        (run, "python -m snakemake --target-jobs 'step2:sample=a' --cores 1", "step2"),
        (run, "something else", None),
        ("nf-QC_(a)", "nxf_main() { :; }", "nf-QC_(a)"),
        ("nf-core", "nextflow run", None),
        ("dask-worker", "python", "dask-worker (/p)"),
    ]
    old = Database(tmp_path, replace(HISTORY, migrations=HISTORY.migrations[:1]))
    for n, (name, text, _) in enumerate(rows):
        old.query("INSERT INTO scripts VALUES (?, ?, '', ?)", n, n, text)
        columns = "script_id, job_id, name, workdir, state"
        old.query(f"INSERT INTO jobs ({columns}) VALUES (?, ?, ?, '/p', 'CANCELLED')", n, n, name)
    old.close()
    with History(tmp_path) as history:
        jobs = list(history.jobs())
    assert [(job.name, job.script, job.task) for job in jobs] == rows
    assert [job.is_complete for job in jobs] == [False] * 4 + [True]
