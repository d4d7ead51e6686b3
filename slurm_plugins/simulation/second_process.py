"""Gives a large replay a second core."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager

from slurm_plugins.errors import SfitError

# With fewer jobs, it would take longer to start than it saves.
LEAST_JOBS = 40_000


@contextmanager
def second_process(jobs: int) -> Iterator[Executor | None]:
    """None if it would not help. It is not forked, or it would soon copy all the jobs."""
    if jobs < LEAST_JOBS or len(os.sched_getaffinity(0)) < 2:
        yield None
        return
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin) as executor:
            yield executor
    except BrokenExecutor:
        raise SfitError("the replay's second process was killed, perhaps for memory") from None


def _begin() -> None:
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
