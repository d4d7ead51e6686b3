"""Builds and mounts slowfs.c, a stand-in for a busy shared file system. It needs root."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def build(folder: Path) -> Path:
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
    source, program = Path(__file__).with_name("slowfs.c"), folder / "slowfs"
    subprocess.run(["cc", "-O2", "-o", program, source, *flags.split()], check=True)
    return program


@contextmanager
def mounted(program: Path, backing: Path, at: Path, options: Sequence[str] = ()) -> Iterator[Path]:
    for folder in (backing, at):
        folder.mkdir(parents=True, exist_ok=True)
    server = subprocess.Popen([program, "-f", "-o", ",".join([f"backing={backing}", *options]), at])
    try:
        while not os.path.ismount(at):
            assert server.poll() is None, "slowfs did not start"
            time.sleep(0.01)
        yield at
    finally:
        subprocess.run(["umount", "--lazy", at], check=False)
        server.kill()
        server.wait()


def control(at: Path, setting: str, value: int) -> None:
    """`latency_us`, `bw_mb`, or `write_errno`."""
    os.setxattr(at, f"user.slowfs.{setting}", b"%d" % value)


def counts(at: Path) -> dict[str, int]:
    """Round trips, and bytes read and written."""
    pairs = (pair.split(b"=") for pair in os.getxattr(at, "user.slowfs.stats").split())
    return {name.decode(): int(count) for name, count in pairs}
