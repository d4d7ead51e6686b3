"""What `sfit-node agent` costs a node, beside what Slurm's own daemons spend on the same jobs.

    python -m benchmarks.agent_cost [--jobs 100] [--seconds 60] [--busy]

Every job is cut. The sandbox has no cgroups, so the agent walks each job's processes, which is its
dearer way. With --busy, one more cut job takes and frees 150 MB over and over meanwhile.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox, states, submit, wait_for

# Slurm's default rate of sampling, and room for all the jobs.
SETTINGS = """JobAcctGatherFrequency=30
PartitionName=many Nodes=n1,n2 OverSubscribe=FORCE:50
"""
JOB = "--partition=many --mem=1000 --wrap='sleep 1000 | cat'"
BUSY = "-p many --mem=1000 --wrap='while dd if=/dev/zero of=/dev/null bs=150M count=1; do :; done'"


def cpu_seconds(cluster: Sandbox, pids: str) -> float:
    """From the scheduler's count of nanoseconds, as clock ticks are too coarse."""
    script = f"for pid in {pids}; do cat /proc/$pid/task/*/schedstat; done"
    lines = call(cluster, "sh", "-c", script, user=cluster.admin).splitlines()
    return sum(int(line.split()[0]) for line in lines) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--busy", action="store_true")
    options = parser.parse_args()
    agent, slurm = "$(cat /run/pids/agent.pid)", "$(pgrep -x 'slurmd|slurmstepd')"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "extra.conf").write_text(SETTINGS)
        with sandbox(Path(folder)) as cluster:
            call(cluster, "sfit", "override", "add", "--pin=256M", "--reason=b", user=cluster.admin)
            ids = submit(cluster, JOB, options.jobs) + submit(cluster, BUSY, int(options.busy))
            notes = cluster.folder / "spool/slurmfit/growth/jobs"
            wait_for("the jobs", lambda: set(states(cluster, ids)) == {"RUNNING"})
            wait_for("their notes", lambda: len(list(notes.glob("*/state"))) == len(ids))
            began, before = time.monotonic(), [cpu_seconds(cluster, who) for who in (agent, slurm)]
            time.sleep(options.seconds)
            ours, theirs = (
                (cpu_seconds(cluster, who) - earlier) / (time.monotonic() - began)
                for who, earlier in zip((agent, slurm), before, strict=True)
            )
            status = call(cluster, "sh", "-c", f"cat /proc/{agent}/status", user=cluster.admin)
    peak_mb = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024
    print(
        f"{len(ids)} cut jobs: the agent takes {ours:.2%} of a core, and at most {peak_mb:.0f} MB"
    )
    print(f"slurmd and slurmstepd take {theirs:.2%}: {ours / theirs:.2f} x")


if __name__ == "__main__":
    main()
