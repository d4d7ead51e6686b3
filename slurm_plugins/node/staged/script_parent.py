"""`sfit-node batch`: the parent of a staged job's script, so that the job lasts until it is saved.

It is the only process of ours that counts against the job's memory, so it loads very little.
"""

import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

from slurm_plugins.exits import say
from staging import linux
from staging.errors import StagingError
from staging.supervisor import UNSAVED_STATUS, Supervisor
from staging.view import Mounter

# Descriptors from the SPANK plugin: a socket to the worker, and a pipe that starts the script.
WORKER, GATE = 3, 4
# Time for processes that outlive the script, so that a `tee` can write its last lines.
STRAGGLER_TIMEOUT_S = 1


def run(script_pid: str) -> int:
    linux.set_command_line("sfit-node batch")  # or `pkill -f python` would end the job
    os.chdir("/")
    os.set_inheritable(WORKER, False)
    supervisor = Supervisor(int(script_pid), GATE, ignores_own_user=True)
    worker, variables = Mounter(link := socket.socket(fileno=WORKER)), {}
    linux.free_idle_memory()
    with suppress(OSError, StagingError):
        socket.send_fds(link, [b"."], [1, 2])
        variables = worker.ask(
            "start", os.getpid(), os.umask(0), Path("/proc/self/status").read_text()
        )
    if variables is None:
        return UNSAVED_STATUS
    supervisor.start(variables)
    status = supervisor.wait()
    try:
        if supervisor.was_told_to_end and (final_status := worker.ask("stop", status)) is not None:
            return _as_the_script_ended(final_status)
        supervisor.stop_stragglers(STRAGGLER_TIMEOUT_S)
        return _as_the_script_ended(worker.ask("finish", status))
    except (OSError, StagingError):
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
        if f"/runs/job{os.environ['SLURM_JOB_ID']}." not in mounts:
            return _as_the_script_ended(status)
        say("the process that saves this job's files has died; the node's agent takes over")
        return _as_the_script_ended(status or UNSAVED_STATUS)


def _as_the_script_ended(status: int) -> int:
    """Slurm tells a signal from an exit status, so we die as the script did."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
