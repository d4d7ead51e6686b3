"""sfit import, history and replay."""

import base64
import gzip
import json

import pytest

HEADER = "JobID|User|JobName|State|Submit|Start|End|AllocTRES|NTasks|MaxRSS|SubmitLine\n"


def rows(number, name="run", state="COMPLETED", line="sbatch run.sh"):
    start = 1_700_000_000 + number * 7200
    shared = f"{state}|{start}|{start}|{start + 3600}|cpu=2,mem=8G,node=1"
    return f"{number}|ann|{name}|{shared}|||{line}\n{number}.batch||batch|{shared}|1|1G|\n"


def without_steps(dump):
    return "".join(line for line in dump.splitlines(keepends=True) if ".batch" not in line)


def test_importing_twice_changes_nothing(sfit):
    dump = HEADER + rows(1) + rows(2) + "3|ann\n" + rows(4, state="RUNNING")
    first, second = sfit("import", "-", piped=dump), sfit("import", "-", "--json", piped=dump)
    assert first.stdout == "Added 2 of 3 jobs.\nLeft out, not ended: 1\nRows skipped: 1\n"
    assert first.stderr == "sfit: standard input line 6: skipped: 2 cells for 11 columns\n"
    counts = json.loads(second.stdout)
    assert (counts["added"], counts["already_stored"]) == (0, 2)


def test_a_forgotten_users_jobs_are_not_called_stored(sfit, monkeypatch):
    monkeypatch.setattr("slurm_plugins.slurm.queue.jobs", list)
    sfit("import", "-", piped=HEADER + rows(1))
    assert sfit("forget", "ann").stderr == ""
    again = sfit("import", "-", piped=HEADER + rows(1)).stdout
    assert again == "Added 0 of 1 jobs.\nLeft out, as sfit forget was run for their user: 1\n"


def test_a_dump_without_steps_does_not_shut_out_a_whole_one(sfit):
    assert "sacct -X" in sfit("import", "-", piped=without_steps(HEADER + rows(1))).stdout
    assert sfit("import", "-", piped=HEADER + rows(1)).stdout == "Added 1 of 1 jobs.\n"


def test_history_imports_back_whole(sfit):
    record = {"job_id": "9", "decision_id": "d", "needed_mem_mb": 9.0, "script": "run\n"}
    sfit("import", "-", piped=json.dumps(record))
    exported = sfit("history", "--json").stdout
    sfit("import", "-", piped=exported, state="copy")
    assert json.loads(exported).items() >= record.items()
    assert sfit("history", "--json", state="copy").stdout == exported


def test_a_record_that_names_no_source_for_its_peak_gets_one(sfit):
    records = [
        {"job_id": "1", "peak_mem_mb": 9, "peak_vram_mb": 9, "vram_source": ""},
        {"job_id": "2", "peak_mem_mb": 9, "peak_source": "sacct+cache"},
    ]
    sfit("import", "-", piped="\n".join(map(json.dumps, records)))
    stored = map(json.loads, sfit("history", "--json").stdout.splitlines())
    sources = [(job["peak_source"], job["vram_source"]) for job in stored]
    assert sources == [("import", "import"), ("sacct+cache", None)]


def test_a_jobstats_record_gives_the_peak_with_or_without_step_rows(sfit):
    summary = json.dumps({"nodes": {"n1": {"used_memory": 300 << 20}}}).encode()
    comment = f"JS1:{base64.b64encode(gzip.compress(summary)).decode()}|"
    jobs = comment + rows(1).replace("\n1.", "\n|1.") + comment + without_steps(rows(2))
    dump = f"AdminComment|{HEADER}{jobs}JS1:Short|{without_steps(rows(3))}"
    assert "Added 2 of 3" in sfit("import", "-", piped=dump).stdout
    stored = map(json.loads, sfit("history", "--json").stdout.splitlines())
    assert [(job["peak_mem_mb"], job["peak_source"]) for job in stored] == [(300, "jobstats")] * 2
    replayed = json.loads(sfit("replay", "-", "--json", piped=dump).stdout)
    assert replayed["every_job"]["used_gb_hours"] == pytest.approx(2 * 300 / 1024, abs=0.01)


