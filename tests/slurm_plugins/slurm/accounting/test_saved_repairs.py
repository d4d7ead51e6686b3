"""Times that a file gives only through Elapsed, and rows with one bad cell."""

import json
from dataclasses import replace

import pytest

from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.token import Token

T0 = 1_700_000_000


def steps_in_turn(columns):
    """A job of three hours, with a 1000 MB step in each."""
    spans = {"1": (0, 3, ""), "1.batch": (0, 3, "6M")}
    spans |= {f"1.{hour}": (hour, 1, "1000M") for hour in range(3)}
    lines = [f"JobID|State|MaxRSS|{columns}"]
    for name, (first, hours, peak) in spans.items():
        times = {
            "Start": T0 + 3600 * first,
            "End": T0 + 3600 * (first + hours),
            "Elapsed": f"0{hours}:00:00",
            "ElapsedRaw": 3600 * hours,
        }
        lines.append(
            f"{name}|COMPLETED|{peak}|{'|'.join(str(times[c]) for c in columns.split('|'))}"
        )
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "columns", ["Start|End", "Start|Elapsed", "End|Elapsed", "Start|ElapsedRaw", "ElapsedRaw|End"]
)
def test_any_two_times_give_the_third_for_jobs_and_steps(read, columns):
    (job,), _ = read(steps_in_turn(columns), needs=["Start", "End"])
    assert (job.start, job.end, job.peak_mem_mb) == (T0, T0 + 3 * 3600, 1006)


@pytest.mark.parametrize("end", ["Unknown", "", "soon"])
def test_elapsed_fills_in_an_end_that_is_lost(read, end):
    (job,), _ = read(steps_in_turn("Start|End|Elapsed").replace(f"{T0 + 7200}|01", f"{end}|01"))
    assert job.peak_mem_mb == 1006


def test_steps_that_cannot_be_placed_in_time_are_added_up_with_a_note(read):
    (job,), remarks = read(steps_in_turn("Elapsed"))
    assert job.peak_mem_mb == 3006
    assert any("taken to overlap" in note for note in remarks.notes)


@pytest.mark.parametrize(
    ("row", "times"),
    [
        (f"RUNNING|{T0}|Unknown|01:00:00|00:00:00", (T0, None)),
        (f"CANCELLED|None|{T0}|00:00:00|00:00:00", (None, T0)),
        (f"FAILED|{T0}||1-00:00:00|01:00", (T0, T0 + 86_460)),
    ],
)
def test_elapsed_invents_no_time_and_leaves_out_suspension(read, row, times):
    (job,), _ = read(f"JobID|State|Start|End|Elapsed|Suspended\n1|{row}\n")
    assert (job.start, job.end) == times


GOOD = f"""\
JobID|State|Submit|Start|End|Timelimit|ReqMem|AllocTRES|NTasks|MaxRSS|TRESUsageInTot
1|COMPLETED|{T0 - 9}|{T0}|{T0 + 9}|10:00|4G|cpu=1,gres/gpu=1,node=1|||
1.batch|COMPLETED||{T0}|{T0 + 9}|||cpu=1,node=1|1|10M|gres/gpumem=5M,mem=10M
1.0|COMPLETED||{T0 + 1}|{T0 + 8}|||cpu=1,node=1|2|700M|gres/gpumem=900M,mem=800M
"""
NO_PEAK = {"peak_mem_mb": None, "peak_source": None}


@pytest.mark.parametrize(
    ("good", "bad", "column", "lost"),
    [
        ("|10:00|", "|ten|", "Timelimit", {"time_limit_s": None}),
        ("|4G|", "|four|", "ReqMem", {"req_mem_mb": None}),
        (f"|{T0 - 9}|", "|Ystday 14:02|", "Submit", {"submit": None}),
        ("1|COMPLETED", "1|DONE", "State", {"state": None}),
        (f"|{T0 + 1}|", "|early|", "Start", {}),
        ("|700M|", "|lots|", "MaxRSS", NO_PEAK),
        ("|700M|", "|16384P|", "MaxRSS", NO_PEAK),
        ("|2|700M", "|two|700M", "NTasks", NO_PEAK),
        ("|2|700M", "|16384P|700M", "NTasks", NO_PEAK),
    ],
)
def test_one_bad_cell_costs_that_field_and_not_the_job(read, tmp_path, good, bad, column, lost):
    (whole,), _ = read(GOOD)
    (job,), remarks = read(GOOD.replace(good, bad, 1))
    assert (job, remarks.skipped, remarks.bad_values) == (replace(whole, **lost), 0, 1)
    assert remarks.notes[-1].startswith(f"{column} in line ")
    assert next(SavedFile(str(tmp_path / "jobs.txt")).attempts()).settled


@pytest.mark.parametrize("hosts", ["n[1-99999999999][1-99999999999]", "n[a-b]", "n[]"])
def test_an_absurd_node_list_costs_only_the_count_of_nodes(read, hosts):
    (job,), remarks = read(f"JobID|State|NodeList\n1|FAILED|{hosts}\n")
    assert (job.nodes, job.state, remarks.bad_values) == (None, "FAILED", 1)


def test_an_absurd_elapsed_costs_only_the_time_that_it_would_give(read):
    (job,), remarks = read(steps_in_turn("Start|ElapsedRaw").replace("|3600", "|4294967294", 1))
    assert (job.peak_mem_mb, remarks.skipped, remarks.bad_values) == (2006, 0, 1)


@pytest.mark.parametrize("key", ["asked", "given", "minutes"])
def test_a_token_with_an_absurd_number_is_passed_over(key):
    assert Token.find(f"sfit1:id=1,state=cut,moved=type,{key}=9")
    assert not Token.find(f"sfit1:id=1,state=cut,moved=type,{key}={'9' * 400}")


@pytest.mark.parametrize("infinite", ["18446744073709551614", "16E", "16384P", "16777216T", "x"])
def test_a_gpu_figure_that_slurm_lacks_costs_only_the_gpu_peak(read, infinite):
    (job,), remarks = read(GOOD.replace("gpumem=900M", f"gpumem={infinite}"))
    assert (job.peak_mem_mb, job.peak_vram_mb, remarks.skipped) == (810, None, 0)


def test_a_record_loses_one_bad_value_and_is_skipped_for_two(read):
    one, two = {"job_id": "1", "cpus": 2, "peak_mem_mb": "4G"}, {"job_id": "2", "cpus": "two"}
    (job,), remarks = read(f"{json.dumps(one)}\n{json.dumps(one | two)}\n")
    assert (job.job_id, job.cpus, job.peak_mem_mb, job.peak_source) == ("1", 2, None, None)
    assert (remarks.bad_values, remarks.skipped) == (1, 1)
