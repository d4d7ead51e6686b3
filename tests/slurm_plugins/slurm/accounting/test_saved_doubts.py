"""Files that could be misread in silence, and files that could take for ever."""

import time
from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting.saved import families, text

T0 = 1_700_000_000


def peaks(jobs):
    return {job.job_id: job.peak_mem_mb for job in jobs}


def test_a_step_that_units_rounded_to_nothing_was_still_sampled(read):
    rows = (
        f"{step}|{T0}|{T0 + 900}|{peak}\n"
        for step, peak in [("1", ""), ("1.batch", "0.00G"), ("1.0", "2G")]
    )
    (job,), _ = read("JobID|Start|End|MaxRSS\n" + "".join(rows))
    assert job.peak_mem_mb == pytest.approx(2048 + 5.12)


def test_a_peak_that_units_rounded_to_ten_gigabytes_is_not_learned(read):
    jobs, remarks = read("JobID|MaxRSS\n1|\n1.batch|0.01T\n2|\n2.batch|1.50T\n")
    assert peaks(jobs) == {"1": None, "2": 1.5 * 2**20}
    assert "without --units" in remarks.located[0][1]


def test_a_node_count_that_units_rounded_is_unknown(read):
    (job,), _ = read("JobID|ReqNodes|ReqMem\n1|0.01K|6G\n")
    assert job.nodes is None


@pytest.mark.parametrize(("end", "peak_mb"), [("11214", None), ("11.5", None), ("2097152", 2)])
def test_a_file_that_stops_inside_a_peak_does_not_give_what_is_left_of_it(read, end, peak_mb):
    jobs, remarks = read(f"JobID|MaxRSS\n1|\n1.batch|{end}")
    assert (peaks(jobs), remarks.skipped) == ({"1": peak_mb}, peak_mb is None)


def test_a_name_that_a_spreadsheet_split_does_not_shift_its_row(read):
    jobs, remarks = read(
        "JobID;JobName;WorkDir;SubmitLine;\n1;a;b;/home;sbatch a.sh x\n2;c;/home;sbatch a.sh y;\n"
    )
    found = [(job.name, job.workdir, job.arguments) for job in jobs]
    assert (found, remarks.skipped) == ([("a;b", "/home", "x"), ("c", "/home", "y")], 0)


def test_steps_whose_ids_a_spreadsheet_took_for_numbers_all_count(read):
    jobs, _ = read(
        f"JobID;State;Start;End;NTasks;MaxRSS\n7;COMPLETED;{T0};{T0 + 9};;\n"
        f"7;CANCELLED;{T0};{T0};1;\n7.1;FAILED;{T0};{T0 + 1};1;9M\n"
        f"7.1;FAILED;{T0 + 2};{T0 + 3};1;1M\n"
    )
    assert [(job.state, job.peak_mem_mb) for job in jobs] == [("COMPLETED", 9)]


def test_a_step_id_with_a_decimal_comma_costs_its_job_the_peak(read):
    jobs, remarks = read("JobID;MaxRSS\n7;\n7.batch;1M\n7,1;9G\n")
    assert (peaks(jobs), remarks.skipped) == ({"7": None}, 1)


def test_a_kill_is_seen_though_its_exit_code_became_a_time_of_day(read):
    (job,), _ = read(
        "JobID;State;ExitCode;ReqMem;MaxRSS\n1;FAILED;0:09;9M;\n1.batch;CANCELLED by 0;0:09;;9M\n"
    )
    assert job.out_of_memory


@pytest.mark.parametrize("point", ".,")
def test_times_that_a_spreadsheet_left_as_day_numbers_are_read_to_the_second(read, point):
    (job,), remarks = read("JobID;Start;End\n1;45939;45939.11471\n".replace(".", point))
    moments = [datetime(2025, 10, 9), datetime(2025, 10, 9, 2, 45, 11)]
    assert [job.start, job.end] == [moment.timestamp() for moment in moments]
    assert any("day numbers" in note for note in remarks.notes)


def test_day_numbers_that_lost_their_seconds_are_refused(read):
    with pytest.raises(SfitError, match="not a full date and time"):
        read("JobID;Start;End\n1;45939.11;45939.16\n")