def test_a_name_cannot_steer_the_terminal(sfit):
    sfit("import", "-", piped=HEADER + rows(1, name="[red]{0}\x1b[2J\nx"))
    assert "8,192    1,024  [red]{0}\\x1b[2J\\nx\n" in sfit("history").stdout


@pytest.mark.slow
def test_replay_reports_its_decisions_and_stores_nothing(sfit, tmp_path):
    dump = HEADER + "".join(map(rows, range(1, 30))) + rows(30, line="sbatch --exclusive run.sh")
    done = sfit("replay", "-", "--json", "--decisions", "out", "--html", "page", piped=dump)
    report = json.loads(done.stdout)
    sizes = [json.loads(line)["mem_mb"] for line in (tmp_path / "out").read_text().splitlines()]
    given = sum(size or 8192 for size in sizes) / 1024
    assert report["every_job"]["given_gb_hours"] == pytest.approx(given)
    assert given <= report["default_rules"]["given_gb_hours"] < 30 * 4
    assert (len(sizes), sizes[-1]) == (30, None)
    assert "--exclusive" in (tmp_path / "page").read_text()
    assert (done.stderr, (tmp_path / "state").exists()) == ("", False)


def test_replay_books_more_for_jobs_that_would_be_rerun(sfit, tmp_path):
    def last_size(*options):
        dump = HEADER + "".join(rows(n, line="sbatch --no-requeue run.sh") for n in range(1, 7))
        sfit("replay", "-", "--decisions", "out", *options, piped=dump)
        return json.loads((tmp_path / "out").read_text().splitlines()[-1])["mem_mb"]

    assert 1024 < last_size() < last_size("--reruns") == 1.5 * 1024


def test_replay_prints_a_short_table(sfit):
    table = sfit("replay", "-", "--at", "submit", piped=HEADER + rows(1) + rows(2)).stdout
    assert ["GB-hours", "asked", "16"] in map(str.split, table.splitlines())
    assert table.startswith("This sample is too small to judge by: 2 measured jobs of 1 user")


def test_replay_takes_the_nodes_from_several_files_and_says_what_it_assumed(sfit, tmp_path):
    (tmp_path / "a.conf").write_text("NodeName=a[1-3] CPUs=4 RealMemory=9000\n")
    (tmp_path / "b.txt").write_text("NODELIST CPUS MEMORY\nb 8 9000\n")
    done = sfit("replay", "-", "--nodes=a.conf", "--nodes=b.txt", piped=HEADER + rows(1))
    assert "on 4 nodes with 20 cores." in done.stdout
    assert "it has no partitions, so any job may use any node" in done.stderr


def test_replay_refuses_nodes_that_no_job_fits(sfit, tmp_path):
    (tmp_path / "nodes").write_text("NodeName=a CPUs=1 RealMemory=9000\n")
    done = sfit("replay", "-", "--nodes=nodes", piped=HEADER + rows(1))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "no job fits the nodes" in done.stderr


def test_replay_with_no_file_and_no_slurm_says_what_to_do(sfit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "run this on a login node, or name a saved file" in sfit("replay").stderr


@pytest.mark.parametrize(
    ("args", "piped", "message"),
    [
        (["import", "absent"], "", "absent: No such file"),
        (["replay", "-"], "JobID|State\n1|FAILED\n", "no Start, End, ReqMem or MaxRSS column"),
        (["replay", "-"], without_steps(HEADER + rows(1)), "without sacct's -X"),
        (
            ["replay", "-"],
            HEADER + rows(1, state="FAILED") + rows(2, state="DONE").replace("DONE", "DO|NE"),
            "cells for",
        ),
        (["replay", "-", "--html", "absent/page"], "", "no such folder"),
        (["replay", "-", "--days", "3"], "", "leave out either it or the file"),
        (["replay", "-", "--nodes", "absent"], "", "absent: No such file"),
        (["replay", "-", "--nodes", "empty.toml", "--html", "empty.toml"], "", "overwritten"),
        (["replay", "empty.toml", "--decisions", "empty.toml"], "", "would be overwritten"),
    ],
)
def test_a_mistake_gives_one_line(sfit, args, piped, message):
    done = sfit(*args, piped=piped)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
