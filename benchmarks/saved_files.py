"""How fast saved files are read, and how fast oversized ones are refused.

    python -m benchmarks.saved_files read [--jobs 10000 100000]
    python -m benchmarks.saved_files refuse

Each file is read in a process of its own. One that is to be refused may map at most 1 GB, and
use 20 s of CPU.
"""

import argparse
import bz2
import gzip
import json
import lzma
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import busy_site
from predictor.records import to_record
from slurm_plugins.slurm.accounting.live import COLUMNS

READ = """
import gc, sys
from slurm_plugins.slurm.accounting import SavedFile
gc.set_threshold(50_000)  # as sfit does
print(sum(1 for _ in SavedFile(sys.argv[1]).attempts()))
"""
SFIT = Path(sys.executable).with_name("sfit")
CAP_BYTES, CAP_S, MEMBER_BYTES = 2**30, 20, 2**22
TABLE = "JobID|State|Start|End|ReqMem|MaxRSS|JobName\n1|FAILED|||||\n"
RECORD, DUMP = '{"job_id": "1"}\n', '{"jobs": ['
WIDE = f"JobID    State  MaxRSS{' a' * 3000}\n-------- ------ ------{' -' * 3000}\n"
TEXTS = "JobID|Start|End|ReqMem|MaxRSS|Comment|JobName|Extra|State\n"
# How each file starts, and what is then repeated up to 8 GB.
OVERSIZED = {
    "only newlines": ("", "\n"),
    "a table, then newlines": (TABLE, "\n"),
    "a table, then one line": (TABLE, "|"),
    "a table, then bad rows": (TABLE, "x|y\n"),
    "a table of endless jobs": (TABLE, "2|FAILED|||||\n"),
    "a table of endless steps": (TABLE, "1.0|FAILED|||||\n"),
    "a table of 30 kB rows": (TABLE, f"2|FAILED|||||{'x' * 30_000}\n"),
    "a table of 1 MB rows": (TABLE, f"2|FAILED|||||{'x' * 2**20}\n"),
    "a record, then newlines": (RECORD, "\n"),
    "endless records": ("", RECORD),
    "a record of endless objects": ('{"job_id": "1", "a": [', "{},"),
    "JSON, then blanks": (DUMP, " "),
    "JSON of endless objects": (DUMP + '{"a": [', "{},"),
    "JSON of endless nesting": (DUMP, "["),
}
# The same, up to 200 MB: few enough bytes, but slow to read or large in memory.
COSTLY = {
    "rows of 30,000 cells": (TABLE, f"2|FAILED{'|' * 30_000}\n"),
    "rows of 3,000 cells": (TABLE, f"2|FAILED{'|a' * 3000}\n"),
    "rows of 200 cells": ("JobID|State|Start|End|ReqMem|MaxRSS\n", f"2|FAILED{'|a' * 198}\n"),
    "rows that can be split in 10,000 ways": (TEXTS, f"2|1|1||{'|a' * 190}|nonsense\n"),
    "rows of 45 lines": (TABLE, "2|FAILED|||||a\n" + "x\n" * 45),
    "tiny rows": (TABLE, "2|F\n"),
    "tiny steps of one job": (TABLE, "1.0|FAILED|||||\n"),
    "long steps of one job": (TABLE, f"1.0|{'X' * 7000}|||||\n"),
    "3,000 columns": (f"JobID|State|MaxRSS{'|a' * 3000}\n", f"2|FAILED|{'|' * 3000}\n"),
    "3,000 columns of fixed width": (WIDE, "2        FAILED\n"),
    "JSON of deep jobs": (DUMP, f'{{"time": {{"submission": 1}}, "a": {"[" * 2000}{"]" * 2000}}},'),
    "JSON of empty jobs": (DUMP, '{"submission": 1},' + "{}," * 30_000),
    "JSON of errors": ('{"jobs": [], "errors": [', '{"submission": 1},' + "1," * 30_000),
}
NODES = "NODELIST|PARTITION|CPUS|MEMORY\n"
PARTITIONS = ",".join(f"partition{number}" for number in range(2000))
# The same for --nodes, up to 28 MB.
OVERSIZED_NODES = {
    "short rows": (NODES, "n|p|1|1\n"),
    "many rows": (NODES, f"n|{'p' * 50}|1|1\n"),
    "rows of 20,000 nodes": (NODES, f"n[1-20000]|{'p' * 50}|1|1\n"),
    "headers of 30,000 columns": ("", f"NODELIST|CPUS{'|a' * 30_000}\n"),
    "one continued line": ("", f"{'x' * 100}\\\n"),
    "nodes in 2,000 partitions": ("", f"NodeName=n[1-20000] CPUs=1 Partitions={PARTITIONS}\n"),
    "long names": ("", f"NodeName={'n' * 60_000}[1-20000] CPUs=1\n"),
    "includes": ("", f"Include {'x' * 100}\n"),
}
PACKERS: dict[str, Callable[[bytes], bytes]] = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def measured(*argv: str | Path, is_capped: bool = False) -> dict[str, object]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CAP_S, CAP_S))

    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        limit = cap if is_capped else None
        with subprocess.Popen(argv, stdout=output, stderr=output, preexec_fn=limit) as child:
            _, _, usage = os.wait4(child.pid, 0)
        output.seek(0)
        said = output.read().decode().strip()
    return {
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "wall_s": round(time.perf_counter() - began, 1),
        "peak_mb": usage.ru_maxrss >> 10,
        "said": said,
    }


