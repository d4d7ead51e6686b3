import json

import pytest

from predictor import Job
from predictor.records import decode_record, from_record, to_record

JOB = Job(
    job_id="7_1", submit=10, start=20, end=30, user="ann", script="#!/bin/sh\nrun é\n",
    arguments="a b", cpus=2, gpus=0, req_mem_mb=1000.0, decision_id="d1", given_mem_mb=500.0,
    state="REQUEUED", out_of_memory=True, peak_mem_mb=499.5, needed_mem_mb=999.0,
)  # fmt: skip


def test_a_job_comes_back_whole():
    assert from_record(decode_record(json.dumps(to_record(JOB)))) == JOB


def test_absent_null_and_zero_are_all_unknown():
    assert from_record({"job_id": 7, "end": None, "peak_mem_mb": 0, "colour": 1}) == Job(job_id="7")


def test_the_state_alone_can_say_out_of_memory():
    assert from_record({"job_id": "7", "state": "out_of_memory"}).out_of_memory


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peak_mem_mb", "4G"),
        ("peak_mem_mb", float("nan")),
        ("req_mem_mb", -1),
        ("cpus", True),
        ("submit", 1_700_000_000_000),
        ("name", ["a"]),
        ("out_of_memory", "no"),
        ("job_id", None),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(ValueError, match=key):
        from_record(decode_record(json.dumps({"job_id": "2", key: value})))
