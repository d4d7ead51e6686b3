"""Drives a sandbox from Python, for the demo and the benchmarks."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.files import NODE_MB, Enforcement

POLL_S = 0.5


@contextmanager
def sandbox(
    folder: Path,
    *,
    stock: bool = False,
    enforcement: Enforcement = Enforcement.NONE,
    node_mb: int = NODE_MB,
) -> Iterator[Sandbox]:
    cluster = Sandbox(folder, node_mb)
    cluster.up(stock=stock, enforcement=enforcement)
    try:
        yield cluster
    finally:
        cluster.down()


def call(cluster: Sandbox, *argv: str, user: str | None = None, stdin: str = "") -> str:
    command = cluster.command(*argv, user=user or cluster.user)
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise SfitError(f"{argv[0]} failed in the sandbox: {done.stderr.strip()}")
    return done.stdout.strip()


def submit(cluster: Sandbox, arguments: str, times: int = 1) -> list[str]:
    """The ids of that many plain sbatch calls."""
    loop = f"set -e; for _ in $(seq {times}); do sbatch --parsable {arguments}; done"
    return call(cluster, "sh", "-c", loop).split()


def states(cluster: Sandbox, job_ids: list[str]) -> list[str]:
    listing = ["--noheader", "--states=all", "--format=%T", f"--jobs={','.join(job_ids)}"]
    return call(cluster, "squeue", *listing).split()


def have_ended(job_states: list[str]) -> bool:
    return {"PENDING", "RUNNING", "COMPLETING", "REQUEUE_HOLD"}.isdisjoint(job_states)


def wait_for(what: str, check: Callable[[], object], patience_s: float = 600) -> None:
    deadline = time.monotonic() + patience_s
    while not check():
        if time.monotonic() > deadline:
            raise SfitError(f"gave up waiting for {what} after {patience_s:g} s")
        time.sleep(POLL_S)
