"""Thousands of real jobs, while our parts are killed at random, and slurmctld is restarted.

    python -m benchmarks.soak [--jobs 5000]

Over a tenth outgrow their cut, and some are staged. It exits 1 if any job is rejected, lost,
restarted or left waiting, if a gate or a holder is left, or if a store is damaged or lacks an
attempt. It needs root.
"""

import argparse
import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import cycle
from pathlib import Path

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox, wait_for

SCRIPT = """#!/bin/sh
set -e
[ -z "$GROW" ] || dd if=/dev/zero bs=${{GROW}}M count=1 2>/dev/null | (sleep 3; cat >/dev/null)
echo $SLURM_JOB_ID >>"${{OUT:-results}}/$SLURM_JOB_ID"
: {word}
"""
WORDS = [first + second for first in "abcdefgh" for second in "abcdefgh"]
SUBMIT = "sbatch --parsable --mem=900 --time=5 --output=/dev/null"
A_ROUND, MOST_QUEUED = 50, 200
# Jobs go in uncut while the service is down, so more than a tenth must try to outgrow their cut.
GROWING_SHARE, STAGED_SHARE = 0.18, 0.02
# Two uncut jobs leave each node room for eight bookings, so that jobs have to wait.
BOOKED_MB, FILLER_MB = 256, 16000 - 8 * 256
SETTINGS = "MinJobAge=60\n"
STAND_IN = "pkill -KILL -f 'sfit-node gro[w]' && echo killed; true"


