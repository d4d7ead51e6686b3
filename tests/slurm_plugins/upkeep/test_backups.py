import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from predictor import History, Models, Settings, train
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep import backups, prune
from slurm_plugins.upkeep.backups import restore
from tests.predictor.workloads import START, job, pipeline, ran

SERVICE_UID = 4242


@pytest.fixture
def state(tmp_path):
    state = tmp_path / "a state?"
    with History(state) as history:
        history.add([*pipeline(20), ran(job(user="bob"), 100, START - 9)])
    train(state, Settings())
    with closing(sqlite3.connect(state / "other.db")) as other:
        other.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (7)")
    return state


@pytest.fixture
def backup(state, tmp_path):
    return backups.back_up(state, tmp_path / "backups", None, None)


def jobs(state):
    with History(state) as history:
        return list(history.jobs())


@pytest.mark.slow
def test_a_lost_state_directory_comes_back_whole(state, tmp_path):
    def sfit(*arguments):
        argv = [Path(sys.executable).with_name("sfit"), "--config", config, "--state", state]
        return json.loads(subprocess.check_output([*argv, *arguments, "--json"]))

    (config := tmp_path / "site.toml").write_text("floor_mb = 300")
    before = jobs(state), sfit("model", "list")
    backup = Path(sfit("backup", tmp_path / "backups")["backup"])
    shutil.rmtree(state)
    assert sfit("restore", backup) == {"replaced": None, "config_differs": False}
    assert (jobs(state), sfit("model", "list")) == before
    with closing(sqlite3.connect(state / "other.db")) as other:
        assert other.execute("SELECT x FROM t").fetchall() == [(7,)]
    with closing(sqlite3.connect(state / "history.db")) as history:
        assert history.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert (backup / "slurmfit.toml").read_text() == "floor_mb = 300"
    assert not any(path.stat().st_mode & 0o077 for path in (backup, *backup.rglob("*")))


def test_a_rollback_does_not_wait_for_the_backups_disk(state, tmp_path, monkeypatch):
    copytree, waited = shutil.copytree, []

    def stalling(source, target, *more, **options):
        if not waited and Path(os.fspath(target)).is_relative_to(tmp_path / "backups"):
            (admin := threading.Thread(target=Models(state).roll_back, args=[0])).start()
            admin.join(30)
            waited.append(admin.is_alive())
        return copytree(source, target, *more, **options)

    monkeypatch.setattr(shutil, "copytree", stalling)
    backup = backups.back_up(state, tmp_path / "backups", None, None)
    assert waited == [False]
    assert (Models(backup).choice().version, Models(state).choice().version or 0) == (1, 0)


@pytest.mark.slow
def test_the_next_backup_clears_what_a_killed_one_left(state, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    killed = """if True:
        import os, pathlib, sys
        from slurm_plugins.upkeep import backups
        backups.Models._choose = lambda *_: os._exit(9)
        backups.back_up(*map(pathlib.Path, sys.argv[1:]), None, None)"""
    argv = [sys.executable, "-c", killed, state, tmp_path / "backups"]
    assert subprocess.call(argv, env=os.environ | {"TMPDIR": str(temporary)}) == 9
    backup = backups.back_up(state, tmp_path / "backups", None, None)
    assert set(tmp_path.rglob("models")) == {state / "models", backup / "models"}


@pytest.mark.slow
def test_a_backup_beside_a_writer_has_all_that_was_stored_before_it(state, tmp_path):
    done = threading.Event()
    with History(state) as history:
        history.add(pipeline(500, first=20))  # still in the write-ahead log

        def write():
            for one in pipeline(10**6, first=1000):
                if not history.add([one]) or done.is_set():
                    return

        (writer := threading.Thread(target=write)).start()
        try:
            backup = backups.back_up(state, tmp_path / "backups", None, None)
        finally:
            done.set()
            writer.join()
    restore(tmp_path / "new", backup, "nobody")
    restored = jobs(tmp_path / "new")
    assert len(restored) >= 521
    assert restored == jobs(state)[: len(restored)]


def test_what_a_restore_replaces_is_kept_even_if_damaged(state, backup):
    train(state, Settings())
    (state / "history.db").write_text("damaged " * 1000)
    replaced = restore(state, backup, "nobody")
    assert (len(jobs(state)), Models(state).current()) == (21, 1)
    assert Models(replaced).current() == 2
    assert (replaced / "history.db").read_text().startswith("damaged")


def test_a_restore_is_refused_while_a_database_is_open(state, backup):
    with History(state), pytest.raises(SfitError, match="in use; stop the service"):
        restore(state, backup, "nobody")


def test_a_restore_does_not_bring_a_forgotten_user_back(state, backup):
    prune.forget(state, "bob", START)
    restore(state, backup, "nobody")
    assert {one.user for one in jobs(state)} == {"ada"}


@pytest.mark.parametrize("name", ["history.db", "models/1/fusion.npz", "backup.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 50)])
def test_a_harmed_backup_is_refused_and_changes_nothing(state, backup, name, harm):
    harm(backup / name)
    before = sorted(state.rglob("*"))
    with pytest.raises(SfitError, match=Path(name).name):
        restore(state, backup, "nobody")
    assert sorted(state.rglob("*")) == before


def test_only_this_hosts_oldest_backups_make_way(state, backup):
    stem = backup.name.rpartition("-")[0]
    names = [f"{stem}-2001010{day}T000000Z" for day in (1, 2)]
    strangers = [f"{stem}-2-20010101T000000Z", f"{stem}-notes"]
    for name in (*names, *strangers, f".{stem}-unfinished-x"):
        (backup.parent / name).mkdir()
    newest = backups.back_up(state, backup.parent, None, keep=3)
    left = {path.name for path in backup.parent.iterdir()}
    assert left == {newest.name, backup.name, names[1], *strangers}


def test_a_damaged_database_does_not_oust_a_good_backup(state, backup):
    with (state / "history.db").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)
    with pytest.raises(SfitError, match=r"history\.db: is damaged"):
        backups.back_up(state, backup.parent, None, keep=1)
    assert list(backup.parent.iterdir()) == [backup]


def test_a_folder_that_others_can_change_is_refused(state, tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    with pytest.raises(SfitError, match="open: other users can change it"):
        backups.back_up(state, tmp_path / "open/backups", None, None)


def test_a_backup_never_fills_its_disk(state, tmp_path, monkeypatch):
    monkeypatch.setattr(backups, "SPARE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
    with pytest.raises(SfitError, match="MB free"):
        backups.back_up(state, tmp_path / "backups", None, None)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(("folders_owner", "backups_owner"), [(SERVICE_UID,) * 2, (0, 0)])
def test_root_gives_its_copies_to_the_service_and_to_nobody_else(
    state, tmp_path, folders_owner, backups_owner
):
    (into := tmp_path / "backups").mkdir()
    os.chown(state, SERVICE_UID, -1)
    os.chown(into, folders_owner, -1)
    restore(state, backups.back_up(state, into, None, None), "nobody")
    assert {path.stat().st_uid for path in into.rglob("*")} == {backups_owner}
    restored = [*state.glob("*.db"), *state.glob("models/**/*")]
    assert {path.stat().st_uid for path in restored} == {SERVICE_UID}
