"""Someone else who can write to an output gains nothing more by its being staged."""

import ctypes
import os
import re
import shutil
import stat
import subprocess
from contextlib import suppress

import pytest

from staging import lease
from staging.descriptors import DIRECTORY, chmod, opened
from staging.errors import StagingError
from staging.linux import CAP_SYS_ADMIN, acting_as
from staging.listing import remove_tree
from staging.tiers import Tier
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, texts, until

pytestmark = pytest.mark.slow
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs another user's files")
OTHER = 4321


def test_a_folder_that_replaces_a_link_does_not_go_to_the_links_target(site):
    put(private := site.shared / "private", {"inner/own": ""})
    (site.out / "a").symlink_to(private)
    script = "echo started; until [ -e out/STOP ]; do sleep 0.02; done; find out/a -type f"
    job = site.start(script, "--out=out", "--flush-every=0.1")
    job.stdout.readline()
    put(site.shared, {"new/inner/planted/f": ""})
    (site.out / "a").unlink()
    (site.shared / "new").rename(site.out / "a")
    (site.out / "STOP").touch()
    assert job.finish().said == "out/a/inner/planted/f\n"
    assert texts(private) == {"inner/own": ""}


def test_a_file_that_replaces_a_folder_reaches_the_job(site):
    put(site.out, {"a/old": ""})
    script = "echo started; until [ -f out/a ]; do sleep 0.02; done; cat out/a"
    job = site.start(script, "--out=out", "--flush-every=0.1")
    job.stdout.readline()
    (site.out / "a").rename(site.shared / "away")
    (site.out / "a").write_text("new")
    assert job.finish().said == "new"


def test_a_link_that_replaces_a_folder_takes_nothing_from_a_job_that_writes_there(site):
    put(site.out, {"a/old": "checkpoint"})
    script = "exec 3>out/a/log; echo started; until [ -e out/STOP ]; do sleep 0.02; done"
    job = site.start(f"{script}; cat out/a/old", "--out=out", "--flush-every=0.1")
    job.stdout.readline()
    until((site.out / "a/log").exists)
    put(site.shared / "archive", {"old": "checkpoint", "log": ""})
    (site.shared / "link").symlink_to(site.shared / "archive")
    exchange, here = 2, -100
    names = (os.fsencode(one) for one in (site.shared / "link", site.out / "a"))
    has_failed = ctypes.CDLL(None).renameat2(here, next(names), here, next(names), exchange)
    (site.out / "STOP").touch()
    assert job.communicate(timeout=120)[0] == "checkpoint"
    if has_failed:
        pytest.skip("NFS cannot swap two names in one step")


def test_a_deletion_does_not_follow_a_link_that_has_replaced_its_folder(site):
    put(site.shared, {"originals/data": "same", "out/tmp/data": "same"})
    job = site.start("rm -r out/tmp; pause").until_paused()
    shutil.rmtree(site.out / "tmp")
    (site.out / "tmp").symlink_to(site.shared / "originals")
    job.finish(74)
    assert texts(site.shared / "originals") == {"data": "same"}


def test_recovery_spares_an_old_folder_that_was_given_a_temporary_name(site):
    put(site.out, {"results/data": "old"})
    os.utime(site.out / "results", (0, 0))
    site.out.chmod(0o775)
    hang = """from staging import flusher
flusher.in_groups = lambda steps: (print("paused", flush=True), input())"""
    job = site.start("mkdir out/new; touch out/new/f", prefix=patched(hang)).until_paused()
    job.kill_all()
    (ours,) = site.out.glob(".sfit-tmp-*")
    theirs = (site.out / "results").rename(f"{ours}0")
    until(lambda: site.stage("recover", "--tier", site.tier) and not ours.exists())
    assert texts(theirs) == {"data": "old"}


@as_root
@pytest.mark.parametrize("move", ["perl -e 'rename q(inbox/x), q(out/x) or die'", "mv inbox/x out"])
def test_a_colleagues_program_stays_theirs_after_a_rename(site, move):
    put(site.shared, {"inbox/x": "program"})
    os.chown(site.shared / "inbox/x", OTHER, OTHER)
    (site.shared / "inbox/x").chmod(0o4755)
    site.run(move, prefix=[])
    assert (site.out / "x").stat().st_uid == OTHER


@as_root
def test_so_does_their_file_in_a_folder_that_is_renamed(site):
    put(site.shared, {"inbox/x": ""})
    os.chown(site.shared / "inbox/x", OTHER, OTHER)
    site.run("mv inbox out", prefix=[])
    assert (site.out / "inbox/x").stat().st_uid == OTHER


