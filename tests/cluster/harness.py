"""What a user and an admin can do in the sandbox, as Python."""

import json
import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from predictor import History
from slurm_plugins import shims
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.files import Enforcement, with_settings
from slurm_plugins.sandbox.namespaces import Namespaces

# `make test-guest` sets both: it has real cgroups, and an emulated CPU.
CGROUPS = os.environ.get("SFIT_TEST_CGROUPS") == "1"
SLOWDOWN = float(os.environ.get("SFIT_TEST_SLOWDOWN", 1))

ASKED_MB = 1000
FLOOR_MB = 256
GROWN_MB = 400
# With several clusters on two cores, a service can miss the hook's real deadline, and its job
# then goes in as written.
HOOK_DEADLINE = re.compile(r"(?<=\nlocal DEADLINE_S = ).*")
PATIENT_HOOK_S, SHIPPED_HOOK_S = 4 * SLOWDOWN, HOOK_DEADLINE.search(shims.JOB_SUBMIT.read_text())[0]
# Likewise, sbatch could give up on sizing a job's inputs.
PATIENT_SBATCH_S = 2 * SLOWDOWN
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED"}


def until(check, seconds=60):
    """Polls until `check` gives something true, and returns that."""
    deadline, began = time.monotonic() + seconds * SLOWDOWN, time.monotonic()
    while not (result := check()):
        now = time.monotonic()
        assert now < deadline, f"still false after {seconds} s: {check}"
        # A check that runs sfit would otherwise take a whole core from what it is waiting for.
        time.sleep(max(0.3 * SLOWDOWN**0.5, min(2 * (now - began), 2)))
        began = time.monotonic()
    return result


