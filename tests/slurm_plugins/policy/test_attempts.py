"""Attempts of jobs that could grow, from accounting's rows to the history's records."""

import pytest

from slurm_plugins.controller.counters import Counters
from slurm_plugins.policy.attempts import as_asked
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.policy.node_reports import GrowthReport, PeakReport
from slurm_plugins.slurm.accounting import SavedFile

RERUNS = "sfit1:id=1,state=cut,per=node,asked=4000,given=500"
GROWS = f"{RERUNS},grow=1"
JOB = {
    **{"JobID": "7", "User": "ada", "JobName": "a", "Partition": "main", "State": "COMPLETED"},
    **{"ExitCode": "0:0", "Submit": "1700000000", "Start": "1700000000", "End": "1700000100"},
    **{"TimelimitRaw": "13", "AllocTRES": "cpu=1,mem=500M,node=1", "MaxRSS": ""},
    "AdminComment": GROWS,
}
KILLED_BY_ROOT = {"State": "CANCELLED by 0", "ExitCode": "0:9"}
GROWN = GrowthReport(
    **{"kind": "growth", "job_id": 7, "uid": 0, "node": "n1", "began": 1_700_000_000},
    **{"booked_mb": 500, "backed_mb": 2000, "used_mb": 1800, "waited_s": 20, "repaid_minutes": 3},
)


@pytest.fixture
def read(tmp_path):
    def read(*jobs, step=None):
        batch = {"MaxRSS": "1500M", "AdminComment": "", **(step or {})}
        rows = [
            row for job in jobs for row in (job, job | batch | {"JobID": f"{job['JobID']}.batch"})
        ]
        lines = ["|".join(JOB), *("|".join(row.values()) for row in rows)]
        (tmp_path / "jobs.txt").write_text("\n".join(lines) + "\n")
        return list(SavedFile(str(tmp_path / "jobs.txt")).attempts())

    return read


def test_a_job_that_grew_keeps_its_own_request_and_time_limit(read):
    job = as_asked(*read(JOB), growth=GROWN)
    assert (job.req_mem_mb, job.given_mem_mb, job.grown_mem_mb) == (4000, 500, 2000)
    assert (job.could_grow, job.peak_mem_mb, job.waited_s, job.time_limit_s) == (
        True,
        1800,
        20,
        600,
    )
    counters = Counters()
    counters.count_ended(job)
    assert (counters.grew, counters.waited_s, counters.freed_mb_seconds) == (
        1,
        20,
        4000 * 80 - 2000 * 100,
    )


def test_without_its_nodes_report_it_was_given_what_it_used(read):
    job = as_asked(*read(JOB))
    assert (job.could_grow, job.grown_mem_mb, job.waited_s) == (True, 1500, None)


@pytest.mark.parametrize(
    ("token", "growth", "is_oom"),
    [(GROWS, None, False), (RERUNS, GROWN, False), (RERUNS, None, True)],
)
def test_a_kill_above_the_booking_is_out_of_memory_only_where_that_was_a_limit(
    read, token, growth, is_oom
):
    job = as_asked(*read(JOB | {"AdminComment": token}, step=KILLED_BY_ROOT), growth=growth)
    assert job.out_of_memory == was_our_doing(job) == is_oom


def test_out_of_memory_is_at_its_own_request(read):
    job = as_asked(*read(JOB | {"State": "OUT_OF_MEMORY"}))
    assert (job.out_of_memory, job.limit_mb, was_our_doing(job)) == (True, 4000, False)


def test_a_job_that_read_its_files_again_needs_what_it_grew_to(read):
    strained = PeakReport(
        job_id=7,
        uid=0,
        node="n1",
        began=1,
        steps=1,
        source="sampled",
        peak_mb=50,
        refaulted_mb=9000,
    )
    job = as_asked(*read(JOB), reports=[strained], growth=GROWN)
    assert (job.slowed, job.needed_mem_mb) == (False, 2000)


def test_a_job_that_its_node_gave_back_says_nothing_of_memory(read):
    token = GROWS.replace("cut", "rescued") + ",cause=node"
    job = as_asked(*read(JOB | {"State": "REQUEUED", "AdminComment": token}, step=KILLED_BY_ROOT))
    assert (job.peak_mem_mb, job.out_of_memory, was_our_doing(job)) == (None, False, False)


@pytest.mark.parametrize("gpus", ["gres/gpu=2,", ""])
@pytest.mark.parametrize(
    ("state", "booked_mb", "given_mb"), [("cut", 1000, 1000), ("rescued", 8000, None)]
)
def test_a_request_by_the_gpu_is_learned_for_the_node(read, gpus, state, booked_mb, given_mb):
    token = f"sfit1:id=1,state={state},per=gpu,asked=4000,given=500"
    cells = {"AdminComment": token, "AllocTRES": f"cpu=1,{gpus}mem={booked_mb}M,node=1"}
    job = as_asked(*read(JOB | cells))
    assert (job.req_mem_mb, job.given_mem_mb) == (8000, given_mb)


def test_holders_are_not_read_but_a_users_job_of_that_name_is(read):
    holder = JOB | {"JobID": "8", "User": "root", "JobName": "slurmfit", "Partition": "slurmfit"}
    attempts = read(JOB | {"JobName": "slurmfit"}, holder)
    assert [attempt.job.job_id for attempt in attempts] == ["7"]
