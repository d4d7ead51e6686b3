"""A user's folder on a shared file system inside the sandbox."""

import hashlib
import subprocess
from contextlib import contextmanager
from pathlib import Path

from benchmarks import slowfs
from slurm_plugins.sandbox.namespaces import Namespaces
from tests.cluster.harness import until

WHERE = "/run/sandbox/opt/bin/where"
# By its magic number: stat calls FUSE `fuseblk` or `fuse`, depending on its release.
WHERE_SCRIPT = """#!/bin/sh
for path; do [ "$(stat -fc %t "$path")" = 65735546 ] && echo shared || echo local; done
"""


def mount_export(cluster):
    """Returns the path by which we reach it from outside the sandbox."""
    program = slowfs.build(cluster.folder / "opt/bin")
    backing, export = cluster.folder / "backing", cluster.folder / "export"
    for folder in (backing, export):
        folder.mkdir()
    cluster.root(program, "-o", f"backing={backing},root_squash", "/run/sandbox/export")
    (cluster.folder / "opt/bin/where").write_text(WHERE_SCRIPT)
    (cluster.folder / "opt/bin/where").chmod(0o755)
    return Path(f"/proc/{Namespaces.find(cluster.folder).init}/root/run/sandbox/export")


class Work:
    def __init__(self, cluster, export, name):
        self.cluster, self.export = cluster, export
        self.backing, self.path = cluster.folder / "backing" / name, f"/run/sandbox/export/{name}"
        self.gate = cluster.home / f"gate-{name}"
        self.backing.mkdir()
        self.give_to_user()
        for setting, value in {"latency_us": 1000, "bw_mb": 150, "write_errno": 0}.items():
            slowfs.control(export, setting, value)

    def give_to_user(self):
        uid = self.cluster.accounts.uids["user1"]
        subprocess.run(["chown", "-R", f"{uid}:{uid}", self.backing], check=True)

    def script(self, body):
        """`pause` in it waits for `paused` to end."""
        pause = f"pause() {{ touch {self.gate}; while [ -e {self.gate} ]; do sleep 0.1; done; }}"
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

    def output(self, job_id):
        return (self.backing / f"slurm-{job_id}.out").read_text()

    def journals(self):
        listing = "find /run/ram /run/sandbox/local -path '*/runs/*' -prune"
        return self.cluster.call("sh", "-c", listing, user="root").stdout.split()

    @contextmanager
    def paused(self):
        until(self.gate.exists)
        yield
        self.gate.unlink()
