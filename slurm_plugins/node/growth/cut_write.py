"""Completes a write that a pause cut short, which `python -u` would not notice.

That happens on a pipe, a socket, or a terminal such as that of `srun --unbuffered`. The agent
writes the rest while the thread stays stopped, and keeps the call's result up to date. So if the
agent dies while it waits for room, the thread gets a true count.
"""

import fcntl
import os
import re
import signal
import socket
import stat
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from slurm_plugins.node.agent.gauges import text_of
from staging import linux
from staging.calls import registers
from staging.descriptors import opened, path_to
from staging.processes import process_of

WRITE, TKILL = 1, 200  # on x86-64
PART_BYTES, PSEUDO_TERMINALS = 1 << 16, 136
# Each takes two of the agent's descriptors, and some of its time, until it is finished.
_PLACES = threading.Semaphore(100)
# Without a handler, these end no write. SIGSTOP is our own, for the next pause.
_HARMLESS = sum(
    1 << number - 1
    for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, signal.SIGSTOP)
)
_STREAMS = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
_REAL_IDS = re.compile(r"^(?:Tgid|Uid|Gid):\t(\d+)", re.MULTILINE)
_MASKS = re.compile(r"^(?:SigPnd|ShdPnd|SigBlk|SigIgn|SigCgt):\t(\w+)", re.MULTILINE)


class CutWrite:
    """The rest of one stopped thread's write."""

    def __init__(self, thread: int, arguments: list[int], done: int) -> None:
        self._thread, self._done = thread, done
        descriptor, self._buffer, self._length = arguments[:3]
        with ExitStack() as files, linux.descriptor_of(process_of(thread), descriptor) as theirs:
            if not _PLACES.acquire(blocking=False):
                raise OSError("too many writes are unfinished")
            files.callback(_PLACES.release)
            self.file, self._write = _writer_for(theirs, thread, files)
            self._memory = files.enter_context(opened(f"/proc/{thread}/mem", os.O_RDONLY))
            self._files = files.pop_all()

    @classmethod
    def cut_short_in(cls, thread: int) -> "CutWrite | None":
        with suppress(OSError):
            number, arguments, done = registers.call_of(thread) or (-1, [], 0)
            if number == WRITE and 0 < done < arguments[2]:
                return cls(thread, arguments, done)
        return None

    def go_on(self) -> bool:
        """Writes what there is room for. False once the thread's own call would have ended."""
        try:
            while self._done < self._length and not _has_a_signal(self._thread):
                registers.read(self._thread)  # fails if it has been killed
                size = min(self._length - self._done, PART_BYTES)
                if not (data := os.pread(self._memory, size, self._buffer + self._done)):
                    break
                self._done += self._write(data)
                registers.set_result(self._thread, self._done)
        except BlockingIOError:
            return True
        except BrokenPipeError:
            with suppress(OSError):
                if stat.S_ISFIFO(os.fstat(self.file).st_mode):  # a socket only gives the count
                    linux.syscall(TKILL, self._thread, signal.SIGPIPE)
        except OSError:
            pass
        self._files.close()
        return False


def _writer_for(theirs: int, thread: int, files: ExitStack) -> tuple[int, Callable[[bytes], int]]:
    """Our own descriptor of that file, and a write that never waits.

    We are root, so this checks the very file that it opens again, and sends in the thread's name.
    """
    mode = fcntl.fcntl(theirs, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_NONBLOCK | os.O_DIRECT)
    if mode not in (os.O_WRONLY, os.O_RDWR):
        raise OSError("the thread would not have waited")
    found = os.fstat(theirs)
    is_terminal = stat.S_ISCHR(found.st_mode) and os.major(found.st_rdev) == PSEUDO_TERMINALS
    if is_terminal or stat.S_ISFIFO(found.st_mode):
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
        file = files.enter_context(opened(path_to(theirs), flags))
        return file, partial(os.write, file)
    if stat.S_ISSOCK(found.st_mode):
        link = files.enter_context(socket.socket(fileno=os.dup(theirs)))
        has_timeout = any(link.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16))
        if link.type == socket.SOCK_STREAM and link.family in _STREAMS and not has_timeout:
            ids = _REAL_IDS.findall(text_of(f"/proc/{thread}/status"))
            sender = b"".join(struct.pack("I", int(one)) for one in ids)
            told = [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, sender)]
            told *= link.family == socket.AF_UNIX
            return link.fileno(), lambda data: link.sendmsg([data], told, socket.MSG_DONTWAIT)
    raise OSError("no pause cuts a write to it short")


def _has_a_signal(thread: int) -> bool:
    masks = [int(mask, 16) for mask in _MASKS.findall(text_of(f"/proc/{thread}/status"))]
    own, shared, blocked, ignored, caught = masks or [0] * 5
    return bool((own | shared) & ~(blocked | ignored | _HARMLESS & ~caught))
