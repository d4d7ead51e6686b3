"""How much sooner a queue of over-asking jobs ends, beside stock Slurm in the same run.

    python -m benchmarks.memory_bound_queue

Each job fills its memory, holds it, and writes a checksum. It sleeps meanwhile, since the sandbox's
32 CPUs are invented. Another job holds most of both nodes: filling memory takes real CPU time, and
with many more jobs at once a small machine would be short of that instead.
"""

import json
import tempfile
import time
import zlib
from pathlib import Path

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, have_ended, sandbox, states, submit, wait_for

# With 4, 12 or 14 jobs at once, the last round is as full as the others.
JOBS, HOLD_S = 84, 10
DATA_MB, PYTHON_MB = 490, 10
ASKED_MB = 4 * (DATA_MB + PYTHON_MB)
NODE_MB, STOCK_JOBS_A_NODE = 16000, 2
SCRIPT = f"""#!/bin/sh
#SBATCH --mem={ASKED_MB}
exec python3 -c '
import time, zlib
data = b"x" * ({DATA_MB} << 20)
time.sleep({HOLD_S})
print(zlib.crc32(data[::4096]))' >result-$SLURM_JOB_ID
"""
RESULT = f"{zlib.crc32(b'x' * (DATA_MB << 8))}\n"


def prepare(cluster: Sandbox) -> None:
    (cluster.home / "job.sh").write_text(SCRIPT)
    taken_mb = NODE_MB - STOCK_JOBS_A_NODE * ASKED_MB
    other = submit(cluster, f"--nodes=2 --mem={taken_mb} --wrap='sleep 10000'")
    wait_for("the other job", lambda: states(cluster, other) == ["RUNNING"])


def teach(cluster: Sandbox) -> None:
    """Also times how long the service takes to learn of a job's end."""
    ids = submit(cluster, "job.sh", 3)
    wait_for("three runs", lambda: have_ended(states(cluster, ids)))
    ended = time.monotonic()
    predict = ("sfit", "predict", "--json", "job.sh")
    wait_for("a cut", lambda: json.loads(call(cluster, *predict))["action"] == "cut")
    print(
        f"the service had learned from three runs {time.monotonic() - ended:.1f} s after their end"
    )


def drain(label: str, cluster: Sandbox, stock_s: float | None = None) -> float:
    began = time.monotonic()
    ids = submit(cluster, "job.sh", JOBS)
    most = 0

    def is_drained() -> bool:
        nonlocal most
        now = states(cluster, ids)
        most = max(most, now.count("RUNNING"))
        return have_ended(now)

    wait_for("the queue", is_drained)
    took_s = time.monotonic() - began
    results = [cluster.home / f"result-{job_id}" for job_id in ids]
    right = sum(path.exists() and path.read_text() == RESULT for path in results)
    lost = JOBS - min(right, states(cluster, ids).count("COMPLETED"))
    ratio = f": {stock_s / took_s:.2f} x sooner" if stock_s else ""
    print(f"{label:32} {took_s:6.1f} s, {most:2} at once, {lost} of {JOBS} lost{ratio}")
    return took_s


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with sandbox(Path(folder, "stock"), stock=True) as cluster:
            prepare(cluster)
            stock_s = drain("stock", cluster)
        began = time.monotonic()
        with sandbox(Path(folder, "taught")) as cluster:
            print(f"the sandbox was up in {time.monotonic() - began:.1f} s")
            prepare(cluster)
            teach(cluster)
            drain("slurmfit, after three runs", cluster, stock_s)
        with sandbox(Path(folder, "untaught")) as cluster:
            prepare(cluster)
            drain("slurmfit, with no history", cluster, stock_s)


if __name__ == "__main__":
    main()
