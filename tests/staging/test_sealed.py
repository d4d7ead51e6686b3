"""Inputs that are checked by their directories."""

import json
import subprocess

import pytest

from benchmarks import slowfs
from staging.cache import NEWEST_FILES, Seal
from staging.descriptors import DIRECTORY, opened
from staging.listing import TOP, Entry, scan, seconds_to_settle
from tests.staging.conftest import AS_USER
from tests.staging.test_nothing_is_lost import patched
from tests.staging.test_placement import outcomes
from tests.staging.trees import put, until

pytestmark = pytest.mark.slow

SEALED = "--in=in", "--sealed"
ONLY_AT_THE_END = patched(
    "from staging import background; background.check_seals = lambda *_: None"
)


def until_settled(folder):
    """Until the file system's own clock is a tick past every change in it."""
    with opened(folder, DIRECTORY) as top:
        entries = scan(top).values()

    def now():
        (clock := folder.with_name("clock")).touch()
        return clock.stat().st_ctime

    until(lambda: not seconds_to_settle(entries, now()))


@pytest.fixture
def old_files():
    return 10


@pytest.fixture
def site(slow_site, old_files):
    """The old files are too old to be watched one by one."""
    slowfs.control(slow_site.shared, "latency_us", 0)
    for folder, count in (("old/deep", old_files), ("new", NEWEST_FILES)):
        put(slow_site.backing, {f"in/{folder}/{number}": "1" for number in range(count)})
        until_settled(slow_site.backing / "in")
    assert not outcomes(slow_site, *SEALED)[0]["cached"]
    return slow_site


def change(site, script):
    """Behind the mount's cache."""
    subprocess.run(["sh", "-ec", script, site.tier], cwd=site.backing / "in", check=True)


@pytest.mark.parametrize("old_files", [4 * NEWEST_FILES])
def test_a_job_does_not_wait_for_each_file_to_be_checked(site):
    """The check beside the job is left out, so this counts what the job has to wait for."""

    def trips(*options):
        before = slowfs.counts(site.shared)["trips"]
        done = site.run("cat in/old/deep/7", "--json", *options, prefix=ONLY_AT_THE_END)
        (outcome,) = json.loads(done.stderr)
        assert (outcome["cached"], outcome["bytes_in"]) == (True, 5 * NEWEST_FILES)
        return slowfs.counts(site.shared)["trips"] - before

    assert trips(*SEALED) < 3 * NEWEST_FILES < 5 * NEWEST_FILES < trips("--in=in")


@pytest.mark.parametrize(
    "script",
    [
        "touch old/deep/added",
        "rm old/deep/7",
        "printf 2 >../draft; touch -r old/deep/7 ../draft; mv ../draft old/deep/7",
        "printf more >>new/7",
        "rm $0/*/cache/*/data/old/deep/7",
    ],
)
def test_a_change_is_noticed(site, script):
    change(site, script)
    assert not outcomes(site, *SEALED, script=f"diff -r in {site.backing}/in")[0]["cached"]
    assert outcomes(site, *SEALED)[0]["cached"]


@pytest.mark.parametrize(
    "script",
    [
        "printf 22 >old/deep/7",
        "touch -r old/deep/7 ../time; printf 2 >old/deep/7; touch -r ../time old/deep/7",
        "chmod +x old/deep/7",
    ],
)
def test_a_job_that_read_a_file_that_was_changed_in_place_fails_and_the_next_is_right(site, script):
    change(site, script)
    said = site.run("cat in/old/deep/7", *SEALED, status=74).stderr
    assert "old/deep/7 was changed in place, and the job was given the old file" in said
    assert not outcomes(site, *SEALED, script=f"diff -r in {site.backing}/in")[0]["cached"]


def test_a_job_that_only_lists_a_file_that_was_changed_in_place_fails(site):
    change(site, "printf 22 >old/deep/7")
    said = site.run("ls -l in/old/deep", *SEALED, status=74, prefix=ONLY_AT_THE_END).stderr
    assert "old/deep/7 was changed in place" in said


def test_a_file_that_was_only_touched_fails_no_job_and_is_named(site):
    change(site, "touch old/deep/7")
    assert "old/deep/7 was changed in place" in site.run("ls -l in/old/deep", *SEALED).stderr


def test_a_change_in_place_is_found_while_a_job_that_does_not_open_the_file_runs(site):
    change(site, "printf 2 >old/deep/7")
    job = site.start("cat in/old/deep/6 >/dev/null; pause", *SEALED).until_paused()
    until(lambda: not list(site.tier.glob("*/cache/*/seal")))
    assert site.run("cat in/old/deep/7", *SEALED).stdout == "2"
    assert "old/deep/7 was changed in place" in job.finish(status=0).complaints


def test_a_new_hard_link_to_a_file_fails_no_job(site):
    change(site, "ln old/deep/7 ../link")
    assert site.run("cat in/old/deep/7", *SEALED).stderr == ""


def test_a_file_that_is_replaced_after_the_job_began_fails_no_job(site):
    replace = f"cd {site.backing}; printf 2 >draft; mv draft in/old/deep/7"
    assert site.run(f"cat in/old/deep/7; {replace}", *SEALED).stderr == ""


def test_every_file_is_checked_where_inotify_is_used_up(site):
    change(site, "printf 2 >old/deep/7")
    limit = 'echo 1 >/proc/sys/user/max_inotify_watches; exec "$@"'
    site.run(
        "true", *SEALED, prefix=["unshare", "-r", "sh", "-ec", limit, "-", *AS_USER], status=74
    )


def test_a_job_that_does_not_say_sealed_is_not_given_a_stale_copy(site):
    change(site, "printf 2 >old/deep/7")
    assert site.run("cat in/old/deep/7", "--in=in").stdout == "2"


def test_a_damaged_seal_only_means_a_full_check(site):
    change(site, "printf 2 >old/deep/7; truncate -s 99 $0/*/cache/*/seal")
    assert site.run("cat in/old/deep/7", *SEALED).stdout == "2"


@pytest.mark.parametrize(("listed_at", "is_sealed"), [(101.5, False), (102.5, True)])
def test_a_directory_that_changed_within_a_tick_is_not_sealed(listed_at, is_sealed):
    in_whole_seconds = Entry(0o40755, 0, 0, 0, 100 * 10**9, 100 * 10**9, 1, 1, 2)
    assert bool(Seal.of({TOP: in_whole_seconds}, listed_at, "", None, "own")) == is_sealed
