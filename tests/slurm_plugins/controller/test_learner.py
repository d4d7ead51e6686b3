import pytest

from slurm_plugins.controller.learner import FURTHEST_EVERY_S, FURTHEST_S, NEAR_S, LookBack


def looks(every_s):
    look_back, spans = LookBack(), []
    for now in range(1000, 1600, every_s):
        spans.append((look_back.start(now), now))
        look_back.note(now, None)
    return spans


@pytest.mark.parametrize("every_s", [2, 14, 19, 60])
def test_no_record_that_arrives_in_good_time_is_missed_however_slow_accounting_is(every_s):
    spans = looks(every_s)
    for end in range(1000, 1500):
        assert any(since <= end and end + NEAR_S <= now for since, now in spans)


def test_a_late_record_is_found_though_most_looks_are_short():
    spans, late_s = looks(2), FURTHEST_S - FURTHEST_EVERY_S
    for end in range(1000, 1500):
        assert any(since <= end and end + late_s <= now for since, now in spans)
    assert sum(now - since for since, now in spans) / len(spans) < FURTHEST_S / 3


def test_an_attempt_that_was_put_off_is_looked_for_again():
    look_back = LookBack()
    look_back.note(1000, put_off=950)
    assert look_back.start(1002) == 950
