"""What growing costs a job on a node with room, beside the same job uncut.

    python -m benchmarks.growth_speed [--rounds 15] [--cgroups]

Each job is booked 256 MB and asks for 2,000. Its time runs from slurmd's launch of it to the end of
its script. --cgroups uses the machine's own, so it is only for the guest of `make test-guest`.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox, wait_for
from slurm_plugins.sandbox.files import Enforcement

TAKE = Path(__file__).parents[1] / "tests/cluster/take.c"
JOBS = {
    "grows to 4 times its booking, at once": "take plain 1024",
    "the same in 8 processes": "take plain 1024 8",
    "the same in four stages": "for mb in 256 512 768 1024; do take plain $mb; done",
    "stays inside: takes 150 MB ten times": "for _ in $(seq 10); do take plain 150; done",
    "stays inside: only system calls": "dd if=/dev/zero of=/dev/null bs=1 count=2M",
    "stays inside: 20 empty steps": "for _ in $(seq 20); do srun true; done",
    "stays inside: does nothing": ":",
}
# Since slurmstepd began, in seconds: the 22nd field is its start, in hundredths since the boot.
CLOCK = "echo seconds $(cut -d' ' -f1 /proc/uptime) $(cut -d' ' -f22 /proc/$PPID/stat)"


def seconds_taken(cluster: Sandbox, command: str, sfit: str) -> float:
    sbatch = ["sbatch", "--parsable", "--mem=2000", "-wn1", f"--wrap=set -e; {command}; {CLOCK}"]
    output = cluster.home / f"slurm-{call(cluster, 'env', f'SFIT={sfit}', *sbatch)}.out"
    wait_for("the job", lambda: output.exists() and "seconds" in output.read_text())
    wait_for("an empty node", lambda: not call(cluster, "squeue", "-ah", user=cluster.admin))
    ((now, began),) = re.findall(r"seconds (\S+) (\d+)", output.read_text())
    return float(now) - int(began) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cgroups", action="store_true")
    options = parser.parse_args()
    enforcement = Enforcement.CGROUPS if options.cgroups else Enforcement.NONE
    with (
        tempfile.TemporaryDirectory() as folder,
        sandbox(Path(folder), enforcement=enforcement) as cluster,
    ):
        subprocess.run(["cc", "-O1", "-o", cluster.folder / "opt/bin/take", TAKE], check=True)
        call(cluster, "sfit", "override", "add", "--pin=256M", "--reason=b", user=cluster.admin)
        print(f"{'median seconds':42}{'uncut':>8}{'cut':>8}{'ratio':>8}{'lost':>8}{'worst':>8}")
        for name, command in JOBS.items():
            pairs = [
                (seconds_taken(cluster, command, "off"), seconds_taken(cluster, command, "on"))
                for _ in range(options.rounds)
            ]
            uncut, cut = map(statistics.median, zip(*pairs, strict=True))
            losses = [ours - theirs for theirs, ours in pairs]
            figures = uncut, cut, cut / uncut, statistics.median(losses), max(losses)
            print(f"{name:42}" + "".join(f"{figure:8.2f}" for figure in figures), flush=True)
        listing, count = ("sacct", "-nXP", "-o", "AdminComment"), options.rounds * len(JOBS)
        wait_for("each job's cut", lambda: call(cluster, *listing).count("state=cut") == count)


if __name__ == "__main__":
    main()
