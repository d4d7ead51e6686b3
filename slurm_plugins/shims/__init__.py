"""The code that runs inside Slurm's own daemons, and how to build it."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from slurm_plugins.errors import SfitError

SOURCES = Path(__file__).parent
JOB_SUBMIT = SOURCES / "job_submit.lua"


def build_spank_plugin(target: Path, headers: Path | None = None) -> None:
    """Compiles it against this machine's Slurm, the only release that will load it."""
    include = [f"-I{headers}"] if headers else []
    with tempfile.TemporaryDirectory() as folder:
        parent = Path(folder, "parent")
        _compile(parent, *include, "-s", SOURCES / "script_parent.c", SOURCES / "files.c")
        options = "-shared", "-fPIC", "-pthread", f'-DPARENT_PROGRAM="{parent}"'
        _compile(target, *include, *options, *sorted(SOURCES.glob("*.c")))


def _compile(target: Path, *arguments: str | Path) -> None:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-Wall", "-Wextra"]
    try:
        done = subprocess.run([*compiler, "-o", target, *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        raise SfitError("the SPANK plugin needs a C compiler; install gcc") from None
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "cc failed")
        way_out = "install Slurm's headers (libslurm-dev or slurm-devel)"
        raise SfitError(f"cannot build the SPANK plugin ({cause}); {way_out}")


def spank_sources_digest() -> str:
    sources = sorted(SOURCES.glob("*.[ch]"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