def test_greps_colours_are_no_part_of_a_name(read, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARS", 40)
    rows = (f"{number}|\x1b[01;31m\x1b[Kann\x1b[m\x1b[K\n" for number in range(1, 50))
    jobs, _ = read("JobID|User\n" + "".join(rows))
    assert [job.user for job in jobs] == ["ann"] * 49


def test_our_token_tells_where_a_name_with_the_delimiter_starts(read):
    (job,), _ = read("JobID|AdminComment|JobName\n1|sfit1:id=a,state=left|a|b\n")
    assert job.name == "a|b"


def test_a_folder_may_hold_the_delimiter(read):
    (job,), _ = read("JobID|WorkDir|SubmitLine\n1|/a|b|sbatch a.sh c|d\n")
    assert (job.workdir, job.arguments) == ("/a|b", "c|d")


def test_a_last_column_takes_more_lines_only_if_its_jobs_step_follows(read):
    jobs, remarks = read("JobID|JobName\n1|two\nlines\n1.batch|batch\n2|one\n2 rows in all\n")
    assert [job.name for job in jobs] == ["two\nlines", "one"]
    assert [line for line, _ in remarks.located] == [6]


def test_a_complaint_of_saccts_is_no_part_of_a_submit_line(read):
    (job,), remarks = read("JobID|SubmitLine\n1|sbatch a.sh x\nsacct: error: lost\n")
    assert (job.arguments, remarks.skipped) == ("x", 1)


def test_a_comment_cannot_make_a_table_pass_for_json(read):
    assert len(read('JobID|State|Comment\n1|FAILED|{"jobs": [\n')[0]) == 1


@settings(max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(*[st.text("ab /|;\n#-", max_size=6)] * 3, st.sampled_from(["|", ";", "|#"]))
@pytest.mark.slow
def test_whatever_users_type_is_read_as_typed_or_reported(read, name, folder, words, delimiter):
    name, folder, words = f"n{name}n", f"/{folder}f", f"w{words}w"
    rows = [
        ["JobID", "State", "JobName", "MaxRSS", "WorkDir", "SubmitLine"],
        ["1", "FAILED", name, "", folder, f"sbatch a.sh {words}"],
        ["1.batch", "FAILED", "batch", "1M", "", ""],
        ["2", "FAILED", "other", "", "/", "sbatch a.sh"],
    ]
    jobs, remarks = read("".join(f"{delimiter.join(row)}\n" for row in rows))
    found = [(job.name, job.workdir, job.arguments, job.peak_mem_mb) for job in jobs]
    assert found[-1] == ("other", "/", "", None)
    assert found[0] == (name, folder, words, 1) or remarks.skipped


def fixed(*rows, widths=(8, 7, 6, 9)):
    padded = (b" ".join(map(bytes.rjust, row, widths)) + b" \n" for row in rows)
    return b"".join(padded)


FIXED_HEADER = fixed(
    (b"JobID", b"JobName", b"MaxRSS", b"State"),
    (b"-" * 8, b"-" * 7, b"-" * 6, b"-" * 9),
)


def read_fixed(read, *rows):
    return read(FIXED_HEADER + fixed(*rows))


@pytest.mark.parametrize(
    ("written", "name"), [(b"a\nb\nc", "a\nb\nc"), (b"caf\xc3\xa9\xc3+", "café?+"), (b"c++", "c++")]
)
def test_names_in_fixed_width(read, written, name):
    (job,), remarks = read_fixed(read, (b"1", written, b"", b"FAILED"))
    assert (job.name, job.state, remarks.skipped) == (name, "FAILED", 0)
    assert any("cut short" in note for note in remarks.notes) == (len(written) == 7)


def test_a_peak_that_fixed_width_cut_short_is_not_replaced_by_a_smaller_steps(read):
    jobs, remarks = read_fixed(
        read,
        (b"1", b"a", b"", b"FAILED"),
        (b"1.batch", b"batch", b"1M", b"FAILED"),
        (b"1.0", b"a", b"12345+", b"FAILED"),
    )
    assert (peaks(jobs), remarks.skipped) == ({"1": None}, 1)


def test_fixed_width_without_a_header_has_saccts_own_widths(read):
    rows = fixed((b"1", b"a b", b"ann", b""), (b"1.0", b"", b"", b"2M"), widths=(12, 30, 9, 10))
    (job,), _ = read(rows, "JobID,JobName%30,User,MaxRSS")
    assert (job.name, job.user, job.peak_mem_mb) == ("a b", "ann", 2)


def starts(read, *times):
    jobs, _ = read("JobID|Start\n" + "".join(f"{n}|{time}\n" for n, time in enumerate(times, 1)))
    return [datetime.fromtimestamp(job.start) for job in jobs]


@pytest.mark.parametrize("form", ["%d/%m/%y %T", "%y-%m-%d %T", "%d.%m.%y %T", "%m/%d/%y %T"])
def test_a_short_year_is_told_from_the_day_by_which_of_them_changes(read, form):
    moments = [datetime(2024, 3, day, 10) for day in (14, 16, 20)]
    assert starts(read, *(f"{moment:{form}}" for moment in moments)) == moments


@pytest.mark.parametrize("times", [["24/03/25 10:00"], ["01/02/2024 10:00", "11/02/2024 10:00"]])
def test_dates_with_two_readings_are_not_guessed(read, times):
    with pytest.raises(SfitError, match="cannot tell the day"):
        starts(read, *times)


def test_a_stated_order_holds_after_a_spreadsheet_has_dropped_the_seconds(read, monkeypatch):
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%D %T")
    assert starts(read, "3/4/2025 10:00") == [datetime(2025, 3, 4, 10)]


def test_ten_digits_that_are_no_past_time_are_not_taken_for_unix_seconds(read):
    (job,), remarks = read("JobID|Start\n1|9912251153\n")
    assert job.start is None
    assert any("not a time at which" in note for note in remarks.notes)


def test_assumptions_about_times_are_told(read):
    _, remarks = read("JobID|Start|End\n1|2025-03-04 11:00:00|2025-03-04 01:00:00\n")
    assert remarks.assumed_zone == time.tzname[0]
    assert any("end before they start" in note for note in remarks.notes)
    assert read("JobID|Start\n1|2025-03-04T11:00:00+01:00\n")[1].assumed_zone is None


@pytest.mark.parametrize("column", [1, 2])
def test_a_sorted_file_of_any_length_keeps_each_jobs_steps(read, monkeypatch, column):
    monkeypatch.setattr(families, "OPEN_ROWS", 20)
    monkeypatch.setattr(families, "ROWS_JUDGED", 20)
    rows = [["5.1", "x", "1M", "too many"]]
    for n in range(1, 50):
        rows += [[f"{n}", f"a{n}", ""], [f"{n}.batch", "", "1M"], [f"{n}.0", "z", f"{n}M"]]
    rows.sort(key=lambda row: row[column])
    jobs, remarks = read("JobID|User|MaxRSS\n" + "".join(f"{'|'.join(row)}\n" for row in rows))
    assert peaks(jobs) == {str(n): n + 1 for n in range(1, 50)} | {"5": None}
    assert remarks.skipped == 1


@pytest.mark.slow
def test_each_run_of_a_scrontab_entry_keeps_its_own_step(read):
    rows = (f"1|{T0 + 60 * n}|\n1.batch|{T0 + 60 * n}|{n}M\n" for n in range(1, 5000))
    jobs, _ = read("JobID|Start|MaxRSS\n" + "".join(rows))
    assert [job.peak_mem_mb for job in jobs] == list(range(1, 5000))


@pytest.mark.parametrize("blank", [" ", "\n"])
def test_a_megabyte_of_blanks_does_not_hang_the_search_for_a_header(read, blank):
    with pytest.raises(SfitError, match="no header row"):
        read(blank * 1_000_000 + "x")


def test_a_huge_bad_cell_is_not_quoted_whole(read):
    _, remarks = read(f"JobID|State|End\n1|{'x' * 9000}|\n2|{'x' * 9000}|y\n")
    assert max(len(remarks.located[0][1]), len(remarks.notes[-1])) < 400


def test_a_job_with_endless_rows_is_refused(read, monkeypatch):
    monkeypatch.setattr(families, "MOST_ROWS_A_JOB", 10)
    monkeypatch.setattr(families, "FEW_ROWS", 5)
    with pytest.raises(SfitError, match="line 12: job 1 has over 10 rows"):
        read("JobID|MaxRSS\n" + "1.0|1M\n" * 20)
