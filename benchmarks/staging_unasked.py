"""Unedited jobs on a slow file system in the sandbox: what slurmfit stages by itself, and the gain.

    python -m benchmarks.staging_unasked [JOB]...

Each job runs once with SFIT=off, four times as it is, and three times with each set of hand-written
options that it has. Every run has a fresh mount, empty outputs and an empty cache, and its time
runs from slurmd's launch to the end of the flush. It needs root, pandas and Pillow.

The cost of watching is the mean of the first two runs. *Sampling* is the agent's CPU time, less
what it took for the run with SFIT=off, as a share of the job's time. *Counting* is the CPU time of
the process that counts the job's files after it has ended.
"""

import argparse
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from operator import sub
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks import io_jobs, slowfs
from benchmarks.io_jobs import KIB, fill
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, have_ended, sandbox, states, wait_for

AT = "/run/sandbox/export"
CACHES = "/run/ram/*/cache/* /run/sandbox/local/*/cache/*"
BY_HAND = ("--stage-in=in --stage-out=out --stage-scratch=work",)
# For a job that leaves files in work/. These options give the same files as automatic staging does.
SAVING_WORK = "--stage-in=in --stage-out=out,work"
IO_JOB = f"{sys.executable} -IS ../io_jobs.py"
PACKAGES = (
    "cloudpickle dateutil joblib narwhals numpy numpy.libs pandas"
    " scipy scipy.libs sklearn scikit_learn.libs"
)
LOADER = """
import glob, numpy, torch
from PIL import Image
class Folder(list):
    def __getitem__(self, at): return numpy.array(Image.open(super().__getitem__(at)))
loader = torch.utils.data.DataLoader(Folder(glob.glob("in/*/*")), 32, shuffle=True, num_workers=2)
print([sum(len(batch) for batch in loader) for _ in range(3)])
"""


def make_venv(top: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / "env"], check=True)
    (packages,) = top.glob("env/lib/*/site-packages")
    sources = [Path(folder) for folder in sys.path if folder.endswith("site-packages")]
    for name in (*PACKAGES.split(), "six.py", "threadpoolctl.py"):
        for source in (one / name for one in sources if (one / name).exists()):
            (shutil.copytree if source.is_dir() else shutil.copy)(source, packages / name)
    subprocess.run([top / "env/bin/python", "-c", "import pandas, sklearn.ensemble"], check=True)


def make_images(top: Path) -> None:
    from PIL import Image

    for number in range(2000):
        (folder := top / f"in/class{number % 10}").mkdir(parents=True, exist_ok=True)
        pixels = random.Random(number).randbytes(64 * 64 * 3)
        Image.frombytes("RGB", (64, 64), pixels).save(folder / f"{number}.jpg")
    (top / "train.py").write_text(LOADER)


def make_sources(top: Path) -> None:
    """Python's own library, as a tree of small files, an archive and a repository."""
    ignored = shutil.ignore_patterns(
        "site-packages", "__pycache__", "test", "config-*", "lib-dynload"
    )
    shutil.copytree(sysconfig.get_path("stdlib"), top / "in", ignore=ignored)
    git = "git init -q; git add .; git -c user.name=b -c user.email=b commit -qm b; git gc -q"
    subprocess.run(
        f"tar cf ../sources.tar .; {git}; mv .git ../repository",
        shell=True,
        cwd=top / "in",
        check=True,
    )


def shaped(name: str) -> Callable[[Path], object]:
    return lambda top: fill(f"{top}/in", *io_jobs.JOBS[name][1])


class Job(NamedTuple):
    script: str
    prepare: Callable[[Path], object]
    by_hand: tuple[str, ...] = ()
    is_array: bool = False


CLONE = "git clone -q file://$PWD/repository out/clone; git -C out/clone status -s"
JOBS = {
    "small": Job(f"{IO_JOB} small", shaped("small"), BY_HAND),
    "fmri": Job(f"{IO_JOB} fmri; rm -r work/*", shaped("fmri"), BY_HAND),
    "fmri-untidy": Job(f"{IO_JOB} fmri", shaped("fmri"), (*BY_HAND, SAVING_WORK)),
    "epochs": Job(f"{IO_JOB} epochs", shaped("epochs"), BY_HAND),
    "large": Job(f"{IO_JOB} large", shaped("large")),
    "venv": Job("env/bin/python -c 'import pandas, sklearn.ensemble'", make_venv),
    "loader": Job(f"{sys.executable} train.py", make_images),
    "untar": Job("tar xf sources.tar -C out", make_sources),
    "untar-find": Job("tar xf sources.tar -C out; find out -type f | xargs cat | wc", make_sources),
    "tar": Job("tar cf out/all.tar in", make_sources),
    "git": Job(f"{CLONE}; rm -rf out/clone", make_sources),
    "git-untidy": Job(CLONE, make_sources),
    "array": Job(
        "t=$SLURM_ARRAY_TASK_ID; mkdir out/$t; cp -r in/$t/* out/$t",
        lambda top: [fill(f"{top}/in/{task}", 10, 50, 4 * KIB) for task in range(1, 6)],
        is_array=True,
    ),
}


class Run(NamedTuple):
    seconds: float
    staged: str
    agent_cpu_s: float
    counting_cpu_s: float


