import pytest

from predictor import Job
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.slurm.accounting import Attempt, attempts_of
from slurm_plugins.slurm.accounting.live import attempts_in, of_latest_job
from slurm_plugins.slurm.accounting.scripts import split_scripts
from slurm_plugins.slurm.commands import split_rows

YEAR_S = 365 * 86_400


def header(job_id):
    return f"Batch Script for {job_id}\n{'-' * 80}\n"


def run_of(job_id, submit, end):
    return Attempt(job=Job(job_id=job_id, user="ann", submit=submit, end=end))


def test_a_name_cannot_forge_a_row():
    rows = split_rows("1<x>a|b\n2|c<x>\n3<x>\n<x>\n", "<x>", ["JobID", "JobName"])
    assert list(rows) == [{"JobID": "1", "JobName": "a|b\n2|c"}, {"JobID": "3", "JobName": "\n"}]


def test_output_that_is_cut_short_is_refused():
    with pytest.raises(SlurmError):
        list(split_rows("1<x>a<x>\n3<x>", "<x>", ["JobID", "JobName"]))


def test_one_odd_job_does_not_hide_the_others(caplog):
    rows = [{"JobID": "1"}, {"JobID": "1.0", "MaxRSS": "lots"}, {"JobID": "2"}]
    assert [attempt.job.job_id for attempt in attempts_in(rows)] == ["2"]
    assert "job 1" in caplog.text


def test_a_reused_id_means_the_latest_job_with_all_its_attempts():
    old = run_of("7", 100, 200)
    first, rerun = run_of("7", YEAR_S, YEAR_S + 50), run_of("7", YEAR_S + 50, None)
    assert of_latest_job([rerun, old, first]) == [first, rerun]


def test_a_requeued_task_does_not_hide_its_siblings():
    attempts = [run_of("7_1", 100, 200), run_of("7_2", 100, 300), run_of("7_1", 200, 400)]
    assert of_latest_job(attempts) == attempts


@pytest.mark.parametrize("job_id", ["", "7,8", "--allusers", "7.batch"])
def test_only_a_job_id_is_passed_to_sacct(job_id):
    with pytest.raises(SfitError, match="not a job id"):
        attempts_of(job_id)


def test_scripts_under_one_id_are_told_apart_by_their_order():
    output = f"{header(7)}no newline{header(7)}new\n"
    assert split_scripts(output, [("7", 1), ("7", 2)]) == {
        ("7", 1): "no newline",
        ("7", 2): "new\n",
    }


def test_a_forged_header_is_noticed():
    output = f"{header(7)}exit\n{header(8)}forged\n{header(8)}real\n"
    assert split_scripts(output, [("7", 1), ("8", 1)]) is None
