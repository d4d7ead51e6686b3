"""Input past a stated limit is refused, by that limit's name, before any job is read."""

import bz2
import gzip
import os
import threading

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.accounting.saved import delimited, families, saved_file, size_limits, text

TABLE, RECORD, DUMP = "JobID|State\n1|FAILED\n", '{"job_id": "1"}\n', '{"jobs": ['
SHAPES = {
    "empty lines in a table": (TABLE, "\n", "200,000 of its lines hold no job"),
    "comments in a table": (TABLE, "# a comment\n", "200,000 of its lines hold no job"),
    "empty lines in records": (RECORD, "\n", "200,000 of its lines hold no job"),
    "only empty lines": ("", "\n", "its first 1 MB is blank"),
    "an endless line": (TABLE, "x", "over 8 MB of it holds no job"),
    "an endless record": (RECORD + '{"name": "', "x", "over 8 MB of it holds no job"),
    "blanks in JSON": (DUMP, " ", "over 8 MB of it holds no job"),
    "long rows": (TABLE, f"2|{'x' * 10**5}\n", "rows of over 8 kB"),
    "wide rows": (TABLE, f"2{'|' * 7000}\n", "over 200 cells more than its 2 columns"),
    "wide header": (f"JobID|State{'|a' * 200}\n", f"2{'|' * 201}\n", "over 200 columns"),
    "wide ruler": (f"JobID{' a' * 200}\n-----{' -' * 200}\n", "2\n", "over 200 columns"),
    "many jobs": (TABLE, "2|FAILED\n", "over 1,000 jobs"),
    "many records": ("", RECORD, "over 1,000 jobs"),
    "many jobs in JSON": (DUMP, '{"time": {"submission": 1}},', "over 1,000 jobs"),
    "many steps": (TABLE, "1.0|FAILED\n", "over 500,000 rows"),
}


def endless(start, repeated):
    """64 MB, as gzip members of a megabyte each."""
    member = gzip.compress((repeated * (2**20 // len(repeated))).encode(), 1)
    return gzip.compress(start.encode()) + member * 64


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The message for a file of which no job came out."""
    monkeypatch.setattr(size_limits, "SPARE_CHARS", 8 * 2**20)
    monkeypatch.setattr(size_limits, "MOST_ROWS", 500_000)

    def refusal(content):
        (path := tmp_path / "jobs").write_bytes(content)
        with pytest.raises(SfitError) as error:
            next(SavedFile(str(path), most_jobs=1000).attempts())
        return str(error.value)

    return refusal


@pytest.mark.parametrize(("start", "repeated", "limit"), SHAPES.values(), ids=SHAPES)
def test_each_shape_of_too_much(refusal, start, repeated, limit):
    assert limit in refusal(endless(start, repeated))


def test_the_unpacked_size_has_a_limit(refusal, monkeypatch):
    monkeypatch.setattr(size_limits, "MOST_CHARS", 2**21)
    assert "GB of text, once unpacked" in refusal(endless(TABLE, f"2|{'x' * 10**4}\n"))


def test_a_file_that_unpacks_to_far_more_than_jobs_do_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(text, "SMALL_CHARS", 2**20)
    packed = bz2.compress((TABLE + f"2|{'x' * 10**4}\n" * 300).encode())
    assert "unpacks to over 300 times its size" in refusal(packed)


@pytest.mark.parametrize("start", [f'{DUMP}{{"a": ', '{"job_id": "1", "a": '])
@pytest.mark.parametrize(
    ("value", "limit"),
    [("[" * 10**5, "nested"), (f"[{'{},' * 1_400_000}0]}}\n", "over 2,000,000 values")],
    ids=["deep", "wide"],
)
def test_one_jobs_json_has_limits(refusal, start, value, limit):
    assert limit in refusal(f"{start}{value}".encode())


def test_a_line_has_a_limit(refusal):
    assert "line 3: longer than 4 MB" in refusal(f"{TABLE}{'x' * (5 << 20)}".encode())


@pytest.mark.parametrize(
    "table",
    [
        "State|JobID\n{}".format("FAILED|7_1\nFAILED|7_1.batch\n" * 1001),
        '"JobName","JobID"\n{}'.format('"a,b","7"\n"c","7.0"\n' * 1001),
        "JobName<SEP>JobID\n{}".format("a<SEP>b<SEP>7\nc<SEP>7.0\n" * 1001),
        " State JobID \n------ ----- \n{}".format("FAILED 7     \nFAILED 7.0   \n" * 1001),
    ],
    ids=["id last", "quoted", "shifted", "fixed width"],
)
def test_jobs_are_counted_and_steps_are_not(tmp_path, refusal, table):
    assert "over 1,000 jobs" in refusal(table.encode())
    assert list(SavedFile(str(tmp_path / "jobs"), most_jobs=1001).attempts())


def test_bad_rows_end_the_reading_even_after_a_good_job(read, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARS", 1000)
    monkeypatch.setattr(saved_file, "MOST_SKIPPED_IN_VAIN", 100)
    with pytest.raises(SfitError, match=r"line 2: .*gave up after over 100 bad rows"):
        read(RECORD + "{\n" * 5000)


def test_rows_that_take_many_tries_to_split_end_the_reading(read, monkeypatch):
    monkeypatch.setattr(delimited, "SPARE_TRIES", 1000)
    with pytest.raises(SfitError, match="line 2: over 500 tries a line"):
        read(f"JobID|Comment|JobName|Extra|State\n2{'|a' * 190}|nonsense\n")


def test_one_jobs_rows_have_a_limit_on_their_size(read, monkeypatch):
    monkeypatch.setattr(families, "MOST_CHARS_A_JOB", 2**20)
    with pytest.raises(SfitError, match="job 1 has over 1 MB of rows"):
        read(TABLE + f"1.0|{'X' * 1000}\n" * 2100)


def test_a_pipe_is_measured_and_then_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = gzip.compress(f"{TABLE}2|FAILED\n".encode("utf-16"))
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert [attempt.job.job_id for attempt in SavedFile(str(pipe)).attempts()] == ["1", "2"]


def test_a_job_with_too_many_rows_is_refused_before_the_rest_is_sorted(monkeypatch):
    monkeypatch.setattr(families, "MOST_ROWS_A_JOB", families.ROWS_JUDGED)
    rows = ((line, {"JobID": str(line % 2), "MaxRSS": ""}) for line in range(50_000))
    with pytest.raises(text.Unreadable, match="job 0 has over 5,000 rows"):
        next(families.job_by_job(rows))
    assert next(rows)[0] == 10_001
