"""An input's copy lists as the shared directory does, even where no calls are held."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from slurm_plugins.store.staging_reports import StagingReport
from staging import copier, linux
from staging.outcome import OUT_OF_ORDER, TOO_MANY_NAMES
from staging.plan import Directory, Plan, Role
from staging.stage import Stage
from tests.staging.conftest import Site
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put

FILES = {f"only/{number}": "x" for number in range(40)}


@pytest.fixture(autouse=True)
def _no_logind(monkeypatch):
    monkeypatch.setattr("staging.placement.logout_empties_shm", lambda: False)


@contextmanager
def staged(path, *on, **options):
    """The input's outcome, and how its copy lists the folder `only`."""
    one = Directory(Role.IN, path, **{"is_asked": False} | options)
    stage = Stage(Plan((one,), on, always=True), os.urandom(4).hex(), print)
    stage.prepare(None)
    try:
        yield stage.outcomes[0], os.listdir(f"{stage.variables()['SFIT_IN']}/only")
    finally:
        stage.discard()


LISTS = f"find data; {sys.executable} -ISc 'import os; print(*os.walk(\"data\"))'; cat data/only/7"
NOT_HELD = "from staging.calls import seccomp; seccomp.usable_flags = lambda: 0\n"
UNASKED = """from dataclasses import replace; from staging import launching
def run(plan, *more, whole=launching.run):
    unasked = (replace(one, is_asked=False) for one in plan.directories)
    return whole(replace(plan, directories=tuple(unasked)), *more)
launching.run = run
from staging import tiers; tiers.LOGIND_SEATS = "none"
"""
NO_OVERLAY = """from staging import linux
def mount(*asked, whole=linux.mount):
    whole(*("none" if one == "overlay" else one for one in asked))
linux.mount = mount
"""


@pytest.fixture
def on_disk(ram, disk):
    """The shared directory is in RAM, so that its order is not the disk's."""
    (ram / "tier").mkdir()
    put(ram / "data", FILES | {f"{name}/{name}/f": "" for name in "bdac"})
    (ram / "data/link").symlink_to("only")
    return Site(ram, disk)


def with_names_in_ram(site, script, *options, patch="", **more):
    """The copy is kept out of that tier, as a large one would be."""
    patch += f"""
{NOT_HELD}
from staging import tiers; tiers.LOGIND_SEATS = "none"
from staging.placement import Placement
Placement.faster_than = lambda self, *_: self.tiers[:1]"""
    options = "--in=data", f"--tier={site.shared}/tier", *options
    return site.run(script, *options, prefix=patched(patch), **more)


@pytest.mark.slow
@pytest.mark.skipif(not linux.is_at_least(5, 11), reason="a user needs Linux 5.11 for overlayfs")
@pytest.mark.parametrize("patch", ["", UNASKED], ids=["asked", "unasked"])
def test_an_input_on_a_disk_lists_as_the_shared_one(on_disk, patch):
    for is_cached, moved in ((False, ""), (True, ""), (True, "b")):
        if moved:  # that changes only the order, so the copy is still good
            (on_disk.shared / "data" / moved).rename(on_disk.shared / "away")
            (on_disk.shared / "away").rename(on_disk.shared / "data" / moved)
        wanted = subprocess.check_output(LISTS, shell=True, cwd=on_disk.shared, text=True)
        done = with_names_in_ram(on_disk, LISTS, "--json", patch=patch)
        (outcome,) = json.loads(done.stderr)
        assert (outcome["tier"], outcome["cached"]) == (str(on_disk.tier), is_cached)
        assert done.stdout == wanted
        assert len(list(on_disk.shared.glob("tier/*/cache/*/data"))) == 1
    assert not list(on_disk.shared.glob("tier/*/runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("has_ram", [True, False])
def test_without_overlayfs_or_ram_the_job_is_told_or_is_not_staged(on_disk, has_ram):
    def device_and_messages(patch):
        if has_ram:
            done = with_names_in_ram(on_disk, "stat -c %d data", patch=NO_OVERLAY + patch)
        else:
            done = on_disk.run("stat -c %d data", "--in=data", prefix=patched(NOT_HELD + patch))
        return int(done.stdout), "in another order" in done.stderr

    assert device_and_messages("") == (on_disk.tier.stat().st_dev, True)
    assert device_and_messages(UNASKED) == (on_disk.shared.stat().st_dev, False)


@pytest.mark.slow
def test_a_clean_up_of_the_names_fails_the_job(on_disk):
    done = with_names_in_ram(on_disk, "rm -r tier/*/cache/*/data/only", status=74)
    assert "something deleted files" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("script", "status"), [("cat data/only/7", 74), ("cat data/a/a/f", 0)])
def test_a_sealed_file_that_is_read_through_the_overlay_is_checked(on_disk, script, status):
    patch = "from staging import cache as c; c.seconds_to_settle, c.NEWEST_FILES = lambda *_: 0, 0"
    with_names_in_ram(on_disk, "true", "--sealed", patch=patch)
    (on_disk.shared / "data/only/7").write_text("y")
    status = status if linux.is_at_least(6, 5) else 74
    with_names_in_ram(on_disk, script, "--sealed", patch=patch, status=status)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [0o555, 0o755])
