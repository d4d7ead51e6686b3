"""Completes a write to a pipe that a pause cut short, which `python -u` would not notice.

The agent writes the rest while the thread stays stopped, and keeps the call's result up to date.
So if the agent dies while the pipe is full, the thread gets a true count.
"""

import fcntl
import os
import re
import signal
import stat
import threading
from contextlib import ExitStack, suppress

from slurm_plugins.node.agent.gauges import text_of
from staging import linux
from staging.calls import registers
from staging.processes import process_of

WRITE, TKILL = 1, 200  # on x86-64
PIPE_BYTES = 1 << 16
# Each takes two of the agent's descriptors, and some of its time, for as long as its pipe is full.
_PLACES = threading.Semaphore(100)
# Without a handler, these end no write. SIGSTOP is our own, for the next pause.
_HARMLESS = sum(
    1 << number - 1
    for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, signal.SIGSTOP)
)
_MASKS = re.compile(r"^(?:SigPnd|ShdPnd|SigBlk|SigIgn|SigCgt):\t(\w+)", re.MULTILINE)


class PipeWrite:
    """The rest of one stopped thread's write."""

    def __init__(self, thread: int, arguments: list[int], done: int) -> None:
        self._thread, self._done = thread, done
        descriptor, self._buffer, self._length = arguments[:3]
        with ExitStack() as files, linux.descriptor_of(process_of(thread), descriptor) as theirs:
            # We are root, so this checks the very file that we open again.
            mode = fcntl.fcntl(theirs, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_NONBLOCK | os.O_DIRECT)
            if mode not in (os.O_WRONLY, os.O_RDWR) or not stat.S_ISFIFO(os.fstat(theirs).st_mode):
                raise OSError("it is not a pipe that the thread would wait for")
            if not _PLACES.acquire(blocking=False):
                raise OSError("too many writes are unfinished")
            files.callback(_PLACES.release)
            without_waiting = os.O_WRONLY | os.O_NONBLOCK
            self.pipe = files.enter_context(linux.opened(linux.path_to(theirs), without_waiting))
            self._memory = files.enter_context(linux.opened(f"/proc/{thread}/mem", os.O_RDONLY))
            self._files = files.pop_all()

    @classmethod
    def cut_short_in(cls, thread: int) -> "PipeWrite | None":
        with suppress(OSError):
            number, arguments, done = registers.call_of(thread) or (-1, [], 0)
            if number == WRITE and 0 < done < arguments[2]:
                return cls(thread, arguments, done)
        return None

    def go_on(self) -> bool:
        """Writes what the pipe has room for. False once the thread's own call would have ended."""
        try:
            while self._done < self._length and not _has_a_signal(self._thread):
                registers.read(self._thread)  # fails if it has been killed
                size = min(self._length - self._done, PIPE_BYTES)
                if not (data := os.pread(self._memory, size, self._buffer + self._done)):
                    break
                self._done += os.write(self.pipe, data)
                registers.set_result(self._thread, self._done)
        except BlockingIOError:
            return True
        except BrokenPipeError:
            with suppress(OSError):
                linux.syscall(TKILL, self._thread, signal.SIGPIPE)
        except OSError:
            pass
        self._files.close()
        return False


def _has_a_signal(thread: int) -> bool:
    masks = [int(mask, 16) for mask in _MASKS.findall(text_of(f"/proc/{thread}/status"))]
    own, shared, blocked, ignored, caught = masks or [0] * 5
    return bool((own | shared) & ~(blocked | ignored | _HARMLESS & ~caught))