@cache
def programs(cc, build_plugin=shims.build_spank_plugin):
    """Compiled once for all clusters."""
    patience = f"{cc} -DPATIENCE_MS={round(1000 * PATIENT_SBATCH_S)}"
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, CC=patience):
        build_plugin(Path(folder, "slurmfit.so"))
        for name in ("hog", "take"):
            source = Path(__file__).with_name(f"{name}.c")
            subprocess.run(["cc", "-O1", "-o", Path(folder, name), source], check=True)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class Cluster(Sandbox):
    def __init__(self, folder, built):
        """`built` is the folder in which all of this run's clusters keep what they compile."""
        super().__init__(folder)
        self.cc = shlex.join(map(str, (Path(__file__).with_name("cc-once"), built)))

    def _install(self, program, path):
        path.unlink(missing_ok=True)
        path.write_bytes(programs(self.cc)[program])
        path.chmod(0o755)

    def boot(self, extra_conf="", kills=False, **options):
        """With `kills`, Slurm kills a job at its booking. The guest always has its cgroups."""
        enforcement = Enforcement.OVER_MEMORY_KILL if kills else Enforcement.NONE
        patience = "MessageTimeout=60\n" if SLOWDOWN > 1 else ""
        (self.folder / "extra.conf").write_text(patience + extra_conf)
        with patch.object(shims, "build_spank_plugin", partial(self._install, "slurmfit.so")):
            self.up(enforcement=Enforcement.CGROUPS if CGROUPS else enforcement, **options)
        for name in ("hog", "take"):
            self._install(name, self.folder / "opt/bin" / name)
        if not options.get("stock"):
            self._set_hook_deadline(PATIENT_HOOK_S)

    def down(self):
        """It never comes up again, so its daemons need no time to save their state."""
        if namespaces := Namespaces.find(self.folder):
            namespaces.destroy()

    @contextmanager
    def hook_deadline(self, seconds=PATIENT_HOOK_S):
        before = self._set_hook_deadline(seconds)
        try:
            yield
        finally:
            self._set_hook_deadline(before)

    def _set_hook_deadline(self, seconds):
        """Returns the old one. slurmctld loads the script again only if it is a second newer."""
        path = self.folder / "etc/job_submit.lua"
        text, later = path.read_text(), path.stat().st_mtime + 1
        path.write_text(HOOK_DEADLINE.sub(str(seconds), text))
        os.utime(path, (later, later))
        return HOOK_DEADLINE.search(text)[0]

    @property
    def state_dir(self):
        installed = self.folder / "system/var/lib/slurmfit"
        return installed if installed.exists() else self.folder / "slurmfit"

    def call(self, *argv, user="user1", **options):
        command = self.command(*(a if isinstance(a, bytes) else str(a) for a in argv), user=user)
        options = {"stdin": subprocess.DEVNULL, "timeout": 300 * SLOWDOWN, **options}
        return subprocess.run(command, capture_output=True, errors="replace", **options)

    def run(self, *argv, user="user1"):
        done = self.call(*argv, user=user)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def root(self, *argv):
        return self.run(*argv, user="root")

    def spawn(self, *argv, user="user1"):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(*map(str, argv), user=user), text=True, **pipes)

    def script(self, name, body):
        """The name is in the text too, so that no two tests share a history."""
        (self.home / name).write_text(f"#!/bin/bash\n{body}\nexit\n{name}\n")
        (self.home / name).chmod(0o644)
        return name

    def sbatch(self, *argv, user="user1", **variables):
        exports = [f"{name}={value}" for name, value in variables.items()]
        return self.run("env", *exports, "sbatch", "--parsable", *argv, user=user)

    def teach(self, *submissions):
        """Runs each submission three times, and waits until the service sizes it."""
        ids = [self.sbatch(*argv) for argv in submissions for _ in range(3)]
        for job_id in ids:
            assert self.finish(job_id) == "COMPLETED"
            self.learned(job_id)
        time.sleep(SLOWDOWN)  # the service reads the store twice a second
        until(lambda: self.predict(*submissions[-1])["safe_mb"])

    def predict(self, *argv, user="user1"):
        return json.loads(self.run("sfit", "predict", "--json", *argv, user=user))

    def explain(self, job_id, user="user1"):
        return json.loads(self.run("sfit", "explain", "--json", job_id, user=user))

    def history(self):
        return [json.loads(line) for line in self.root("sfit", "history", "--json").splitlines()]

    def learned(self, job_id):
        """The job's stored attempts, once its last one is among them."""

        def attempts():
            with History(self.state_dir) as history:  # far cheaper than the command
                found = [asdict(job) for job in history.jobs() if job.job_id == job_id]
            return any(job["state"] in ENDED for job in found) and found

        return until(attempts, 120)

    def status(self, user="root"):
        return json.loads(self.run("sfit", "status", "--json", user=user))

    def show(self, job_id, *columns):
        """Columns of squeue for one job: a string for one column, a list for more."""
        form = ",".join(f"{column}:0\x1f" for column in columns)
        output = self.root("squeue", "-h", "-t", "all", "--noconvert", "-j", job_id, "-O", form)
        cells = output.split("\x1f")[: len(columns)]
        return cells if len(columns) > 1 else cells[0]

    def memory(self, job_id):
        return int(self.show(job_id, "MinMemory").removesuffix("M"))

    def finish(self, job_id):
        """Waits for the job's end, and returns its state."""
        return until(lambda: (state := self.show(job_id, "State")) in ENDED and state, 120)

    def attempts(self, job_id):
        """The state of each attempt, once accounting has them all."""

        def states():
            rows = self.root("sacct", "-nXPD", "-o", "State", "-j", job_id).splitlines()
            found = [row.split()[0] for row in rows]
            return found and found[-1] in ENDED and found

        return until(states)

    def output(self, job_id):
        path = self.home / f"slurm-{job_id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def configure(self, appended="", **settings):
        """Rewrites slurmfit.toml, and waits for the service to take it up."""
        path, log = self.folder / "etc/slurmfit.toml", self.folder / "log/sfit.out"
        before = log.read_text().count("new configuration")
        draft = path.with_suffix(".new")
        draft.write_text(with_settings(path.read_text(), settings) + appended)
        draft.replace(path)
        until(lambda: log.read_text().count("new configuration") > before)

    @contextmanager
    def stopped(self, daemon, signal="TERM"):
        self.stop(daemon, signal)
        try:
            yield
        finally:
            self.start(daemon)

    @contextmanager
    def polling_sacct(self):
        """Yields every (job, state) that `sacct -X` shows meanwhile, as a poller sees it."""
        seen, done = set(), threading.Event()

        def poll():
            while not done.wait(0.1 * SLOWDOWN):
                rows = self.call("sacct", "-nXP", "-o", "JobID,State", user="root").stdout
                seen.update(tuple(row.split()[0].split("|")) for row in rows.splitlines())

        poller = threading.Thread(target=poll)
        poller.start()
        try:
            yield seen
        finally:
            done.set()
            poller.join()
