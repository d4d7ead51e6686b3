import json

import pytest

from predictor import Job
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.accounting.saved import text

T0 = 1_700_000_000


def tres(**counts):
    return [{"type": kind, "name": "", "count": count} for kind, count in counts.items()]


def job_of(release):
    """Task 0 of array 7, whose batch step OverMemoryKill stopped, in that release's schema."""

    def number(value, since):
        wrapped = {"set": value is not None, "infinite": False, "number": value or 0}
        return wrapped if release >= since else value

    def state(word):
        return [word] if release >= 23.11 else word

    step_ids = {22.05: "batch", 23.02: {"job_id": 9, "step_id": "batch"}}
    signal = {"id": number(9, 23.11)} if release >= 23.11 else {"signal_id": 9}
    step = {
        "step": {"id": step_ids.get(release, "9.batch")},
        "state": state("CANCELLED"),
        "kill_request_user": "root",
        "exit_code": {"signal": signal},
        "time": {"start": number(T0 + 5, 23.11), "end": number(T0 + 9, 23.11)},
        "nodes": {"count": 1, "range": "n1"},
        "tasks": {"count": 1},
        "tres": {"requested": {"max": tres(mem=120 * 2**20), "total": tres(mem=120 * 2**20)}},
    }
    gpus = {"type": "gres", "name": "gpu", "count": 2}
    return {
        "account": None,
        "job_id": 9,
        "array": {"job_id": 7, "task_id": number(0, 23.02)},
        "het": {"job_id": 0, "job_offset": number(None, 23.02)},
        "user": "ann",
        "name": 'a "jobs": [',
        "state": {"current": state("FAILED")},
        "time": {"submission": T0, "start": T0 + 5, "end": T0 + 9, "limit": number(60, 23.02)},
        "required": {"CPUs": 2},
        "tres": {"allocated": [*tres(cpu=2, mem=100, node=1, energy=None), gpus]},
        "steps": [step],
    }


def dump(*jobs):
    return json.dumps({"meta": {}, "jobs": jobs, "errors": []}, indent=1)


@pytest.mark.parametrize("release", [22.05, 23.02, 23.11, 26.05])
def test_each_release_gives_the_same_job(read, release):
    assert read(dump(job_of(release)))[0] == [
        Job(
            job_id="7_0", submit=T0, start=T0 + 5, end=T0 + 9, user="ann", name='a "jobs": [',
            cpus=2, nodes=1, gpus=2, req_mem_mb=100, time_limit_s=3600, state="FAILED",
            out_of_memory=True, peak_mem_mb=120, peak_source="sacct", given_cpus=2,
        )
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("damage", "lost"),
    [({"tres": {"allocated": [7]}}, "req_mem_mb"), ({"steps": [{}]}, "peak_mem_mb")],
)
def test_a_misshapen_part_costs_that_part_and_not_the_job(read, damage, lost):
    (job,), _ = read(dump(job_of(26.05) | damage))
    assert (job.user, getattr(job, lost)) == ("ann", None)


def test_a_requeue_is_a_flag_beside_the_state(read):
    job = job_of(26.05) | {"state": {"current": ["PENDING", "REQUEUED"]}}
    assert read(dump(job))[0][0].state == "REQUEUED"


def test_jobs_are_read_across_pieces_and_across_joined_dumps(read, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARS", 97)
    jobs = [job_of(26.05) | {"job_id": n, "array": {}} for n in range(1, 7)]
    found, _ = read(dump(*jobs[:4]) + dump(*jobs[4:]))
    assert [job.job_id for job in found] == list("123456")


@pytest.mark.parametrize(
    "reshape",
    [
        lambda jobs: json.dumps(jobs),
        lambda jobs: "\n".join(map(json.dumps, jobs)),
        lambda jobs: f"$ sacct --json\nsacct: warning: slow\n{dump(*jobs)}",
        lambda jobs: json.dumps(json.loads(dump(*jobs), parse_int=float)),
    ],
    ids=["jq .jobs", "jq .jobs[]", "after a prompt", "numbers with a point"],
)
def test_json_that_has_been_through_other_hands(read, reshape):
    jobs = [job_of(26.05), job_of(26.05) | {"array": {}}]
    assert read(reshape(jobs))[0] == read(dump(*jobs))[0]


@pytest.mark.parametrize("endless", ["Infinity", float("inf"), {"set": True, "infinite": True}])
def test_no_time_limit(read, endless):
    job = job_of(26.05)
    job["time"]["limit"] = endless
    assert read(dump(job))[0][0].time_limit_s is None


def test_an_error_that_sacct_met_is_passed_on(read):
    errors = [{"description": "slurmdbd is away"}]
    _, remarks = read(json.dumps({"jobs": [job_of(26.05)], "errors": errors}))
    assert any("slurmdbd is away" in note for note in remarks.notes)
    with pytest.raises(SfitError, match="slurmdbd is away"):
        read(json.dumps({"errors": errors, "jobs": []}))


def test_a_table_after_the_json_is_not_passed_over_in_silence(read):
    _, remarks = read(dump(job_of(26.05)) + "\nJobID|State\n1|FAILED\n")
    assert any("is not JSON" in note for note in remarks.notes)


def test_the_queues_json_is_not_taken_for_accountings(read):
    with pytest.raises(SfitError, match="not a job as sacct"):
        read(dump({"job_id": 1, "job_state": ["RUNNING"]}))


def test_damage_is_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARS", 1000)
    path = tmp_path / "jobs.json"
    path.write_text(dump(*[job_of(26.05)] * 100).replace('"user":', '"user"', 1))
    positions = []
    with pytest.raises(SfitError, match=r"line 4: .*damaged"):
        list(SavedFile(str(path)).attempts(progress=lambda done, _: positions.append(done)))
    assert positions[-1] < path.stat().st_size / 4


def test_an_item_that_is_no_job_is_located(read):
    jobs, remarks = read(dump({}, job_of(26.05)))
    assert (len(jobs), [line for line, _ in remarks.located]) == (1, [4])


def test_a_dump_that_is_cut_short_is_refused(read):
    with pytest.raises(SfitError, match=r"line 4: .*cut short"):
        read(dump(job_of(26.05))[:500])


def test_job_records_are_told_from_sacct_and_their_bad_lines_located(read):
    jobs, remarks = read('{"job_id": "1", "peak": 3}\n{"job_id": \n\n{"job_id": "2"}\n[]\n')
    assert jobs == [Job(job_id="1"), Job(job_id="2")]
    assert [line for line, _ in remarks.located] == [2, 5]
    assert remarks.notes == ["keys that are not read: peak"]


@pytest.mark.parametrize("of_job_s", [0, 5])
def test_cpu_time_is_the_jobs_own_or_else_that_of_its_steps(read, of_job_s):
    record = job_of(22.05)
    record["time"]["total"] = {"seconds": of_job_s, "microseconds": 0}
    record["steps"][0]["time"]["total"] = {"seconds": 3, "microseconds": 250_000}
    (job,), _ = read(dump(record))
    assert job.cpu_s == (of_job_s or 3.25)
