"""Where no calls are held, an unasked copy lists as the shared directory does, or is not used."""

import os
from contextlib import ExitStack, contextmanager

import pytest

from slurm_plugins.store.staging_reports import StagingReport
from staging import copier
from staging.outcome import OUT_OF_ORDER, TOO_MANY_NAMES
from staging.plan import Directory, Plan, Role
from staging.stage import Stage
from tests.staging.trees import put

FILES = {f"only/{number}": "x" for number in range(40)}


@pytest.fixture(autouse=True)
def _no_logind(monkeypatch):
    monkeypatch.setattr("staging.placement.logout_empties_shm", lambda: False)


@contextmanager
def staged(path, *on, more=None, **options):
    """The input's outcome, and how its copy lists the folder `only`."""
    one = Directory(Role.IN, path, **{"is_asked": False} | options)
    stage = Stage(Plan((one,), on, always=True, **more or {}), os.urandom(4).hex(), print)
    stage.prepare(None)
    try:
        yield stage.outcomes[0], os.listdir(f"{stage.variables()['SFIT_IN']}/only")
    finally:
        stage.discard()


def test_a_disk_is_passed_over_before_anything_is_copied(site, disk):
    put(site.out, FILES)
    with staged(site.out, disk, site.tier) as (outcome, names):
        assert (outcome.tier, names) == (str(site.tier), os.listdir(site.out / "only"))
    put(site.out, {"new": ""})
    for on in ([disk], [site.tier, disk]):
        with staged(site.out, *on, more={"ram_mb": 0}) as (outcome, _):
            assert f"{disk}: a disk would list the files in another order" in outcome.unstaged
    assert not list(disk.glob("*/cache/*"))


@pytest.mark.parametrize(("files", "is_asked"), [(FILES, True), ({"only/one": ""}, False)])
def test_a_disk_is_used_on_request_or_if_there_is_no_order(site, disk, files, is_asked):
    put(site.out, files)
    with staged(site.out, disk, is_asked=is_asked) as (outcome, _):
        assert outcome.tier == str(disk)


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
