"""Finds this process's rank from the variables of torchrun or srun."""

import os
import re
from contextlib import suppress
from pathlib import Path

from staging.feed.errors import FeedError

TORCHRUN = ("RANK", "WORLD_SIZE")
# Not SLURM_NTASKS: the batch script has that too, although it is a single process.
SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
SHELL_WITHOUT_SCRIPT = re.compile(rb"([^\0]*/|-)?(ba|da|fi|k|t?c|z)?sh\0(-[^\0]*\0)*")


def launched_as() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    for names in (TORCHRUN, SRUN):
        if all(name in os.environ for name in names) and not (names is SRUN and _runs_alone()):
            rank, size = (os.environ[name] for name in names)
            if not (rank.isdecimal() and size.isdecimal()):
                raise FeedError(f"{' and '.join(names)} are {rank!r} and {size!r}, not counts")
            return int(rank), int(size)
    return 0, 1


def _runs_alone() -> bool:
    """Whether this process has srun's variables, although no other task runs it.

    It would then train on only part of its data. No variable shows this, but its parent processes
    do. A job that was submitted from a step inherits that step's variables, and a command that is
    typed at the prompt of `srun -n4 --pty bash` has those of the shell.
    """
    process, is_typed = Path("/proc/self"), False
    with suppress(OSError):  # above the first process, or at one that is hidden from this user
        while True:
            title = (process / "cmdline").read_bytes()
            if step := re.match(rb"slurmstepd: \[\d+\.(\w+)", title):
                return step[1] == b"batch" or is_typed
            status = (process / "stat").read_bytes().rpartition(b")")[2]
            _, parent, _, _, terminal, *_ = status.split()
            is_typed |= terminal != b"0" and bool(SHELL_WITHOUT_SCRIPT.fullmatch(title))
            process = Path("/proc", parent.decode())
    return False
