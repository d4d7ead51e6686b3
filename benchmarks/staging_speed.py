"""`sfit stage run` beside direct I/O, `cp -r` and rclone, on a slow file system. It needs root.

    python -m benchmarks.staging_speed [jobs] [busy] [several] [copies] [scale] [--rounds N]

Times are of the whole command, stage-in and flush included, each on a fresh mount. The slow file
system's own store and the tier are both in /dev/shm.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from benchmarks import io_jobs, slowfs
from benchmarks.io_jobs import IN_ONE_FOLDER, JOBS, KIB, MIB, fill

SFIT = str(Path(sys.executable).with_name("sfit"))
ROLES = ["--in", "in", "--out", "out", "--scratch", "work"]
CASES = [("small", 1), ("large", 1), ("steady", 1), ("fmri", 1), ("epochs", 1), ("fmri", 5)]


class Bench:
    def __init__(self, folder: Path, program: Path, rounds: int) -> None:
        self.backing, self.tier, self.shared = (folder / name for name in ("backing", "tier", "fs"))
        self.stage = [SFIT, "stage", "run", "--tier", str(self.tier)]
        self._program, self._rounds, self.writers = program, rounds, 0

    def reset(self, *, keep_input: bool = False) -> None:
        folders = [self.backing / name for name in ("out", "work", *["in"] * (not keep_input))]
        for folder in (self.tier, *folders):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

    @contextmanager
    def mount(self, latency_ms: float = 1) -> Iterator[None]:
        options = [f"latency_us={round(latency_ms * 1000)}"]
        with slowfs.mounted(self._program, self.backing, self.shared, options):
            command = [sys.executable, "-IS", io_jobs.__file__, "busy"]
            writers = [subprocess.Popen(command, cwd=self.shared) for _ in range(self.writers)]
            try:
                yield
            finally:
                for writer in writers:
                    writer.kill()
                    writer.wait()

    def run(self, command: list[str], latency_ms: float = 1) -> tuple[float, float]:
        """Its seconds, and the peak MB of its largest process."""
        with self.mount(latency_ms):
            began = time.perf_counter()
            process = subprocess.Popen(command, cwd=self.shared)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            return time.perf_counter() - began, usage.ru_maxrss / KIB

    def median(self, command: list[str], latency_ms: float = 1, rounds: int = 0) -> float:
        seconds = []
        for _ in range(rounds or self._rounds):
            self.reset(keep_input=True)
            seconds.append(self.run(command, latency_ms)[0])
        return statistics.median(seconds)

    def kept(self) -> tuple[int, int]:
        sizes = [
            path.stat().st_size for path in (self.backing / "out").rglob("*") if path.is_file()
        ]
        return len(sizes), sum(sizes)


def jobs(bench: Bench, with_peers: bool) -> None:
    print("| Job | Latency | Direct | `cp -r` | slurmfit | `--prefetch` |\n|---" + "|--:" * 5 + "|")
    for name, latency_ms in CASES:
        _, shape, kept = JOBS[name]
        bench.reset()
        fill(str(bench.backing / "in"), *shape)
        job = [sys.executable, "-IS", io_jobs.__file__, name]
        by_hand = 'here=$PWD; cd "$0"; cp -r "$here/in" .; mkdir out work; "$@"; cp -r out "$here"'
        ways = [job, ["sh", "-ec", by_hand, str(bench.tier), *job]] if with_peers else []
        seconds = []
        staged = [[*bench.stage, *ROLES, *more, "--", *job] for more in ([], ["--prefetch"])]
        for command in (*ways, *staged):
            is_slow = command in ways and name not in ("large", "steady")
            seconds.append(bench.median(command, latency_ms, rounds=1 if is_slow else 0))
            assert bench.kept() == kept
        cells = (f"{one:.2f} s ({seconds[0] / one:.2f}x)" for one in seconds)
        print(f"| {name} | {latency_ms} ms | {' | '.join(cells)} |", flush=True)


def busy(bench: Bench, with_peers: bool) -> None:
    """As in Sea's best case, but with the flush. Each writer writes 64 MiB over and over."""
    bench.reset()
    fill(str(bench.backing / "in"), *JOBS["fmri"][1])
    job = [sys.executable, "-IS", io_jobs.__file__, "fmri"]
    bench.writers = 6
    direct, staged = bench.median(job, rounds=1), bench.median([*bench.stage, *ROLES, "--", *job])
    bench.writers = 0
    assert bench.kept() == JOBS["fmri"][2]
    print(
        f"beside 6 writers: direct {direct:.2f} s, staged {staged:.2f} s ({direct / staged:.1f}x)"
    )


