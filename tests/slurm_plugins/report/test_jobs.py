"""sfit report --jobs, on a store whose figures can be worked out in the head."""

import csv
import io
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from predictor import Job
from slurm_plugins.cli import report_jobs
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.decision import Decision
from slurm_plugins.report import remote
from slurm_plugins.report.query import LAST_SECOND, JobsQuestion
from slurm_plugins.slurm.token import Per
from tests.slurm_plugins.report.stores import GB, HOUR

NOW = int(time.time())
USUAL = {"end": NOW - 10 * HOUR, "name": "job.sh", "time_limit_s": 2 * HOUR, "cpu_s": 3 * HOUR}


@pytest.fixture
def queue(monkeypatch, tmp_path):
    """Real Slurm's queue is tested in tests/cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slurm_plugins.slurm.job_list.jobs_in_queue", lambda user: jobs)
    monkeypatch.setattr("slurm_plugins.slurm.job_list.task_names", lambda numbers: {})
    return (jobs := [])


@pytest.fixture
def run(site):
    return lambda **facts: site.run(**USUAL | facts)


@pytest.fixture
def jobs(sfit_report, site, queue):
    def jobs(*options, key="jobs"):
        done = sfit_report(site.folder, "--jobs", "--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)[key]

    return jobs


def ids(rows):
    return [row["job_id"] for row in rows]


def test_a_row_has_each_size_and_efficiency(site, run, jobs, sfit_report):
    grown = {"given_mem_mb": 2 * GB, "could_grow": True, "grown_mem_mb": 5 * GB}
    used = {"peak_mem_mb": 4 * GB, "given_cpus": 6, "gpus": 2, "gpu_busy_s": HOUR / 2}
    job = run(hours=1.5, waited_s=HOUR / 2, **grown | used)
    site.stage(job, {"role": "in", "path": "/atlas", "tier": "/local"})
    with site.staged._database.writing() as database:
        database.execute("INSERT INTO gains VALUES ('root', '1', ?, NULL, 300)", [job.end])
    heading, row = sfit_report(site.folder, "--jobs").stdout.splitlines()[:2]
    assert dict(zip(heading.split(), row.split(maxsplit=11), strict=True)) == {
        "JobID": "1", "JobName": "job.sh", "State": "COMPLETED", "Elapsed": "01:30:00",
        "TimeEff": "50.0%", "CPUEff": "50.0%", "GPUEff": "25.0%", "Asked": "8.0G",
        "Booked": "2.0G", "Used": "4.0G", "MemEff": "50.0%",
        "Notes": "grew to 5.0G; waited 00:30:00 for memory; staging saved 00:05:00",
    }  # fmt: skip
    assert [(row["delayed"], row["staged"]) for row in jobs()] == [(1, 1)]


def test_what_was_not_measured_is_unknown_and_not_zero(run, jobs):
    run(cpu_s=None, peak_mem_mb=None, time_limit_s=None, gpus=1)
    run(start=None, state="CANCELLED", cpu_s=None, peak_mem_mb=None)
    for row in jobs():
        assert {row[f"{kind}_efficiency"] for kind in ("time", "cpu", "gpu", "memory")} == {None}


def test_a_rerun_is_one_row_and_an_id_that_is_used_again_is_two(site, run, jobs):
    site.rerun(run(state="REQUEUED", given_mem_mb=GB, out_of_memory=True))
    run(job_id="1", end=NOW - HOUR)
    first, second = jobs()
    assert (first["reruns"], first["states"], first["used_mb"]) == (1, {"COMPLETED": 1}, 4 * GB)
    assert (first["out_of_memory"], second["reruns"], second["requeues"]) == (0, 0, 0)


def test_an_array_is_one_row_with_its_largest_task(site, run, jobs, queue, sfit_report):
    for task, (peak_gb, cpu_hours) in enumerate([(1, 1), (6, 2), (2, 3)], 8):
        state = "FAILED" if task == 8 else "COMPLETED"
        run(job_id=f"7_{task}", peak_mem_mb=peak_gb * GB, cpu_s=cpu_hours * HOUR, state=state)
    queue.append(Job(job_id="7_[11-20]", user="root", submit=NOW - HOUR, state="PENDING"))
    (row,) = jobs()
    assert (row["job_id"], row["states"]) == ("7_*", {"PENDING": 10, "COMPLETED": 2, "FAILED": 1})
    assert (row["memory_efficiency"], row["cpu_efficiency"], row["end"]) == (0.75, 0.5, None)
    assert ids(jobs("--tasks")) == ["7_8", "7_9", "7_10", "7_[11-20]"]
    assert " 10 PD, 2 CD, 1 F " in sfit_report(site.folder, "--jobs").stdout
    assert ids(jobs("7_12")) == ["7_[11-20]"]


@pytest.fixture
def several(run):
    run(job_id="9", user="ada", state="TIMEOUT", peak_mem_mb=3 * GB)
    run(job_id="10", partition="gpu", name="train", peak_mem_mb=2 * GB)
    run(job_id="11_1", state="FAILED")
    run(job_id="11_2", state="OUT_OF_MEMORY", peak_mem_mb=8 * GB)
    run(job_id="110", end=NOW - 30 * 86_400)


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ("", "9 10 11_*"),
        ("110 9", "9 110"),
        ("11,10", "10 11_*"),
        ("11_2", "11_2"),
        ("-u ada", "9"),
        ("--partition gpu", "10"),
        ("--name tr*", "10"),
        ("-s to,Failed", "9 11_1"),
        ("-S CD,OOM", "9 11_1"),
        ("--since w=5 --until d=2,h=1", "110"),
        ("--since h=9,m=30", ""),
        ("--sort MemEff", "10 9 11_*"),
        ("--sorting=maxrss --reverse", "11_* 9 10"),
        ("--group-by name --since 5w", "9 10 110..."),
    ],
)
def test_filters_and_orders(several, jobs, options, found):
    assert ids(jobs(*options.split())) == found.split()


@pytest.mark.parametrize(
    ("files", "options", "found"),
    [
        ("slurm-110.out slurm-11_1.out results_9", "", "11_1 110"),
        ("slurm-110.out", "--since 7d", "9 10 11_*"),
        ("logs/run_2_x_9.out logs/map_11_2 logs/job.sh", "logs", "9 11_2"),
        ("a-10.out 9.out", "a-10.out 9.out --sort mtime", "9 10"),
        ("o.11.02.txt o.9.4294967294.txt", "--slurm-format logs/%x.%A.%2a.txt", "9 11_2"),
    ],
)
def test_output_files_name_jobs(several, jobs, tmp_path, files, options, found):
    (tmp_path / "logs").mkdir()
    for age, name in enumerate(files.split()):
        (tmp_path / name).touch()
        os.utime(name, (age, age))
    assert ids(jobs(*options.split())) == found.split()


def test_a_table_of_this_folders_jobs_says_that_there_may_be_more(
    several, site, queue, sfit_report
):
    assert sfit_report(site.folder, "--jobs").stderr == ""
    Path("slurm-10.out").touch()
    assert "for all, add --since 7d" in sfit_report(site.folder, "--jobs").stderr


def test_a_task_is_found_by_its_own_number(several, jobs, monkeypatch):
    monkeypatch.setattr("slurm_plugins.slurm.job_list.task_names", lambda numbers: {"13": "11_2"})
    assert [(row["job_id"], row["file"]) for row in jobs("map_13.out")] == [("11_2", "map_13.out")]


def test_a_lone_column_of_ids_lists_the_files_for_xargs(several, site, queue, sfit_report):
    done = sfit_report(site.folder, "slurm-11_1.out", "slurm-11_2.out", "10", "5", "--format=jobid")
    assert done.stdout == "10\nslurm-11_1.out\nslurm-11_2.out\n"
    assert done.stderr == "sfit: not among the stored jobs that match the options: 5\n"


@pytest.mark.parametrize(("option", "delimiter"), [("-p", "|"), ("--csv", ","), ("-d;", ";")])
def test_a_name_stays_one_cell_and_no_formula(site, run, queue, sfit_report, option, delimiter):
    run(name="=a|b,c\n\x1b[2J")
    done = sfit_report(site.folder, "--jobs", option, "--format=+Partition%>9")
    (row,) = csv.DictReader(io.StringIO(done.stdout), delimiter=delimiter)
    assert (row["JobName"], row["Asked"], row["MemEff"]) == ("'=a|b,c\\n\\x1b[2J", "8192", "12.5")
    assert (row["Partition"], row["GPUEff"]) == ("main", "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--state DONE", "DONE is not a job state"),
        ("--format JobID,Colour", "no column 'Colour'"),
        ("--sort Colour", "no column 'Colour'"),
        ("job.sh", "job.sh is no job id"),
        (".", ". holds no job's output"),
        ("--slurm-format %x.out", "has no %j"),
        ("--jobs --html x", "--html and --by"),
        ("--jobs --since x=1", "not a time"),
        ("-d ab", "give one character"),
        ("-p --json", "choose one"),
    ],
)
def test_a_mistake_gets_one_line(site, queue, sfit_report, options, cause):
    done = sfit_report(site.folder, *options.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_pages_add_up_and_too_many_runs_are_refused(several, site, jobs, sfit_report, monkeypatch):
    monkeypatch.setattr(remote, "RUNS_A_PAGE", 2)
    monkeypatch.setattr(report_jobs, "MOST_IDS", 1)
    assert ids(jobs()) == ids(jobs("9", "10", "11_1", "11_2")) == ["9", "10", "11_*"]
    monkeypatch.setattr(report_jobs, "MOST_RUNS", 3)
    assert "over 3 runs match" in sfit_report(site.folder, "--jobs").stderr


def test_a_page_that_does_not_fit_in_an_answer_is_cut_short(site, run, monkeypatch):
    for _ in range(30):
        run(name=os.urandom(99).hex())
    monkeypatch.setattr(remote, "MOST_PACKED_BYTES", 2000)
    whole = remote.page_of_jobs(site.folder, JobsQuestion(since=0, until=LAST_SECOND))
    page = json.loads(remote._inflated(remote.pack_jobs(whole)))
    assert page["has_more"]
    assert page["rows"] == whole["rows"][: len(page["rows"])] != []


@pytest.mark.slow
def test_the_service_gives_a_user_their_own_runs_only(site, run):
    run(user="ada")
    run(user="1999999")
    runner, asked = remote.ReportRunner(site.folder), {"since": 0, "until": LAST_SECOND}
    answer = runner.answer_for_jobs(1_999_999, False, asked | {"job_ids": ["1", "2"]})
    assert [row[1] for row in json.loads(remote._inflated(answer["report"]))["rows"]] == ["2"]
    with pytest.raises(SfitError, match="your own jobs only"):
        runner.answer_for_jobs(1_999_999, False, asked | {"user": "ada"})


WASTEFUL = {"time_limit_s": 24 * HOUR, "peak_source": "kernel"}
LESS_TIME, LESS_MEMORY = "--time=02:00:00", "--mem=1300M"


@pytest.mark.parametrize(
    ("other", "lines"),
    [
        ({}, [LESS_MEMORY, LESS_TIME]),
        ({"state": "FAILED"}, []),  # two completed runs are too few
        ({"peak_source": "sacct"}, ["--mem=1600M", LESS_TIME]),
        ({"peak_mem_mb": 2 * GB}, ["--mem=4G", LESS_TIME]),
        ({"needed_mem_mb": 7 * GB}, [LESS_TIME]),
        ({"peak_mem_mb": None}, [LESS_TIME]),
        ({"hours": 7}, [LESS_MEMORY]),
        ({"script": "java -Xmx$((SLURM_MEM_PER_NODE - 2048))m"}, [LESS_TIME]),
        ({"called": "srun --mem=6G tool"}, [LESS_TIME]),
        ({"script": "#!/bin/sh\n#SBATCH --signal=B:USR1@7200\nrun"}, [LESS_MEMORY]),
        ({"script": "#!/bin/sh\n#SBATCH --time-min=12:00:00\nrun"}, [LESS_MEMORY]),
        ({"state": "OUT_OF_MEMORY"}, ["--mem=16G"]),
    ],
)
def test_advice_would_have_held_every_run_even_one_that_is_not_shown(run, jobs, other, lines):
    run(**WASTEFUL | {"user": "ada", "peak_mem_mb": 8 * GB, "job_id": "90", "mode": None})
    run(**WASTEFUL | other | {"end": NOW - 20 * 86_400})
    for _ in range(2):
        run(**WASTEFUL)
    found = [line["line"] for one in jobs("3", key="advice") for line in one["lines"]]
    assert found == [f"#SBATCH {line}" for line in lines]


def test_a_timeout_or_an_earlier_kill_holds_the_advice_back(run, jobs):
    run(**WASTEFUL | {"state": "TIMEOUT"})
    run(**WASTEFUL | {"state": "OUT_OF_MEMORY", "req_mem_mb": 2 * GB, "end": NOW - 20 * HOUR})
    for _ in range(3):
        run(**WASTEFUL)
    ((line,),) = (one["lines"] for one in jobs(key="advice"))
    assert line["line"] == "#SBATCH --mem=4G"


@pytest.mark.parametrize(
    ("per", "facts", "lines"),
    [
        (Per.CPU, {}, ["--mem-per-cpu=325M"]),
        (Per.CPU, {"nodes": 2}, ["--mem-per-cpu=650M"]),
        (None, {"nodes": 2}, []),
        (Per.CPU, {"cpu_s": 1800, "time_limit_s": 2 * HOUR}, [LESS_MEMORY, "--cpus-per-task=1"]),
        (Per.CPU, {"cpu_s": 1800, "peak_mem_mb": 7 * GB}, []),  # fewer CPUs would be less memory
        (Per.NODE, {"cpu_s": 1800, "time_limit_s": 1.2 * HOUR}, [LESS_MEMORY]),
    ],
)
def test_advice_keeps_the_form_of_the_request(site, run, jobs, sfit_report, per, facts, lines):
    for number in range(3):
        job = run(mode=None, decision_id=f"x{number}", peak_source="kernel", **facts)
        if per:
            asked = replace(job, script=None)
            made = Decision(id=job.decision_id, uid=0, mode="observe", job=asked, per=per, why="")
            site.decisions.record(made)
    printed = sfit_report(site.folder, "--jobs").stdout.splitlines()
    assert [line.split()[1] for line in printed if line.startswith("  #SBATCH")] == lines


@pytest.mark.parametrize(("hours", "lines"), [(0.5, [LESS_MEMORY, LESS_TIME]), (3, [])])
def test_a_task_that_outlasts_the_ended_ones_holds_the_advice_back(run, jobs, queue, hours, lines):
    for task in range(3):
        run(**WASTEFUL, job_id=f"7_{task}")
    start = NOW - int(hours * HOUR)
    queue.append(Job(job_id="7_3", user="root", name="job.sh", start=start, state="RUNNING"))
    found = [line["line"] for one in jobs("7_1", "-s", "CD", key="advice") for line in one["lines"]]
    assert found == [f"#SBATCH {line}" for line in lines]


def test_unknown_values_come_last_in_either_order(run, jobs):
    for peak_mb in (None, 100, 200):
        run(peak_mem_mb=peak_mb)
    assert ids(jobs("--sort", "Used")) == ["2", "3", "1"]
    assert ids(jobs("--sort", "Used", "--reverse")) == ["3", "2", "1"]


def test_a_job_that_an_option_hides_is_not_said_to_be_missing(several, site, queue, sfit_report):
    done = sfit_report(site.folder, "9", "10", "--partition=gpu")
    assert done.stderr == "sfit: not among the stored jobs that match the options: 9\n"