class Soak:
    def __init__(self, cluster: Sandbox) -> None:
        self.cluster = cluster
        self.random = random.Random(0)
        self.events = Counter[str]()
        self.folders: dict[str, str] = {}
        """Where each job is to leave its result."""
        self.done = threading.Event()

    def admin(self, *argv: str) -> str:
        return call(self.cluster, *argv, user=self.cluster.admin)

    def queued(self) -> list[str]:
        return self.admin(
            "squeue", "--noheader", "--format=%T %r", f"--user={self.cluster.user}"
        ).splitlines()

    def submit_round(self, count: int) -> None:
        lines, folders = [], []
        for _ in range(count):
            draw, word = self.random.random(), self.random.choice(WORDS)
            folder = f"out-{word}" if draw < STAGED_SHARE else "results"
            staging = f"--stage-out={folder}" if draw < STAGED_SHARE else ""
            grows = self.random.randrange(300, 850) if draw > 1 - GROWING_SHARE else ""
            lines.append(f"GROW={grows} OUT={folder} {SUBMIT} {staging} {word}.sh || echo rejected")
            folders.append(folder)
        ids = call(self.cluster, "sh", stdin="\n".join(lines)).split()
        self.events["rejected"] += ids.count("rejected")
        self.folders.update(zip(ids, folders, strict=True))

    def kill_daemons(self) -> None:
        while not self.done.wait(self.random.uniform(2, 15)):
            daemon = self.random.choice(["sfit", "sfit", "agent", "agent", "agent", "slurmctld"])
            # Stock Slurm loses the last jobs' records if slurmctld gets no chance to save them.
            self.cluster.stop(daemon, "TERM" if daemon == "slurmctld" else "KILL")
            time.sleep(self.random.uniform(0, 3))
            self.events["kills of a stand-in"] += bool(self.admin("sh", "-c", STAND_IN))
            time.sleep(self.random.uniform(0, 2))
            self.cluster.start(daemon)
            self.events[f"stops of {daemon}"] += 1

    def train(self) -> None:
        is_killed = cycle([True, False, True])
        while not self.done.wait(10):
            patience = f"{self.random.uniform(1, 20):.1f}" if next(is_killed) else "0"
            command = ["timeout", "--signal=KILL", patience, "sfit", "upkeep"]
            inside = self.cluster.command(*command, user=self.cluster.accounts.slurm_user)
            status = subprocess.run(inside, capture_output=True).returncode
            self.events[
                {0: "trainings", 1: "trainings failed"}.get(status, "trainings killed")
            ] += 1

    def run(self, jobs: int) -> None:
        work: list[Callable[[], None]] = [self.kill_daemons, self.train]
        threads = [threading.Thread(target=one) for one in work]
        for thread in threads:
            thread.start()
        try:
            for first in range(0, jobs, A_ROUND):
                wait_for("room in the queue", lambda: len(self.queued()) < MOST_QUEUED)
                self.submit_round(min(A_ROUND, jobs - first))
            wait_for("the last jobs", lambda: len(self.queued()) < A_ROUND)
        finally:
            self.done.set()
            for thread in threads:
                thread.join()
        deadline = time.monotonic() + 180
        while self.queued() and time.monotonic() < deadline:
            time.sleep(1)

    def faults(self) -> dict[str, int]:
        time.sleep(70)  # for the agent's next pulse, after which the last jobs are learned
        self.admin("sfit", "sync")
        listing = ["-aXDnP", "--starttime=now-1days", "--format=JobID,State,AdminComment"]
        attempts = [row.split("|") for row in self.admin("sacct", *listing).splitlines()]
        ours = [row for row in attempts if row[0] in self.folders]
        last = {job_id: (state, comment) for job_id, state, comment in ours}
        history = [json.loads(row) for row in self.admin("sfit", "history", "--json").splitlines()]
        stored = Counter(job["job_id"] for job in history)
        self.events.update(f"peaks by {job['peak_source']}" for job in history)
        self.events["cut"] = sum(job["given_mem_mb"] is not None for job in history)
        outgrown = (job for job in history if job["given_mem_mb"] and job["peak_mem_mb"])
        self.events["outgrew their cut"] = sum(job["peak_mem_mb"] > BOOKED_MB for job in outgrown)
        self.events["waited over 1 s"] = sum((job["waited_s"] or 0) > 1 for job in history)
        self.events["holders taken"] = len(attempts) - len(ours) - 2
        self.events["as written"] = sum(not comment for _, comment in last.values())
        home, stores = self.cluster.home, (self.cluster.folder / "slurmfit").glob("*.db")
        return {
            "rejected": self.events.pop("rejected", 0),
            "left in the queue": len(self.queued()),
            "not COMPLETED": sum(last.get(job, [""])[0] != "COMPLETED" for job in self.folders),
            "restarted": len(ours) - len(last),
            "no result, or two": sum(
                not (path := home / to / job).exists() or path.read_text() != f"{job}\n"
                for job, to in self.folders.items()
            ),
            "holders left": len(self.admin("squeue", "-ah", "--partition=slurmfit").splitlines()),
            "gates left": self.admin("scontrol", "show", "res").count("ReservationName="),
            "attempts not stored": (Counter(row[0] for row in ours) - stored).total(),
            "stores damaged": sum(not is_intact(path) for path in stores),
        }


def is_intact(path: Path) -> bool:
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000)
    jobs = parser.parse_args().jobs
    folder = Path(tempfile.mkdtemp(prefix="slurmfit-soak-"))
    (folder / "extra.conf").write_text(SETTINGS)
    with sandbox(folder) as cluster:
        for node in ("n1", "n2"):
            filler = f"SFIT=off sbatch -w {node} --mem={FILLER_MB} --wrap='sleep infinity'"
            call(cluster, "sh", "-c", filler, user=cluster.accounts.users[1])
        pin = [
            "override",
            "add",
            f"--pin={BOOKED_MB}M",
            "--reason=so that jobs go on outgrowing it",
        ]
        call(cluster, "sfit", *pin, user=cluster.admin)
        call(cluster, "mkdir", "results", *(f"out-{word}" for word in WORDS))
        for word in WORDS:
            (cluster.home / f"{word}.sh").write_text(SCRIPT.format(word=word))
        soak, began = Soak(cluster), time.monotonic()
        soak.run(jobs)
        print(f"{jobs:,} submissions in {time.monotonic() - began:.0f} s; the logs are in {folder}")
        faults = soak.faults()
    for name, count in (*sorted(soak.events.items()), *faults.items()):
        print(f"{name:22}{count:6,}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