@as_root
def test_a_job_that_cannot_leave_its_copy_gets_a_colleagues_file_in_it(site):
    no_listener = patched("from staging.calls import seccomp; seccomp.flags_for = lambda _: 0")
    script = "echo started; until [ -e out/theirs ]; do sleep 0.02; done"
    job = site.start(script, "--out=out", "--flush-every=0.1", prefix=no_listener)
    job.stdout.readline()
    (theirs := site.shared / "theirs").touch()
    os.chown(theirs, OTHER, OTHER)
    theirs.rename(site.out / "theirs")
    assert job.finish().complaints == ""


@as_root
def test_an_output_that_holds_a_colleagues_file_is_not_staged(site):
    put(site.out, {"mine.tmp": "", "theirs.tmp": ""})
    os.chown(site.out / "theirs.tmp", OTHER, OTHER)
    done = site.run("find out -name '*.tmp' -user $(id -u) -delete")
    assert "theirs.tmp in it is another user's" in done.stderr
    assert texts(site.out) == {"theirs.tmp": ""}


@as_root
@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_the_job_leaves_its_copy_when_a_colleague_adds_a_folder(site, mode):
    script = "echo started; until [ -e out/STOP ]; do sleep 0.02; done; find out/* -user $(id -u)"
    job = site.start(f"{script} -prune -print -o -prune", "--out=out", "--flush-every=0.1")
    job.stdout.readline()
    (theirs := site.shared / "theirs").mkdir(mode)
    os.chown(theirs, OTHER, OTHER)
    theirs.rename(site.out / "theirs")
    (site.out / "STOP").touch()
    assert job.finish().said == "out/STOP\n"


@as_root
def test_files_are_not_set_aside_in_a_colleagues_folder(site):
    job = site.start("echo mine >out/f; pause", prefix=[]).until_paused()
    (journal,) = site.journals
    (theirs := site.out / f".sfit-aside-{journal.name.rpartition('+')[0]}").mkdir()
    os.chown(theirs, OTHER, OTHER)
    (journal / "filled").touch()
    named = re.search(r"not saved yet are in (\S+)", job.finish(74).complaints)[1]
    assert named != theirs.name
    assert texts(site.out) == {f"{named}/f": "mine\n"}


@as_root
def test_a_tier_where_the_group_could_replace_our_folder_is_refused(tmp_path):
    os.chown(tmp_path, OTHER, -1)
    tmp_path.chmod(0o775)
    with pytest.raises(StagingError, match="chmod 1777"):
        Tier(tmp_path).prepare()


@pytest.mark.parametrize(("mode", "of_lease"), [(0o755, 0o755), (0o770, 0o775), (0o1777, 0o777)])
def test_only_those_who_may_write_in_the_directory_may_write_in_its_lease(tmp_path, mode, of_lease):
    tmp_path.chmod(mode)
    lease.Lease(tmp_path, "run").take(pytest.fail, kept=False)
    assert stat.S_IMODE((tmp_path / lease.NAME).stat().st_mode) == of_lease


@as_root
def test_the_owner_of_a_directory_with_an_acl_may_write_in_a_colleagues_lease(tmp_path):
    os.chown(tmp_path, OTHER, OTHER)
    subprocess.run(["setfacl", "-m", "u:root:rwx", tmp_path], check=True)
    lease.Lease(tmp_path, "run").take(pytest.fail, kept=False)
    with opened(tmp_path / lease.NAME, DIRECTORY) as folder, acting_as(OTHER, OTHER, CAP_SYS_ADMIN):
        os.rmdir(*os.listdir(folder), dir_fd=folder)
    assert not os.listdir(tmp_path / lease.NAME)


@pytest.mark.parametrize("path", ["link", "folder/secret"])
def test_chmod_follows_no_link(tmp_path, path):
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "link").symlink_to("secret")
    (tmp_path / "folder").symlink_to(".")
    with opened(tmp_path, DIRECTORY) as top, suppress(OSError):
        chmod(top, path, 0o666)
    assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o600


def test_removing_a_tree_stops_if_a_link_replaces_it_meanwhile(tmp_path, monkeypatch):
    put(tmp_path, {"tree/sub/f": "", "tree/first": "", "home/sub/f": "kept"})

    def swap(*_, **__):
        (tmp_path / "tree").rename(tmp_path / "away")
        (tmp_path / "tree").symlink_to("home")

    with monkeypatch.context() as patch, opened(tmp_path, DIRECTORY) as top:
        patch.setattr(os, "unlink", swap)
        with pytest.raises(OSError, match="not the folder"):
            remove_tree(top, "tree")
    assert texts(tmp_path / "home") == {"sub/f": "kept"}
