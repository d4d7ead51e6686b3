import pytest

from predictor import Settings
from slurm_plugins.simulation.bookings import decisions
from slurm_plugins.simulation.submissions import Submissions
from tests.slurm_plugins.simulation.replays import GB, job, site, workload_of

pytestmark = pytest.mark.slow


def sizes_of(jobs, on=None):
    workload = workload_of(jobs, on)
    cluster = Submissions.of(workload.table, on).cluster
    on = cluster, Settings(), "start", lambda done, total: None
    return [one.estimate.size_mb for one in decisions(workload.jobs, workload.verdict_of, *on)]


@pytest.mark.parametrize("hosts", ["", "n1"], ids=["guessed nodes", "inferred nodes"])
def test_later_jobs_change_no_earlier_decision(hosts):
    first = [job(n, hosts=hosts, peak_mem_mb=2 * GB + 90 * (n % 7)) for n in range(40)]
    large = {"req_mem_mb": 900 * GB, "peak_mem_mb": 800 * GB}
    later = [job(n, hours=99, hosts=hosts, **large) for n in range(40, 45)]
    sizes = sizes_of(first)
    assert sizes[-1] < 8 * GB
    assert sizes_of(first + later)[:40] == sizes


def test_a_cut_keeps_a_job_off_nodes_that_are_too_small_for_its_request():
    assert sizes_of(list(map(job, range(20))), site((4, 6, 0), (4, 64, 0)))[-1] == 6 * GB + 1
