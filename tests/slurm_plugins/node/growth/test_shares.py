"""What a job asks of the pool, what it gets, and how often a node may call slurmctld."""

import pytest

from slurm_plugins.node.growth import node
from slurm_plugins.node.growth.demand import GROWING_FOR_S, PEAK_KEPT_S, Demand, MemoryUsage
from slurm_plugins.node.growth.shares import MemoryClaim, is_safe, share_out


def claim(used, wanted, *, booked=256, request=2000, backed=256, is_growing=False):
    return MemoryClaim(booked, request, backed, used, used + 24, wanted, is_growing)


def test_each_job_has_its_booking_while_no_other_needs_it():
    assert share_out([claim(10, 80), claim(200, 256)], pool=512, node=16000) == [256, 256]


def test_idle_memory_is_lent_and_the_lender_keeps_room_to_run():
    claims = [claim(240, 400, is_growing=True), claim(10, 80), claim(10, 80)]
    assert share_out(claims, pool=768, node=16000) == [400, 256, 112]


def test_a_short_pool_goes_to_the_first_in_line_and_not_a_little_to_each():
    siblings = [claim(200, 400, is_growing=True)._replace(is_rising=True)] * 10
    assert share_out(siblings, pool=2560, node=16000) == [544] + [224] * 9


def test_siblings_that_rise_together_leave_one_of_them_room_to_finish():
    siblings = [claim(100, 256, request=900)._replace(is_rising=True)] * 8
    shares = share_out(siblings, pool=2048, node=16000)
    assert (shares[0], sum(shares[1:])) == (256, 7 * 124)
    held_up = [claim(150, 300, request=900, is_growing=True)] * 7
    assert share_out([claim(200, 256, request=900), *held_up], pool=2048, node=16000) == [256] * 8


def test_once_one_sibling_has_levelled_off_inside_its_booking_the_others_get_theirs():
    demand = Demand(booked=256, request=900, margin=16)
    demand.take(MemoryUsage(200), 256, now=10)
    assert (demand.is_level(now=10.1), demand.is_level(now=11)) == (False, True)
    first = claim(200, 256, request=900)._replace(is_rising=True)
    held_up = [
        claim(120, 400, request=900, backed=144, is_growing=True)._replace(is_rising=True)
    ] * 7
    assert min(share_out([first, *held_up], pool=2048, node=16000)) < 200
    assert share_out([first._replace(is_level=True), *held_up], pool=2048, node=16000) == [256] * 8


def test_no_job_gets_what_another_would_need_to_finish():
    claims = [claim(1000, 2000, backed=1024, request=3000)] * 2
    shares = share_out(claims, pool=4000, node=4000)
    assert shares == [1024, 1024]
    assert not is_safe(claims, [1100, 1100], node=4000)


def test_only_as_many_jobs_begin_as_can_all_fill_their_bookings():
    """Nine bookings fit the node, but one job must be able to reach its request."""
    new = MemoryClaim(booked=330, request=1200, backed=0, used=0, least=48, wanted=112)
    assert share_out([new] * 9, pool=2970, node=3000) == [330] * 6 + [0] * 3
    begun = new._replace(backed=330, used=10)
    assert share_out([begun] * 6 + [new], pool=2310, node=3000) == [330] * 6 + [0]


def test_a_job_that_got_ahead_of_its_backing_stays_held_until_there_is_more():
    demand = Demand(booked=256, request=2000, margin=1)
    demand.take(MemoryUsage(400), 256, now=0)
    (share,) = share_out([claim(400, demand.wanted(256, 0))], pool=400, node=16000)
    assert demand.is_blocked(share)


def test_a_job_that_stays_clear_of_its_booking_asks_for_no_more():
    demand = Demand(booked=1200, request=8000, margin=16)
    for now, used in enumerate([10, 600, 1000, 1000]):
        demand.take(MemoryUsage(used, cache=1200 - used), 1200, now)
        assert demand.wanted(1200, now) <= 1200


def test_memory_is_asked_for_ahead_of_need_and_given_up_when_the_need_has_passed():
    demand = Demand(booked=1000, request=8000, margin=16)
    demand.take(MemoryUsage(970), 1000, now=0)
    assert demand.wanted(1000, now=0) == 1000  # as a job that was predicted well
    demand = Demand(booked=1000, request=8000, margin=16)
    demand.take(MemoryUsage(980), 1000, now=0)
    assert not demand.is_blocked(1000)
    assert demand.wanted(1000, now=0) == 1960
    demand.take(MemoryUsage(100), 1900, now=GROWING_FOR_S + 1)
    assert demand.wanted(1900, now=GROWING_FOR_S + 1) == 1080
    demand.take(MemoryUsage(100), 1080, now=PEAK_KEPT_S + 1)
    assert demand.wanted(1080, now=PEAK_KEPT_S + 1) < 1000


def test_a_job_that_reads_its_dropped_cache_again_asks_for_twice_as_much():
    demand = Demand(booked=256, request=2000, margin=16)
    demand.take(MemoryUsage(20, cache=230), 256, now=0)
    demand.take(MemoryUsage(20, cache=230, refaulted=100), 256, now=1)
    assert demand.lacks_cache(256, now=1)
    assert demand.wanted(256, now=1) == 512


@pytest.mark.parametrize("nodes", [2, 1000, 10_000])
def test_all_nodes_together_stay_within_the_bound_on_messages(monkeypatch, nodes):
    clock = [0.0]
    monkeypatch.setattr(node.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(node.time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    allowance = node.CallBudget(lambda: nodes)
    for _ in range(500):
        allowance.spend(2)
    a_second = (1000 - node.SAVED_MESSAGES) / clock[0]
    assert a_second * nodes == pytest.approx(min(200, 10 * nodes))
