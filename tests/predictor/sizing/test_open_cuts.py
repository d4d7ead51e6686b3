from predictor.sizing.open_cuts import EXPIRES_AFTER_S, OpenCuts


def test_each_task_counts_once_until_it_ends_or_is_written_off():
    open_cuts = OpenCuts()
    open_cuts.open("array", family=1, tasks=100, now=0)
    open_cuts.open("array", family=1, tasks=60, now=0)
    open_cuts.close("array", 10)
    assert open_cuts.siblings(1, besides="new") == 50
    assert open_cuts.siblings(1, besides="array") == open_cuts.siblings(2, besides="new") == 0
    open_cuts.expire(EXPIRES_AFTER_S)
    assert open_cuts.siblings(1, besides="new") == 0
