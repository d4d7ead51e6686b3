"""A user's folder on a shared file system inside the sandbox."""

import hashlib
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from benchmarks import slowfs
from slurm_plugins.sandbox.namespaces import Namespaces
from tests.cluster.harness import until

# `make test-nfs` sets it.
NFS = "SFIT_TEST_NFS" in os.environ
WHERE = "/run/sandbox/opt/bin/where"
# By its magic number: stat calls FUSE `fuseblk` or `fuse`, depending on its release.
WHERE_SCRIPT = """#!/bin/sh
for path; do
    case $(stat -fc %t "$path") in 65735546 | 6969) echo shared ;; *) echo local ;; esac
done
"""


def mount_export(cluster):
    """Returns the path by which we reach it from outside the sandbox."""
    backing, export = cluster.folder / "backing", cluster.folder / "export"
    for folder in (backing, export):
        folder.mkdir()
    if NFS:
        serve = shutil.copy(
            Path(__file__).parents[1] / "guest/serve-nfs", cluster.folder / "opt/bin"
        )
        cluster.root(
            "sh", "-c", f"{serve} {backing} /run/sandbox/export >/run/sandbox/log/nfs.out 2>&1"
        )
    else:
        program = slowfs.build(cluster.folder / "opt/bin")
        cluster.root(program, "-o", f"backing={backing},root_squash", "/run/sandbox/export")
    (cluster.folder / "opt/bin/where").write_text(WHERE_SCRIPT)
    (cluster.folder / "opt/bin/where").chmod(0o755)
    return Path(f"/proc/{Namespaces.find(cluster.folder).init}/root/run/sandbox/export")


class Work:
    def __init__(self, cluster, export, name):
        self.cluster, self.export = cluster, export
        self.backing, self.path = cluster.folder / "backing" / name, f"/run/sandbox/export/{name}"
        self.gate = cluster.home / f"gate-{name}"
        (self.backing / "out").mkdir(parents=True)
        self.give_to_user()
        if not NFS:
            self.control(latency_us=1000, bw_mb=150, write_errno=0)

    def control(self, **settings):
        """A real server is slow enough in the guest, but cannot be throttled or made to fail."""
        is_hung = settings.get("latency_us", 0) > 10**6
        if NFS and (settings.get("bw_mb") or settings.get("write_errno") or is_hung):
            self.cluster.root("scancel", "--user=user1")  # a paused job would block later tests
            pytest.skip("needs the stand-in")
        for setting, value in settings.items() if not NFS else ():
            slowfs.control(self.export, setting, value)

    def give_to_user(self):
        uid = self.cluster.accounts.uids["user1"]
        subprocess.run(["chown", "-R", f"{uid}:{uid}", self.backing], check=True)

    def script(self, body):
        """`pause` in it waits for `paused` to end."""
        # Slurm may signal `sleep` first, and the script must not end before its own signal comes.
        nap = "sleep 0.1 || { sleep 0.5; return 143; }"
        pause = f"pause() {{ touch {self.gate}; while [ -e {self.gate} ]; do {nap}; done; }}"
        directives = [line for line in body.splitlines() if line.startswith("#SBATCH")]
        name = (
            hashlib.sha256(body.encode())
            .hexdigest()[:8]
            .translate(str.maketrans("0123456789", "ghijklmnop"))
        )
        text = "\n".join([*directives, "set -e", pause, body])
        return self.cluster.home / self.cluster.script(f"{name}.sh", text)

    def sbatch(self, body, *options, arguments=(), **variables):
        argv = f"--chdir={self.path}", *options, self.script(body), *arguments
        return self.cluster.sbatch(*argv, **variables)

    def mkdir(self, *names):
        for name in names:
            (self.backing / name).mkdir(parents=True)
        self.give_to_user()

    def run(self, body, *options, **more):
        """Until the service has heard what was watched of it."""
        job_id = self.sbatch(body, *options, **more)
        assert self.cluster.finish(job_id) == "COMPLETED", self.output(job_id)
        self.watched(job_id)
        return job_id

    def watched(self, job_id):
        def is_stored():
            query = "SELECT 1 FROM watched WHERE job_id = ? AND record NOT NULL"
            with closing(sqlite3.connect(self.cluster.state_dir / "staging.db")) as database:
                return database.execute(query, (raw_id,)).fetchone()

        raw_id = self.cluster.show(job_id, "JobID")
        until(is_stored)

    def known_as_unsaved(self, job_id):
        """The agent tells the service a moment after the job's start."""
        marks = f"ls /run/slurmfit/submit.sock.unsaved/{job_id}.*"
        until(lambda: self.cluster.call("sh", "-c", marks, user="root").stdout)

    def staged(self, job_id):
        """The role of each directory that it had a copy of."""
        rows = self.cluster.explain(job_id)["staged"]
        return {os.path.relpath(r["path"], self.path): r["role"] for r in rows if r["tier"]}

    def output(self, job_id):
        return (self.backing / f"slurm-{job_id}.out").read_text()

    def journals(self):
        """Also the volumes that hold them, and their images."""
        listing = """find /run/ram /run/sandbox/local -path '*/runs/*' -prune -print -o \
            -path '*/slurmfit-images/*' -print; ls /run/sandbox/spool/slurmfit/volumes"""
        return self.cluster.call("sh", "-c", listing, user="root").stdout.split()

    @contextmanager
    def paused(self):
        until(self.gate.exists)
        yield
        self.gate.unlink()
