"""A job that outgrows its cut gets idle memory, then unbooked memory, and then waits."""

import os
import re
import sys

import pytest

from tests.cluster.growing import MANY, NODE_MB, REQUEST_MB
from tests.cluster.harness import CGROUPS, FLOOR_MB, until

EXTRA_CONF = MANY
# In three seconds. On a busy machine, polling cannot follow twenty jobs at their full speed.
PACED = "push(@all, q(x) x 2e6), select undef, undef, undef, 0.05 for 1..55; print qq(took\\n)"
TAKE_110 = f"perl -e '{PACED}'"
pytestmark = pytest.mark.usefixtures("cleared")


def test_idle_memory_of_other_cut_jobs_is_lent_on_a_full_node(cluster, nodes):
    with nodes.full(leaving_mb=5 * FLOOR_MB):
        for idle in [nodes.cut("echo idle; sleep 1000") for _ in range(4)]:
            nodes.printed(idle, "idle")
        job_id = nodes.cut("take plain 500")
        nodes.completed(job_id)
    assert cluster.output(job_id) == "took\n"


def test_unbooked_memory_is_held_from_the_scheduler_while_a_job_needs_it(cluster, nodes):
    job_id = nodes.cut("take plain 800 1 unbooked")
    nodes.printed(job_id)
    # Holders first, since there is also no gate before the agent has begun to book.
    until(lambda: sum(mb for _, mb in nodes.holders()) >= 800 - FLOOR_MB and not nodes.gates())
    assert {state for state, _ in nodes.holders()} == {"SUSPENDED"}
    nodes.completed(nodes.uncut("true", 100, "--cpus-per-task=15"))  # a holder costs no core
    too_large = nodes.uncut("true", NODE_MB - 700)
    until(lambda: cluster.show(too_large, "Reason") == "Resources")
    nodes.signal("unbooked")
    nodes.completed(job_id, too_large)


def test_a_job_that_waits_is_first_in_line_and_gets_its_time_back(cluster, nodes):
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut("take plain 900 1 waits", "--time=10", NO_RETRY=1)
        nodes.waiting(job_id)
        rival = nodes.uncut("true", NODE_MB - FLOOR_MB)
        assert "took" not in cluster.output(job_id)
        assert cluster.show(job_id, "TimeLimit") == "11:00"
        until(lambda: "is waiting for memory" in cluster.run("sfit", "explain", job_id))
    nodes.printed(job_id)
    assert cluster.show(rival, "State") == "PENDING"
    nodes.signal("waits")
    nodes.completed(job_id, rival)
    (seconds,) = re.findall(r"slurmfit: this job waited (\d+) s for memory", cluster.output(job_id))
    until(lambda: re.search(rf"aited.*\b{seconds} s", cluster.run("sfit", "explain", job_id)))


def test_a_waiting_job_can_be_looked_at_and_cancelled_and_runs_its_trap(cluster, nodes):
    with nodes.full(leaving_mb=FLOOR_MB):
        # Slurm may signal the child first, and the script must not end before its own signal comes.
        script = "trap 'echo tidied; exit 1' TERM; take plain 900 1 never & wait; sleep 99 & wait"
        job_id = nodes.cut(script, "--time=10")
        nodes.waiting(job_id)
        assert cluster.run("srun", f"--jobid={job_id}", "--overlap", "echo", "seen") == "seen"
        cluster.run("scancel", job_id)
        assert cluster.finish(job_id) == "CANCELLED"
        assert "tidied" in cluster.output(job_id)
        until(lambda: not nodes.gates())


def test_the_booking_of_a_lender_that_ends_reaches_no_new_job(cluster, nodes):
    with nodes.full(leaving_mb=4 * FLOOR_MB):
        lenders = [nodes.cut(f"echo idle; {nodes.after('lent')}") for _ in range(3)]
        for lender in lenders:
            nodes.printed(lender, "idle")
        borrower = nodes.cut("take plain 700 1 borrowed")
        nodes.printed(borrower)
        rival = nodes.uncut("true", 2 * FLOOR_MB)
        until(lambda: not nodes.gates())
        nodes.signal("lent")
        nodes.completed(*lenders)
        until(lambda: not nodes.gates() and sum(mb for _, mb in nodes.holders()) >= 700 - FLOOR_MB)
        assert cluster.show(rival, "State") == "PENDING"
        nodes.signal("borrowed")
        nodes.completed(borrower, rival)


def test_twenty_siblings_outgrow_their_cuts_at_once_on_a_full_node(cluster, nodes):
    """No uncut job ends for them. They are small, as the guest is slow to take memory."""
    neighbour_mb, siblings, booked_mb = 300, 20, 80
    many = "--partition=many"
    cluster.root("sfit", "override", "add", "--name=sibling", f"--pin={booked_mb}M", "--reason=t")
    with nodes.full(siblings * booked_mb + neighbour_mb, many):
        neighbour = nodes.uncut(f"{nodes.after('all')}; take plain 280", neighbour_mb, many)
        script = f"echo ready; {nodes.after('grow')}; {TAKE_110} && echo $SLURM_JOB_ID"
        ids = [
            nodes.cut(script, many, "-Jsibling", mb=300, booked_mb=booked_mb)
            for _ in range(siblings)
        ]
        for job_id in ids:
            nodes.printed(job_id, "ready")
        queue = [nodes.uncut("sleep 1", FLOOR_MB, many) for _ in range(10)]
        nodes.signal("grow")
        nodes.completed(*[nodes.uncut("true", 1000, node="n2") for _ in range(3)])
        nodes.completed(*ids)
        nodes.signal("all")
        nodes.completed(neighbour)
    nodes.completed(*queue)
    assert all(cluster.output(job_id).startswith(f"ready\ntook\n{job_id}\n") for job_id in ids)


