"""How fast saved files are read, and how fast oversized ones are refused.

    python -m benchmarks.saved_files read [--jobs 10000 100000]
    python -m benchmarks.saved_files refuse

Each file is read in a process of its own. One that is to be refused may map at most 1 GB.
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
CAP_BYTES, MEMBER_BYTES = 2**30, 2**22
TABLE = "JobID|State|Start|End|ReqMem|MaxRSS|JobName\n1|FAILED|||||\n"
RECORD, DUMP = '{"job_id": "1"}\n', '{"jobs": ['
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
PACKERS: dict[str, Callable[[bytes], bytes]] = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def measured(*argv: str | Path, is_capped: bool = False) -> dict[str, object]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))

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


def refuse(folder: Path, packing: str) -> None:
    pack, path = PACKERS[packing], folder / f"jobs.{packing}"
    for shape, (start, repeated) in OVERSIZED.items():
        member = pack((repeated * (MEMBER_BYTES // len(repeated))).encode())
        path.write_bytes(pack(start.encode()) + member * (8 * 2**30 // MEMBER_BYTES))
        command = (SFIT, "--config", os.devnull, "--state", folder / "state", "import", path)
        print(json.dumps({"shape": shape} | measured(*command, is_capped=True)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["read", "refuse"])
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--packing", choices=PACKERS, default="gz")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "refuse":
            refuse(Path(folder), options.packing)
        for jobs in options.jobs if options.what == "read" else ():
            read(Path(folder), jobs)


if __name__ == "__main__":
    main()