def read(folder: Path, jobs: int) -> None:
    table, records = folder / "jobs.txt", folder / "jobs.jsonl"
    with table.open("w") as rows, records.open("w") as lines:
        print("|".join(COLUMNS), file=rows)
        for raw_id, job in enumerate(busy_site.jobs(jobs, int(time.time())), 1_000_000):
            print(json.dumps(to_record(job)), file=lines)
            times = {"Submit": job.submit, "Start": job.start, "End": job.end}
            for row in busy_site.sacct_rows(job, raw_id):
                cells = row | times  # as under SLURM_TIME_FORMAT=%s
                print("|".join(str(cells.get(column, "")) for column in COLUMNS), file=rows)
    for path in (table, records):
        about = {"file": path.name, "jobs": jobs, "mb": path.stat().st_size >> 20}
        print(json.dumps(about | measured(sys.executable, "-c", READ, path)), flush=True)


def refuse(folder: Path, packing: str, only: str) -> None:
    pack, path = PACKERS[packing], folder / f"jobs.{packing}"
    sfit = (SFIT, "--config", os.devnull, "--state", folder / "state")
    of_jobs, of_nodes = [["import"], ["replay"]], [["replay", os.devnull, "--nodes"]]
    for shapes, megabytes, commands in (
        (OVERSIZED, 8192, of_jobs),
        (COSTLY, 200, of_jobs),
        (OVERSIZED_NODES, 28, of_nodes),
    ):
        for shape, (start, repeated) in shapes.items():
            if only not in shape:
                continue
            member = pack((repeated * (MEMBER_BYTES // len(repeated))).encode())
            path.write_bytes(pack(start.encode()) + member * (megabytes * 2**20 // MEMBER_BYTES))
            for command in commands:
                about = {"shape": shape, "command": " ".join(command)}
                result = measured(*sfit, *command, path, is_capped=True)
                print(json.dumps(about | result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["read", "refuse"])
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--packing", choices=PACKERS, default="gz")
    parser.add_argument("--shape", default="", help="only the shapes with this in their name")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "refuse":
            refuse(Path(folder), options.packing, options.shape)
        for jobs in options.jobs if options.what == "read" else ():
            read(Path(folder), jobs)


if __name__ == "__main__":
    main()
