"""Tests whether this kernel's memory.high throttles a process in the middle of a system call.

Some kernels throttle only when the call returns. By then, one write to tmpfs has taken all the
memory that it asked for.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from slurm_plugins.node.agent.gauges import MIB, text_of
from staging import linux

ROOT = Path("/sys/fs/cgroup")
HIGH_MB, WRITE_MB, HELD_BELOW_MB = 16, 192, 64
WATCHED_S, TIMEOUT_S = 1, 120
WRITER = f"""
import mmap, os, sys
os.write(os.open(sys.argv[1], os.O_WRONLY), b"0")
os.write(os.memfd_create("probe"), mmap.mmap(-1, {WRITE_MB * MIB}, mmap.MAP_PRIVATE))
"""


def why_not_held() -> str:
    """Why memory.high cannot be relied on here, or "" if it can."""
    if "memory" not in text_of(f"{ROOT}/cgroup.subtree_control").split():
        return "it has no memory controller under cgroup v2"
    cgroup = ROOT / f"slurmfit-probe.{os.getpid()}"
    try:
        cgroup.mkdir(exist_ok=True)
        os.close(linux.copy_of_mount(str(cgroup)))
        (cgroup / "cgroup.freeze").write_text("0")
        (cgroup / "memory.high").write_text(str(HIGH_MB * MIB))
        if (cgroup / "memory.swap.max").exists():
            (cgroup / "memory.swap.max").write_text("0")
        return "" if _holds(cgroup) else "its kernel's memory.high did not hold a large write"
    except OSError as error:
        return f"its kernel could not be probed ({error.filename}: {error.strerror})"
    finally:
        for leftover in ROOT.glob("slurmfit-probe.*"):
            if leftover == cgroup or not Path("/proc", leftover.suffix[1:]).exists():
                with suppress(OSError):
                    leftover.rmdir()


def once_a_boot(record: Path) -> str:
    """Like `why_not_held`, but a pass is remembered until the next boot. A failure is retried."""
    if text_of(str(record)) == linux.boot_id():
        return ""
    if not (why := why_not_held()):
        with suppress(OSError):
            record.write_text(linux.boot_id())
    return why


def _holds(cgroup: Path) -> bool:
    writer = subprocess.Popen([sys.executable, "-ISc", WRITER, cgroup / "cgroup.procs"])
    deadline, has_met_limit = time.monotonic() + TIMEOUT_S, False
    try:
        while writer.poll() is None and time.monotonic() < deadline:
            current_mb = int((cgroup / "memory.current").read_text()) / MIB
            if current_mb > HELD_BELOW_MB:
                return False
            if current_mb >= HIGH_MB and not has_met_limit:
                deadline, has_met_limit = time.monotonic() + WATCHED_S, True
            time.sleep(0.01)
        return has_met_limit and writer.poll() is None
    finally:
        writer.kill()
        writer.wait()
