"""Lets each task on this node join the job's view: the mount namespace that shows its copies.

The other end is shims/view.c.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from slurm_plugins.node.spool import Spool
from slurm_plugins.node.staged.job_start import JobStart
from staging import linux
from staging.calls import seccomp
from staging.calls.listener import Listener
from staging.plan import Directory, Role

JOIN_TIMEOUT_S = 30


@contextmanager
def join_socket(spool: Spool, job: JobStart) -> Iterator[socket.socket]:
    """The socket that tasks connect to, in a folder that only root can enter."""
    spool.views.mkdir(0o700, exist_ok=True)
    (path := spool.views / f"{job.job_id}.{job.node}").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listening:
        listening.bind(str(path))
        listening.listen(socket.SOMAXCONN)
        made = path.stat()
        try:
            yield listening
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(made, path.stat()):  # otherwise it is a later attempt's
                    path.unlink()


def listen(
    listening: socket.socket,
    stage: socket.socket,
    job: JobStart,
    view: linux.Place,
    flags: int,
    allows_setuid: bool,
    directories: list[Directory],
) -> None:
    """Serves joining tasks and their held calls, until the job ends.

    In the view a path may lead to the user's copy, so nothing may be imported from here on.
    """
    program = seccomp.program(directories) if flags else b""
    settings = struct.pack("II", not allows_setuid, flags) + program
    is_first = True

    def let_in(events: int) -> None:
        nonlocal is_first
        with suppress(OSError), listening.accept()[0] as task:
            task.settimeout(JOIN_TIMEOUT_S)
            (pid,) = struct.unpack("i", task.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
            socket.send_fds(task, [settings], view)
            _, calls, *_ = socket.recv_fds(task, 1, 1)
            listener.add_task(pid, next(iter(calls), None), is_ours=is_first)
            is_first = False

    listings_of_tiers = None
    if any(one.role is Role.IN and not one.is_asked for one in directories):
        with suppress(OSError):
            listings_of_tiers = linux.holder_of_listings(job.uid)
    view.enter()
    with linux.acting_as(job.uid, job.gid, linux.CAP_SYS_PTRACE):
        listener = Listener(stage, job.uid, [os.getppid()], flags, listings_of_tiers)
        listener.when_ready(listening.fileno(), let_in)
        listener.run()
