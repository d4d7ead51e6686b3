"""`sfit import` beside slurm2sql, each loading the same generated dump into SQLite.

    python -m benchmarks.import_speed [--jobs 100000 1000000] [--slurm2sql PATH]

The dump is CSV, the one kind of file that slurm2sql reads. It has few columns, which favours
slurm2sql: its own call to sacct asks for twice as many.
"""

import argparse
import csv
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks import busy_site
from predictor import History
from slurm_plugins.slurm.accounting.live import COLUMNS

SFIT = Path(sys.executable).with_name("sfit")
# slurm2sql stops without these.
ITS_COLUMNS = ("NNodes", "NCPUS")


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def write_dump(path: Path, jobs: int) -> int:
    """Returns the number of rows."""
    rows = 0
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*ITS_COLUMNS, *COLUMNS], lineterminator="\n")
        writer.writeheader()
        for raw_id, job in enumerate(busy_site.jobs(jobs, int(time.time())), 1_000_000):
            family = list(busy_site.sacct_rows(job, raw_id))
            writer.writerows(family)
            rows += len(family)
    return rows


def cost_of(*argv: str | Path) -> Cost:
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, os.environ, file_actions=quiet), 0)
    assert status == 0, f"{argv[0]} failed"
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - began, cpu_s, usage.ru_maxrss / 1024)


def ours(dump: Path, jobs: int) -> Cost:
    state = dump.with_name("state")
    cost = cost_of(SFIT, "--config", os.devnull, "--state", state, "import", dump)
    with History(state) as history:
        assert sum(job.peak_mem_mb is not None for job in history.jobs()) == jobs
    return cost


def theirs(slurm2sql: str, dump: Path, rows: int) -> Cost:
    path = dump.with_name("slurm2sql.db")
    cost = cost_of(slurm2sql, path, "--quiet", "--csv-input", dump)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM slurm").fetchone() == (rows,)
    return cost


def compare(slurm2sql: str, jobs: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "jobs.csv")
        rows = write_dump(dump, jobs)
        figures: dict[str, object] = {"jobs": jobs, "rows": rows, "mb": dump.stat().st_size >> 20}
        own, peer = ours(dump, jobs), theirs(slurm2sql, dump, rows)
    for name, cost in (("sfit", own), ("slurm2sql", peer)):
        figures[name] = {what: round(figure, 1) for what, figure in cost._asdict().items()}
    figures["times_as_fast"] = {
        "wall": round(peer.wall_s / own.wall_s, 2),
        "cpu": round(peer.cpu_s / own.cpu_s, 2),
    }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--slurm2sql", default="slurm2sql", help="its path, unless it is on PATH")
    options = parser.parse_args()
    if not (slurm2sql := shutil.which(options.slurm2sql)):
        parser.error("slurm2sql was not found; `pip install slurm2sql` in a venv of its own")
    for jobs in options.jobs:
        print(json.dumps(compare(slurm2sql, jobs)), flush=True)


if __name__ == "__main__":
    main()