class Bench:
    def __init__(self, cluster: Sandbox, backing: Path, name: str) -> None:
        self._cluster, self._backing, self._name, self._job = cluster, backing, name, JOBS[name]
        self._top, self._runs = backing / name, 0
        (self._top / "in").mkdir(parents=True)
        if self._job.prepare is make_sources:
            (self._top / "in").rmdir()
        self._job.prepare(self._top)
        self._give_to_user(self._top)

    def run(self, options: str = "", sfit: str = "on") -> Run:
        cluster, self._runs = self._cluster, self._runs + 1
        for name in ("out", "work"):
            shutil.rmtree(self._top / name, ignore_errors=True)
            (self._top / name).mkdir()
            self._give_to_user(self._top / name)
        self._as_admin(f"rm -rf {CACHES}; slowfs -o backing={self._backing} {AT}")
        task = [f"--array={self._runs}"] * self._job.is_array
        where = f"--chdir={AT}/{self._name}", f"--output={cluster.home}/%j.out", "-wn1", "--mem=4G"
        sbatch = (
            "sbatch",
            "--parsable",
            *where,
            *task,
            *options.split(),
            f"--wrap=set -e; {self._job.script}",
        )
        before = self._agent_cpu_s()
        job_id = call(cluster, "env", f"SFIT={sfit}", *sbatch)
        wait_for("the job", lambda: have_ended(states(cluster, [job_id])))
        assert states(cluster, [job_id]) == ["COMPLETED"], (
            cluster.home / f"{job_id}.out"
        ).read_text()
        if sfit == "on":
            wait_for("its report", lambda: self._is_reported(job_id))
        own_s, childrens_s = map(sub, self._agent_cpu_s(), before)
        wait_for("the unmount", lambda: not self._as_admin(f"umount {AT} 2>&1 || :"))
        self.explanation = json.loads(call(cluster, "sfit", "explain", "--json", job_id))
        rows = (row for row in self.explanation["staged"] if row["tier"])
        staged = [
            f"{row['role']} {row['path'].removeprefix(f'{AT}/{self._name}/')}" for row in rows
        ]
        return Run(self._seconds(job_id), ", ".join(staged), own_s, childrens_s)

    def _agent_cpu_s(self) -> tuple[float, float]:
        """Of its threads, and of its children that have ended."""
        read = "cd /proc/$(cat /run/pids/agent.pid); cat stat task/*/schedstat"
        status, *threads = self._as_admin(read).splitlines()
        ticks = sum(map(int, status.rpartition(")")[2].split()[13:15]))
        return sum(int(one.split()[0]) for one in threads) / 1e9, ticks / os.sysconf("SC_CLK_TCK")

    def _is_reported(self, job_id: str) -> bool:
        """A script that has nothing to gain is no longer watched."""
        query = """SELECT 1 FROM watched WHERE job_id = ? AND record NOT NULL UNION
            SELECT 1 FROM verdicts WHERE rowid = (SELECT MAX(rowid) FROM verdicts)
            AND state IN ('no gain', 'stopped') AND ? > 3"""
        with closing(sqlite3.connect(self._cluster.folder / "slurmfit/staging.db")) as database:
            return bool(database.execute(query, (job_id, self._runs)).fetchone())

    def _seconds(self, job_id: str) -> float:
        log = (self._cluster.folder / "log/slurmd-n1.log").read_text()
        events = rf"\[(\S+)\] (?:Launching batch job {job_id} |\[{job_id}\.batch\] done with job)"
        began, ended = map(datetime.fromisoformat, re.findall(events, log))
        return (ended - began).total_seconds()

    def _as_admin(self, script: str) -> str:
        return call(self._cluster, "sh", "-c", script, user=self._cluster.admin)

    def _give_to_user(self, path: Path) -> None:
        uid = self._cluster.accounts.uids[self._cluster.user]
        subprocess.run(["chown", "-hR", f"{uid}:{uid}", path], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    names = parser.parse_args().jobs
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as ram,
        sandbox(Path(folder)) as cluster,
    ):
        Path(ram).chmod(0o755)
        shutil.copy(io_jobs.__file__, ram)
        slowfs.build(cluster.folder / "opt/bin")
        (cluster.folder / "export").mkdir()
        print(
            "| Job | Unstaged | Watched | Sampling | Counting | Fourth run | By hand |",
            f"Staged by itself |\n|---{'|--:' * 6}|---|",
        )
        for name in names:
            bench, by_hand = Bench(cluster, Path(ram), name), JOBS[name].by_hand
            direct, _, unwatched_cpu_s, _ = bench.run(sfit="off")
            *runs, _, (fourth, staged, _, _) = (bench.run() for _ in range(4))
            sampling = mean((one.agent_cpu_s - unwatched_cpu_s) / one.seconds for one in runs)
            counting_s = mean(one.counting_cpu_s for one in runs)
            verdict = bench.explanation["auto_staging"]
            reasons = {one["obstacle"] for one in verdict["directories"]} or {verdict["why"]}
            hand = ", or ".join(
                f"{median(bench.run(way)[0] for _ in range(3)):.2f} s" for way in by_hand
            )
            watched, gain = mean(one.seconds for one in runs) / direct, direct / fourth
            what = staged or f"nothing: {'; '.join(reasons) or verdict['why']}"
            print(
                f"| {name} | {direct:.2f} s | {watched:.3f}x | {sampling:.2%} |",
                f"{counting_s:.2f} s | {fourth:.2f} s ({gain:.2f}x) | {hand} | {what} |",
                flush=True,
            )
            shutil.rmtree(Path(ram, name))


if __name__ == "__main__":
    main()
