"""Inputs that are checked by their directories."""

import subprocess

import pytest

from benchmarks import slowfs
from staging.cache import NEWEST_FILES, Seal
from staging.linux import DIRECTORY, opened
from staging.listing import TOP, Entry, scan, seconds_to_settle
from tests.staging.test_placement import outcomes
from tests.staging.trees import put, until

pytestmark = pytest.mark.slow

SEALED = "--in=in", "--sealed"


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
def test_the_server_is_not_asked_about_each_file(site):
    def trips(*options):
        before = slowfs.counts(site.shared)["trips"]
        (outcome,) = outcomes(site, *options)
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


def test_a_rewrite_in_place_shows_once_its_directory_is_touched(site):
    change(site, "printf 2 >old/deep/7")
    assert site.run("cat in/old/deep/7", *SEALED).stdout == "1"
    change(site, "touch old/deep")
    assert site.run("cat in/old/deep/7", *SEALED).stdout == "2"


def test_a_job_that_does_not_say_sealed_is_not_given_a_stale_copy(site):
    change(site, "printf 2 >old/deep/7")
    assert site.run("cat in/old/deep/7", "--in=in").stdout == "2"


def test_a_damaged_seal_only_means_a_full_check(site):
    change(site, "printf 2 >old/deep/7; truncate -s 99 $0/*/cache/*/seal")
    assert site.run("cat in/old/deep/7", *SEALED).stdout == "2"


@pytest.mark.parametrize(("listed_at", "is_sealed"), [(101.5, False), (102.5, True)])
def test_a_directory_that_changed_within_a_tick_is_not_sealed(listed_at, is_sealed):
    in_whole_seconds = Entry(0o40755, 0, 0, 0, 100 * 10**9, 100 * 10**9, 1, 1, 2)
    assert bool(Seal.of({TOP: in_whole_seconds}, listed_at, "", None)) == is_sealed
