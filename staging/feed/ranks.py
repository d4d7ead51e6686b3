"""Which of a job's processes this one is, as its launcher tells."""

import os
import re
from contextlib import suppress
from pathlib import Path

from staging.feed.errors import FeedError

TORCHRUN = ("RANK", "WORLD_SIZE")
# SLURM_NTASKS will not do: the batch script has it too, and is alone.
SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def launched_as() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    for names in (TORCHRUN, SRUN):
        if all(name in os.environ for name in names) and not (names is SRUN and _in_batch_script()):
            rank, size = (os.environ[name] for name in names)
            if not (rank.isdecimal() and size.isdecimal()):
                raise FeedError(f"{' and '.join(names)} are {rank!r} and {size!r}, not counts")
            return int(rank), int(size)
    return 0, 1


def _in_batch_script() -> bool:
    """A job that was submitted from a step inherits that step's variables, and none of them gives
    it away. It would train on a part of its data. The title of its slurmstepd does tell."""
    process = Path("/proc/self")
    with suppress(OSError):  # above the first process, or at one that is hidden from this user
        while True:
            title = (process / "cmdline").read_bytes()
            if step := re.match(rb"slurmstepd: \[\d+\.(\w+)", title):
                return step[1] == b"batch"
            _, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            process = Path("/proc", parent.decode())
    return False
