import pytest

from predictor import Job
from slurm_plugins.config import Mode
from slurm_plugins.controller.auto_pause import AutoPause
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.overrides import Override, OverrideFacts, OverridesInForce, Terms
from slurm_plugins.store.overrides import OverrideStore

FACTS = OverrideFacts("user1", "Lab", "main,big", "normal", "align-7", "/work/run.sh")
NOW = 1_800_000_000


def terms(*overrides, facts=FACTS, mode=Mode.OBSERVE):
    made = [Override(id=number, reason="x", **one) for number, one in enumerate(overrides, 1)]
    return OverridesInForce(mode, made).terms(facts)


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        ({}, True),
        ({"user": "user?"}, True),
        ({"user": "user"}, False),
        ({"account": "lab"}, True),
        ({"partition": "big"}, True),
        ({"name": "align-*", "qos": "long"}, False),
        ({"script": "run.sh"}, True),
        ({"script": "/home/*/run.sh"}, False),
    ],
)
def test_a_job_must_match_every_selector(selector, selects):
    assert terms(selector | {"exempt": True}).exempt == selects


def test_each_setting_goes_to_the_narrowest_and_then_the_newest():
    found = terms(
        {"name": "align-*", "floor_mb": 1},
        {"user": "user1", "floor_mb": 2, "mode": "advise"},
        {"user": "*", "mode": "enforce"},
        {"partition": "main", "mode": "observe", "oom_budget": 0.1},
    )
    assert (found.floor_mb, found.mode, found.oom_budget) == (1, Mode.ENFORCE, 0.1)
    assert found.matched == (1, 3, 2, 4)


def test_off_beats_every_override():
    assert terms({"mode": "enforce"}, mode=Mode.OFF).mode is Mode.OFF


def test_a_larger_share_only_adds_jobs():
    def selected(share):
        jobs = (FACTS._replace(name=f"job{number}") for number in range(1000))
        return {job for job in jobs if terms({"share": share, "exempt": True}, facts=job).exempt}

    assert selected(0.1) < selected(0.5)
    assert len(selected(0.1)) == pytest.approx(100, abs=30)


@pytest.mark.parametrize(
    ("bounds", "estimate_mb", "size_mb"),
    [
        ({"pin_mb": 9000}, 500, 9000),
        ({"floor_mb": 600}, 500, 600),
        ({"floor_mb": 6000}, 500, None),  # a floor never adds to the request
        ({"floor_mb": 600}, None, None),
        ({"ceiling_mb": 400}, None, 400),
        ({"ceiling_mb": 400, "floor_mb": 450}, 500, 450),
    ],
)
def test_bounds(bounds, estimate_mb, size_mb):
    assert Terms(mode=Mode.ENFORCE, **bounds).bounded(estimate_mb, 4000)[0] == size_mb


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"user": "a"}, "changes nothing"),
        ({"pin_mb": 1, "floor_mb": 1}, "--pin leaves no room"),
        ({"floor_mb": 2, "ceiling_mb": 1}, "--floor is above"),
        ({"oom_budget": 5}, "--oom-budget: input should be less"),
        ({"mode": "off"}, "--mode: input should be"),
        ({"exempt": True, "reason": ""}, "--reason"),
    ],
)
def test_a_mistake_is_named(fields, complaint):
    with pytest.raises(SfitError, match=complaint):
        Override.checked({"reason": "x"} | fields)


def test_the_store_keeps_what_has_expired_or_was_removed_for_the_log(tmp_path):
    store = OverrideStore(tmp_path)
    brief = store.add(Override(reason="a'; --", exempt=True, expires=NOW + 5), "root", NOW)
    lasting = store.add(Override(reason="b", stage_in=("x",), staging="force"), "root", NOW)
    other = OverrideStore(tmp_path)
    assert (other.in_force(NOW), other.in_force(NOW + 5)) == ([brief, lasting], [lasting])
    assert other.stamp(NOW) != other.stamp(NOW + 5)
    store.remove(lasting.id, "slurm", "done", NOW)
    with pytest.raises(SfitError, match="no override 2"):
        store.remove(lasting.id, "slurm", "again", NOW)
    log = [(entry["action"], entry["override"]["reason"]) for entry in other.audit(10)]
    assert log == [("add", "a'; --"), ("add", "b"), ("remove", "b")]


def paused_after(*counts, end=NOW):
    auto_pause = AutoPause("rescues", "oom_budget")
    for user, (jobs, rescues) in enumerate(counts):
        for number in range(jobs):
            auto_pause.count(Job(user=f"u{user}", end=end), number < rescues, 0.005, NOW)
    paused = [pause.user for pause in auto_pause.pauses(10, NOW + 1)]
    assert auto_pause.pauses(10, NOW + 1) == []
    return paused


def test_the_brake_pauses_whoever_is_clearly_over_the_budget():
    assert paused_after((9, 9), (100, 0)) == []
    assert paused_after((500, 500), (100, 0)) == ["u0"]
    assert paused_after((4000, 25)) == []  # the budget is 20
    assert paused_after((20, 4), (20, 4), (20, 4)) == [None]
    assert paused_after((500, 500), end=NOW - 2 * 86_400) == []
