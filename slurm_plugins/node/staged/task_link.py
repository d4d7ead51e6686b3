"""Answers a task, from a process that works for it outside the job's memory limit.

The other end is shims/script_parent.c. It sends its stdout and stderr, and then requests such as
`finish 0`.
"""

import os
import select
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from slurm_plugins.exits import status_of
from staging.errors import StagingError

Answer = int | Mapping[str, str] | None
"""An exit status, variables for the script, or neither."""


def take_streams(task: socket.socket) -> None:
    _, streams, *_ = socket.recv_fds(task, 1, 2)
    for stream, number in zip(streams, (1, 2), strict=True):
        os.dup2(stream, number)
        os.close(stream)


def serve(task: socket.socket, services: Mapping[str, Callable[..., Answer]]) -> None:
    """It ends when the task closes the link."""
    with suppress(ConnectionError):
        while request := task.recv(64):
            service, *numbers = request.decode().split()
            answer = b"error"
            with suppress(OSError, StagingError):
                answer = _encoded(services[service](*map(int, numbers)))
            task.send(answer)


def run_for(task: socket.socket, command: Callable[[], int]) -> None:
    """Runs `command` as if the task had started it, and ends this process if the task is killed."""

    def start(pid: int, umask: int) -> int:
        os.umask(umask)
        return status_of(command)

    def exit_with_task() -> None:
        (poll := select.poll()).register(task, select.POLLRDHUP)
        poll.poll()
        os._exit(0)

    take_streams(task)
    threading.Thread(target=exit_with_task, daemon=True).start()
    serve(task, {"start": start})


def _encoded(answer: Answer) -> bytes:
    if isinstance(answer, Mapping):
        return os.fsencode("".join(f"{name}={value}\0" for name, value in answer.items()) or "\0")
    return b"none" if answer is None else b"%d" % answer
