import pytest

from slurm_plugins.slurm.accounting import parse_submit_line
from slurm_plugins.slurm.accounting.cells import limit_mb
from slurm_plugins.slurm.accounting.live import attempts_in

T0 = 1_700_000_000


def attempt(*steps, **cells):
    row = {"JobID": "7", "State": "COMPLETED", "Start": str(T0), "End": str(T0 + 500)} | cells
    (only,) = attempts_in([row, *steps])
    return only


def step(name, rss, start=0, end=500, **cells):
    times = {"Start": str(T0 + start), "End": str(T0 + end)}
    return {"JobID": f"7.{name}", "State": "COMPLETED", "MaxRSS": rss} | times | cells


def peak(*steps, **cells):
    return attempt(*steps, **cells).job.peak_mem_mb


def test_tasks_on_one_node_are_summed():
    tasks = step(0, "400M", NTasks="4", TRESUsageInTot="cpu=00:01:00,vmem=9G,mem=1000M")
    assert peak(step("batch", "10M"), tasks) == 1010


def test_without_a_total_each_task_counts_as_the_largest():
    assert peak(step(0, "400M", NTasks="4")) == 1600


@pytest.mark.parametrize(("first_node_cpus", "expected"), [(2, 210), (3, 310), (1, 310)])
def test_the_fullest_node_sets_the_peak(first_node_cpus, expected):
    batch = step("batch", "10M", AllocTRES=f"cpu={first_node_cpus},node=1", NodeList="n1")
    tasks = step(0, "100M", NTasks="4", AllocTRES="cpu=4,node=2", TRESUsageInTot="mem=400M")
    assert peak(batch, tasks, AllocTRES="cpu=4,mem=2G,node=2") == expected


@pytest.mark.parametrize(
    ("second", "expected"), [((50, 150), 310), ((100, 200), 210), ((50, 50), 310), ((0, 0), 210)]
)
def test_steps_add_up_only_where_they_overlap(second, expected):
    assert peak(step("batch", "10M"), step(0, "100M", 0, 100), step(1, "200M", *second)) == expected


def test_steps_on_different_nodes_do_not_add_up():
    steps = [step(n, "100M", NodeList=node) for n, node in enumerate(["n1", "n2", "n2"])]
    assert peak(*steps, NodeList="n[1-2]") == 200


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [step("batch", "")],
        [step("batch", "0", end=1)],
        [step("batch", "16?")],
        [step("batch", "", end=1), step("extern", "900K")],
        [step("batch", "10M"), step(0, "")],
    ],
)
def test_a_missing_peak_is_unknown(steps):
    assert peak(*steps) is None


def test_a_step_too_short_to_sample_leaves_the_peak_known():
    assert peak(step("batch", "10M"), step(0, "", 5, 6)) == 10


def test_work_done_over_ssh_counts():
    assert peak(step("batch", "10M"), step("extern", "500M")) == 510


def test_a_step_on_few_cpus_needs_more_a_cpu_than_the_node_does():
    narrow = step(0, "1000M", AllocTRES="cpu=1,node=1")
    assert attempt(narrow, AllocTRES="cpu=4,mem=8G,node=1").peak_per_cpu_mb == 1000
    whole = step("batch", "1000M", AllocTRES="cpu=4,node=1")
    assert attempt(whole, AllocTRES="cpu=4,mem=8G,node=1").peak_per_cpu_mb == 250


@pytest.mark.parametrize(
    ("cells", "limit_mb", "per_cpu"),
    [
        ({"ReqMem": "4000Mc", "NCPUS": "4", "NNodes": "2"}, 8000, True),
        ({"ReqMem": "8Gn", "NNodes": "2"}, 8192, False),
        ({"ReqMem": "1.50T", "NodeList": "a[1-3],b7"}, 393_216, None),
        ({"ReqMem": "8G", "AllocTRES": "cpu=2,mem=2G,node=2"}, 1024, None),
        ({"ReqTRES": "mem=3G,node=1", "SubmitLine": "sbatch --mem-per-cpu 1G a"}, 3072, True),
        ({"ReqMem": "4000Mc"}, None, True),
        ({"ReqMem": "0n"}, None, False),
        ({"ReqMem": "16?"}, None, None),
    ],
)
def test_the_limit_is_a_nodes_share(cells, limit_mb, per_cpu):
    found = attempt(**cells)
    assert (found.job.req_mem_mb, found.mem_per_cpu) == (limit_mb, per_cpu)


@pytest.mark.parametrize(
    ("rss", "state", "exit_code", "expected"),
    [
        ("10M", "OUT_OF_MEMORY", "0:125", True),
        ("120M", "CANCELLED by 0", "0:9", True),
        ("10M", "CANCELLED by 0", "0:9", False),
        ("100M", "CANCELLED by 5001", "0:9", False),
        ("100M", "CANCELLED", "0:15", False),
        ("100M", "COMPLETED", "0:0", False),
    ],
)
def test_a_step_shows_the_kill_that_its_job_hides(rss, state, exit_code, expected):
    job = attempt(step(0, rss, State=state, ExitCode=exit_code), AllocTRES="mem=100M").job
    assert (job.state, job.out_of_memory) == ("COMPLETED", expected)


def test_an_attempt_settles_once_its_steps_have_arrived_and_ended():
    sbatch = {"SubmitLine": "sbatch a.sh"}
    assert not attempt(**sbatch).settled
    assert not attempt(step("batch", "", State="RUNNING"), **sbatch).settled
    assert not attempt(step("batch", "1M"), State="RUNNING", **sbatch).settled
    assert attempt(step("batch", "1M"), **sbatch).settled
    assert attempt(State="CANCELLED by 9", Start="None", **sbatch).settled
    assert attempt(JobID="7+1", **sbatch).settled


@pytest.mark.parametrize("user", ["root", "user1"])
def test_a_row_whose_end_came_before_its_start_has_not_settled(user):
    assert not attempt(step("batch", "1M"), JobName="allocation", User=user).settled
    assert attempt(step("batch", "1M"), JobName="allocation", User=user, WorkDir="/w").settled


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("sbatch a.sh", ""),
        ("/usr/bin/sbatch -n2 --mem 1G -J x a.sh in --mem=0 -v", "in --mem=0 -v"),
        ("sbatch -HQ --parsable --exclusive --no-req a.sh 1", "1"),
        ("sbatch -Wp debug --mem=1G : --mem=2G a.sh 1", "1"),
        ("sbatch -- -odd.sh 1", "1"),
        ("sbatch --wrap python a.py 1", ""),
        ("sbatch --wrap=python a.py 1", ""),
        ("srun python a.py", ""),
        ("", ""),
    ],
)
def test_arguments_are_what_follows_the_script(line, arguments):
    assert parse_submit_line(line).arguments == arguments


@pytest.mark.parametrize("text", ["18446744073709551616.00m", "17179869184P"])
def test_slurms_no_value_is_an_unknown_request(text):
    assert limit_mb(text) is None