def test_where_no_write_is_seen_an_input_with_a_writable_folder_is_not_staged(site, mode):
    put(site.out, {"cache/f": ""})
    for path, its_mode in (("cache/f", 0o444), ("cache", mode), (".", 0o555)):
        (site.out / path).chmod(its_mode)
    unseen = patched(UNASKED.replace("is_asked=False", "is_asked=False, sees_writes=False"))
    device = int(site.run("stat -c %d out", "--in=out", prefix=unseen).stdout)
    assert device == (site.out if mode == 0o755 else site.tier).stat().st_dev


@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_cached_copy_in_another_order_is_not_used(site, monkeypatch, is_sealed, is_in_use):
    put(site.out, FILES)
    monkeypatch.setattr("staging.cache.seconds_to_settle", lambda *_: 0)
    order = os.listdir(site.out / "only")
    with ExitStack() as earlier_job:
        with monkeypatch.context() as patch:
            patch.setattr(copier, "put_in_order", lambda *_: None)
            earlier = staged(site.out, site.tier, is_asked=True, is_sealed=is_sealed)
            assert earlier_job.enter_context(earlier)[1] != order
        if not is_in_use:
            earlier_job.close()
        for is_cached in (False, not is_in_use):
            with staged(site.out, site.tier, is_sealed=is_sealed) as (outcome, names):
                assert (outcome.tier, outcome.cached, names) == (str(site.tier), is_cached, order)


def test_the_order_is_kept_where_tmpfs_lists_from_the_other_end(site, monkeypatch):
    put(site.out, FILES)
    listdir, ram = os.listdir, site.tier.stat().st_dev
    monkeypatch.setattr(
        os, "listdir", lambda at: listdir(at)[:: -1 if os.stat(at).st_dev == ram else 1]
    )
    with staged(site.out, site.tier) as (outcome, names):
        assert (outcome.tier, names) == (str(site.tier), os.listdir(site.out / "only"))


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_folder_that_find_sorts_by_inode_is_not_staged(disk, ram, monkeypatch, is_sealed):
    put(disk, FILES)
    monkeypatch.setattr("staging.cache.seconds_to_settle", lambda *_: 0)
    for most, why in ((len(FILES), None), (len(FILES) - 1, TOO_MANY_NAMES)):
        monkeypatch.setattr("staging.listing_order.MOST_UNSORTED", most)
        with staged(disk, ram, is_sealed=is_sealed) as (outcome, _):
            assert outcome.unstaged == why


def test_a_copy_that_cannot_be_put_in_order_is_dropped_and_stops_the_staging(site, monkeypatch):
    put(site.out, FILES)
    monkeypatch.setattr(copier, "put_in_order", lambda *_: None)
    with staged(site.out, site.tier) as (outcome, _):
        assert (outcome.tier, outcome.unstaged, site.journals) == (None, OUT_OF_ORDER, [])
    report = StagingReport(job_id="1", attempt=0, node="n1", by="job", directories=[outcome])
    assert "another order" in report.trouble()