def several(bench: Bench, with_peers: bool) -> None:
    """The worst case: each job changes the names of one old folder, which Linux does one by one."""
    print("| Each job | Jobs at once | Direct | slurmfit |\n|---" + "|--:" * 3 + "|")
    for (name, (old_files, new_files)), count in product(IN_ONE_FOLDER.items(), (1, 6)):
        job = [sys.executable, "-IS", io_jobs.__file__, name, "out/{}"]
        each, seconds = ["sh", "-ec", f'seq 0 {count - 1} | xargs -P0 -I{{}} "$@"', "sh"], []
        for command in (job, [*bench.stage, "--out", "out/{}", "--", *job]):
            bench.reset()
            fill(str(bench.backing / "out"), count, old_files, KIB)
            seconds.append(bench.run([*each, *command], latency_ms=5)[0])
            assert bench.kept()[0] == count * new_files
        direct, staged = seconds
        print(f"| {name} | {count} | {direct:.2f} s | {staged:.2f} s ({direct / staged:.2f}x) |")


def copies(bench: Bench, with_peers: bool) -> None:
    stage_in = [*bench.stage, "--in", "in", "--", "true"]
    as_sealed = [*bench.stage, "--in", "in", "--sealed", "--", "true"]
    rclone = [
        "rclone",
        "--config=",
        "copy",
        "--transfers=32",
        "--checkers=32",
        "in",
        str(bench.tier),
    ]
    print(
        "| Input | rclone | no checksums | slurmfit | cached | `--sealed` |\n|---"
        + "|--:" * 5
        + "|"
    )
    bench.reset()
    fill(str(bench.backing / "in"), 100, 100, 8 * KIB)
    for label in ("10,000 x 8 KiB", "and 3 x 100 MiB"):
        peers = [bench.median(rclone + more) for more in ([], ["--ignore-checksum"]) if with_peers]
        first = bench.median(stage_in)
        cached = statistics.median(bench.run(stage_in)[0] for _ in range(3))
        bench.run(as_sealed)
        sealed = statistics.median(bench.run(as_sealed)[0] for _ in range(3))
        cells = [f"{one:.2f} s ({one / first:.2f}x)" for one in (*peers, first, cached, sealed)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        fill(str(bench.backing / "in" / label), 1, 3, 100 * MIB)


def scale(bench: Bench, with_peers: bool) -> None:
    print("| Files, in and out | Seconds | Peak MB |\n|---|--:|--:|")
    for folders, files, size in (
        (100, 100, KIB),
        (1000, 100, KIB),
        (1, 1, 64 * MIB),
        (1, 1, 1024 * MIB),
    ):
        bench.reset()
        fill(str(bench.backing / "in"), folders, files, size)
        seconds, peak_mb = bench.run([*bench.stage, *ROLES, "--", "cp", "-r", "in", "out"])
        assert bench.kept() == (folders * files, folders * files * size)
        print(
            f"| {folders * files:,} x {size // KIB:,} KiB | {seconds:.1f} | {peak_mb:.0f} |",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (jobs, busy, several, copies, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram, tempfile.TemporaryDirectory() as disk:
        os.environ["XDG_STATE_HOME"] = disk
        bench = Bench(Path(ram), slowfs.build(Path(disk)), options.rounds)
        for name in options.parts:
            parts[name](bench, not options.no_peers)


if __name__ == "__main__":
    main()
