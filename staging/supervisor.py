"""The job's parent process: forwards signals to it, and waits for all of its processes."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from staging import linux, processes

# The exit status of a job whose output was not saved: EX_IOERR.
UNSAVED_STATUS = 74
# A signal to all of a job's processes reaches them one after another.
BROADCAST_S = 0.05
TERM_TIMEOUT_S, KILL_TIMEOUT_S = 5, 30

_NAMES = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")
_PASSED_ON = {signal.Signals[f"SIG{name}"] for name in _NAMES}
_AWAITED = {*_PASSED_ON, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1), signal.SIGCHLD}
# A program that waits on stdin and that nobody kills by name. If `pkill cat` hit it, our next
# signal would seem to have gone to the whole job.
_PROBE_PROGRAM = "/usr/bin/unexpand"


class Supervisor:
    """Starts a forked job, forwards signals to it, and waits for it.

    The job waits to read its variables from the other end of `env_pipe`. Each is NAME=VALUE and a
    NUL, and an empty one ends the list. If the pipe closes before that, the job exits.
    """

    def __init__(self, job: int, env_pipe: int) -> None:
        self._job, self._env_pipe = job, env_pipe

    def start(self, variables: Mapping[str, str]) -> None:
        """Call it before starting any thread, so that they all leave signals to `wait`."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        self._probe = _SignalProbe()
        with suppress(BrokenPipeError), open(self._env_pipe, "wb") as env_pipe:
            env_pipe.write(os.fsencode("".join(f"{k}={v}\0" for k, v in variables.items()) + "\0"))

    def wait(self) -> int:
        """The job's exit status, or minus the signal that killed it."""
        while self._job not in (ended := _reap()):
            number = signal.sigwaitinfo(_AWAITED).si_signo
            if number != signal.SIGCHLD and not self._probe.also_got(number):
                with suppress(PermissionError):
                    os.kill(self._job, number)
        self._probe.stop()
        return os.waitstatus_to_exitcode(ended[self._job])

    def stop_stragglers(self, patience_s: float) -> int:
        """Waits for the processes that the job left, ends those that stay, and counts them."""
        if _all_end_within(patience_s):
            return 0
        stragglers = _signal_descendants(signal.SIGTERM)
        deadline, patience_s = time.monotonic() + KILL_TIMEOUT_S, TERM_TIMEOUT_S
        while not _all_end_within(patience_s) and time.monotonic() < deadline:
            _signal_descendants(signal.SIGKILL)
            patience_s = 0.1
        return stragglers

    def allow_interrupt(self) -> None:
        """A Ctrl-C that was meant for the job is forgotten."""
        signal.sigtimedwait([signal.SIGINT], 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


class _SignalProbe:
    """An idle process in the job's group. If it got a signal too, so did the job."""

    _pid: int

    def __init__(self) -> None:
        self._pending: set[int] = set()
        self._start()

    def also_got(self, number: int) -> bool:
        time.sleep(BROADCAST_S)
        pending = self._pending | _pending_signals(self._pid)
        self.stop()
        self._start()
        self._pending = pending - {number}
        return number in pending

    def stop(self) -> None:
        os.close(self._input)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)

    def _start(self) -> None:
        waiting, self._input = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, waiting, 0)]
        program = _PROBE_PROGRAM if os.path.exists(_PROBE_PROGRAM) else "/bin/cat"
        self._pid = os.posix_spawn(program, [program], {}, file_actions=actions)  # all blocked
        os.close(waiting)


def _pending_signals(pid: int) -> set[int]:
    with suppress(OSError):
        mask = int(Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2].split()[0], 16)
        return {number for number in _AWAITED if mask >> (number - 1) & 1}
    return set()


def _reap() -> dict[int, int]:
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


def _all_end_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        while os.waitpid(-1, os.WNOHANG)[0] or time.monotonic() < deadline:
            signal.sigtimedwait([signal.SIGCHLD], 0.02)
    except ChildProcessError:
        return True
    return False


def _signal_descendants(number: int) -> int:
    descendants = processes.with_descendants([os.getpid()])
    for pid in descendants[1:]:
        with suppress(OSError):
            os.kill(pid, number)
    return len(descendants) - 1