def test_jobs_that_each_ask_for_the_whole_node_run_in_turn(cluster, nodes):
    """If both ran, each might need what the other holds."""
    first = nodes.cut(f"echo began; {nodes.after('turn')}", mb=NODE_MB)
    nodes.printed(first, "began")
    second, third = (nodes.cut("echo began", "--hold", "-t10", mb=NODE_MB) for _ in range(2))
    cluster.run("scontrol", "release", f"{second},{third}")
    nodes.waiting(second)
    cluster.run("scancel", third)
    assert cluster.finish(third) == "CANCELLED"
    assert cluster.output(second) == ""
    nodes.signal("turn")
    nodes.completed(first, second)


def test_with_no_core_for_a_holder_the_gate_keeps_the_memory(cluster, nodes):
    job_id = nodes.cut(f"take plain {REQUEST_MB // 2} 1 cores", "--cpus-per-task=16")
    nodes.printed(job_id)
    until(lambda: nodes.gates() == ["n1"])
    assert nodes.holders() == []
    nodes.signal("cores")
    nodes.completed(job_id)


def test_a_shell_with_job_control_does_not_take_a_wait_for_the_end(cluster, nodes):
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(
            "bash -c 'set -m; dd if=/dev/zero of=/dev/null bs=600M count=30; echo $?'", "-t10"
        )
        nodes.waiting(job_id)
    nodes.completed(job_id)
    assert "\n0\n" in cluster.output(job_id)


@pytest.mark.parametrize(
    "command",
    [
        "dd if=/dev/zero bs=600M count=1 status=none",
        f'{sys.executable} -c "import os, sys; sys.stdout.buffer.write(os.getrandom(600 << 20))"',
    ],
    ids=["zeros", "getrandom"],
)
def test_a_wait_does_not_cut_a_large_read_short(cluster, nodes, command):
    """The reader keeps its memory until the job has waited, or polling could miss it."""
    gate = os.urandom(4).hex()
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(f"{command} | {{ {nodes.after(gate)}; wc -c; }}", "--time=10")
        nodes.waiting(job_id)
    nodes.signal(gate)
    nodes.completed(job_id)
    assert cluster.output(job_id).startswith(f"{600 << 20}\n")


def test_a_wait_does_not_cut_a_write_to_a_pipe_short(cluster, nodes):
    """Python takes no notice of a short write. One thread prints, while another takes memory."""
    program = (
        "import select, threading, time; out = select.poll(); out.register(1, select.POLLOUT)\n"
        "threading.Thread(target=print, args=['x' * 10**6]).start()\n"
        "while out.poll(0): time.sleep(0.01)\n"
        "kept = b'x' * (600 << 20)"
    )
    with nodes.full(leaving_mb=FLOOR_MB):
        reader = f"{{ {nodes.after('printed')}; wc -c; }}"
        job_id = nodes.cut(f'{sys.executable} -uc "{program}" | {reader}', "--time=10")
        nodes.waiting(job_id)
    nodes.signal("printed")
    nodes.completed(job_id)
    assert cluster.output(job_id).startswith("1000001\n")


@pytest.mark.skipif(CGROUPS, reason="the guest has no terminals")
def test_a_job_that_grows_loses_no_output_on_the_terminal_of_an_unbuffered_step(cluster, nodes):
    """One thread prints for as long as another takes memory."""
    program = (
        "import threading, time; lines = 0\n"
        "def take(): [(b'x' * 10**6, time.sleep(0.002)) for _ in range(600)]\n"
        "(taker := threading.Thread(target=take)).start()\n"
        "while taker.is_alive(): print('x' * 999_999); lines += 1\n"
        "print(lines)"
    )
    check = "awk 'length == 999999 { whole++ } END { print whole == $0 }'"
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(f'srun -u {sys.executable} -uc "{program}" | {check}', "--time=10")
        nodes.waiting(job_id)
    nodes.completed(job_id)
    assert cluster.output(job_id).startswith("1\n")


def test_a_waiting_process_handles_a_signal_to_save_its_work(cluster, nodes):
    saves = "$SIG{USR1} = sub { print qq(saved\\n); exit }; push @all, q(x) x 1e6 while 1"
    with nodes.full(leaving_mb=FLOOR_MB):
        job_id = nodes.cut(f"exec perl -e '{saves}'", "--time=10", mb=8000)
        nodes.waiting(job_id)
        cluster.run("scancel", "--batch", "--signal=USR1", job_id)
        nodes.completed(job_id)
    assert cluster.output(job_id).startswith("saved\n")
