"""The time and memory of `sfit replay` on a busy site, at two sizes.

    python -m benchmarks.replay_scale [--jobs 100000 1000000] [--keep DIR]

A million jobs are a month. The site has too little memory for its load, so that the simulated
queue grows to tens of thousands of jobs. Its recorded waits are invented, so the replay's verdict
means nothing. Each run writes the page. The first size is also run without it.
"""

import argparse
import json
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import busy_site
from benchmarks.import_speed import SFIT, Cost, cost_of
from predictor import Job
from slurm_plugins.node.agent.gauges import text_of, threads_below
from slurm_plugins.slurm.accounting.live import COLUMNS

FIRST_SUBMIT, GAP_S = 1_700_000_000, 2.6
# busy_site's jobs run this many times as long here, so that they fill some hundreds of nodes.
STRETCH = 4
# One job in so many runs on four nodes.
WIDE_EVERY = 50
NODES = """\
NODELIST|PARTITION|CPUS|MEMORY|GRES
node[001-200]|main|64|192000|(null)
big[01-10]|main|128|1024000|(null)
gpu[01-90]|gpu|64|256000|gpu:a100:8
"""


def jobs(how_many: int) -> Iterator[Job]:
    for number, job in enumerate(busy_site.jobs(how_many, FIRST_SUBMIT)):
        assert job.submit
        assert job.start
        assert job.end
        submit = FIRST_SUBMIT + round(number * GAP_S)
        start = submit + job.start - job.submit
        yield replace(
            job,
            submit=submit,
            start=start,
            end=start + STRETCH * (job.end - job.start),
            time_limit_s=STRETCH * busy_site.LONGEST_S * (1 + len(job.workdir or "") % 3),
            partition="gpu" if job.gpus else "main",
        )


def write_dump(path: Path, how_many: int) -> None:
    with path.open("w") as file:
        print(*COLUMNS, sep="|", file=file)
        for raw_id, job in enumerate(jobs(how_many), 1_000_000):
            own, *steps = busy_site.sacct_rows(job, raw_id)
            if raw_id % WIDE_EVERY == 0:
                held = f"cpu=32,mem={4 * (job.req_mem_mb or 0)}M,node=4"
                own |= {"AllocTRES": held, "ReqTRES": held, "NodeList": "node[001-004]"}
            for row in (own, *steps):
                print(*(row.get(column, "") for column in COLUMNS), sep="|", file=file)


def cost_with_children(*argv: str | Path) -> Cost:
    """The peak is the highest sum of its processes' memory, looked at ten times a second."""
    sums_mb, done = [0.0], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            fields = (
                text_of(f"/proc/{pid}/statm").split() for pid, _ in threads_below([os.getpid()])
            )
            sums_mb.append(sum(int(one[1]) for one in fields if one) * mmap.PAGESIZE / 2**20)

    threading.Thread(target=sample, daemon=True).start()
    cost = cost_of(*argv)
    done.set()
    return cost._replace(peak_mb=max(cost.peak_mb, *sums_mb))


def measure(folder: Path, how_many: int, is_first: bool) -> dict[str, object]:
    dump, nodes = folder / f"jobs-{how_many}.txt", folder / "nodes.txt"
    if not dump.exists():
        write_dump(dump, how_many)
    nodes.write_text(NODES)
    command: list[str | Path] = [SFIT, "--config", os.devnull, "replay", dump, "--nodes", nodes]
    costs = {"html": cost_with_children(*command, "--html", folder / "page.html")}
    figures: dict[str, object] = {"jobs": how_many, "mb": dump.stat().st_size >> 20}
    if is_first:
        costs["text"] = cost_with_children(*command)
        figures["html_over_text"] = round(costs["html"].cpu_s / costs["text"].cpu_s, 2)
    for name, cost in costs.items():
        figures[name] = {what: round(figure, 1) for what, figure in cost._asdict().items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the dumps here, and reuse them"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for how_many in options.jobs:
            figures = measure(options.keep or Path(folder), how_many, how_many == options.jobs[0])
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
