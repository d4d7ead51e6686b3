"""Gives a large replay a second core. Run as a program, it is the other end of the pipe."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from slurm_plugins.errors import SfitError
from staging.linux import prctl

# With fewer jobs, it would take longer to start than it saves.
LEAST_JOBS = 40_000
_PR_SET_PDEATHSIG = 1
# Earlier ones copy each array once more, at both ends.
_PROTOCOL = 5

Result = TypeVar("Result")


class SecondProcess(ThreadPoolExecutor):
    """Unlike a ProcessPoolExecutor, it can be stopped at once, and needs no /dev/shm."""

    def __init__(self) -> None:
        super().__init__(1)
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        # In a group of its own, so that only its parent hears Ctrl-C.
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return super().submit(self._call, partial(fn, *args, **kwargs))

    def _call(self, work: Callable[[], Any]) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        try:
            self.process.stdin.write(pickle.dumps(work, _PROTOCOL))
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise SfitError(
                "the replay's second process ended, perhaps for lack of memory"
            ) from None


@contextmanager
def second_process(jobs: int) -> Iterator[SecondProcess | None]:
    """None if it would not help."""
    if jobs < LEAST_JOBS or len(os.sched_getaffinity(0)) < 2:
        yield None
        return
    executor = SecondProcess()
    try:
        yield executor
    finally:
        executor.process.kill()
        executor.shutdown(cancel_futures=True)
        executor.process.communicate()


if __name__ == "__main__":
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(EOFError):
        while True:
            pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer, _PROTOCOL)
            sys.stdout.flush()
