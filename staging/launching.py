"""Runs a command on staged directories, with no scheduler and no root."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from staging import linux, view
from staging.calls import seccomp
from staging.calls.listener import Listener
from staging.descriptors import close_all_but
from staging.linux import on_interrupt
from staging.outcome import Outcome
from staging.plan import Directory, Plan
from staging.stage import Stage
from staging.supervisor import UNSAVED_STATUS, Supervisor
from staging.view import Mount, Mounter

# How long processes that the command left behind may go on writing.
STRAGGLER_TIMEOUT_S = 10
NO_NAMESPACE = (
    "mount namespaces are not allowed here, so paths stay shared; "
    "the local copies are at $SFIT_IN, $SFIT_OUT and $SFIT_SCRATCH"
)


class RunResult(NamedTuple):
    """The exit status of a staged command, and what happened to each directory."""

    status: int
    outcomes: list[Outcome]


def run(
    plan: Plan,
    command: Sequence[str],
    say: Callable[[str], None],
    job_ignores_sigchld: bool = False,
) -> RunResult:
    """It forks, takes over signals and reaps children, so it needs a process of its own."""
    supervisor, mounter, calls = _fork_job(command, plan.directories, job_ignores_sigchld)
    stage = Stage(plan, f"run-{os.getpid()}-{os.urandom(2).hex()}", say)
    try:
        stage.prepare(mounter, calls)
    except BaseException:
        stage.discard()
        raise
    if not mounter and any(outcome.tier for outcome in stage.outcomes):
        say(NO_NAMESPACE)
    if calls:
        calls.recv(1)  # the listener, which started during stage-in, has been reparented
    supervisor.start(stage.variables())
    with stage.working():
        status = supervisor.wait()
        if stopped := supervisor.stop_stragglers(STRAGGLER_TIMEOUT_S):
            say(
                f"stopped {stopped} processes that outlived the command, in order to save its files"
            )
    if mounter:
        mounter.close()
    on_interrupt(stage.stop_saving)
    supervisor.allow_interrupt()
    is_sound = stage.finish()
    status = status if status >= 0 else 128 - status
    return RunResult(status if is_sound else UNSAVED_STATUS, stage.outcomes)


def _fork_job(
    command: Sequence[str], directories: Sequence[Directory], ignores_sigchld: bool
) -> tuple[Supervisor, Mounter | None, socket.socket | None]:
    ways = (way for way in (_unshare_mounts, _unshare_as_self) if _works(way))
    unshare = next(ways, None)
    flags = seccomp.flags_for(directories) if unshare else 0
    to_mounter, for_mounter = socket.socketpair(type=socket.SOCK_SEQPACKET)
    to_listener, for_listener = socket.socketpair(type=socket.SOCK_SEQPACKET)
    waiting, env_pipe = os.pipe()
    if not (job := os.fork()):
        try:
            to_mounter.close()
            to_listener.close()
            os.close(env_pipe)
            if unshare:
                unshare()
                mounter_pid = _fork_helper(partial(_serve_mounts, for_mounter), [for_mounter])
                if flags:
                    _hold_calls(flags, for_listener, mounter_pid, directories)
            for_mounter.close()
            for_listener.close()
            _exec_job(command, waiting, ignores_sigchld)
        finally:
            os._exit(1)
    for_mounter.close()
    for_listener.close()
    os.close(waiting)
    mounter = Mounter(to_mounter) if unshare else None
    return Supervisor(job, env_pipe), mounter, to_listener if flags else None


def _works(unshare: Callable[[], None]) -> bool:
    """Tests it in a child: Ubuntu may grant a user namespace and then forbid mounts in it."""
    if not (child := os.fork()):
        status = 1
        try:
            unshare()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def _unshare_mounts() -> None:
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)


def _unshare_as_self() -> None:
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(linux.CLONE_NEWUSER)
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    _unshare_mounts()


def _fork_helper(work: Callable[[], None], links: list[socket.socket]) -> int:
    """Runs `work` in a grandchild, so that the command has no child that it did not start.

    It starts only after its parent has exited. Otherwise the supervisor could adopt it, and take it
    for a process that the job left behind.
    """
    orphaned, parent_is_gone = os.pipe()
    told, telling = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        helper = int(os.read(told, 16))
        for descriptor in (parent_is_gone, orphaned, told, telling):
            os.close(descriptor)
        return helper
    try:
        os.close(parent_is_gone)
        if helper := os.fork():
            os.write(telling, b"%d" % helper)
        else:
            os.read(orphaned, 1)
            os.setsid()
            os.chdir("/")
            close_all_but([link.fileno() for link in links])
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
            work()
    finally:
        os._exit(0)


def _serve_mounts(link: socket.socket) -> None:
    mounts = view.Mounts()
    mount = {"mount": lambda wanted: mounts.mount([Mount(*one) for one in wanted])}
    view.serve(link, mount | {"unmount": mounts.unmount, "renamed": mounts.note_rename})


def _hold_calls(
    flags: int, stage: socket.socket, mounter_pid: int, directories: Sequence[Directory]
) -> None:
    """Starts the listener before installing the filter, or its own calls would be held too."""
    job, (ours, theirs) = os.getpid(), socket.socketpair()

    def listen() -> None:
        _, (calls,), *_ = socket.recv_fds(theirs, 1, 1)
        listener = Listener(stage, os.geteuid(), [mounter_pid], flags)
        listener.add_task(job, calls)
        stage.send(b".")
        listener.run()

    _fork_helper(listen, [stage, theirs])
    socket.send_fds(ours, [b"."], [calls := seccomp.install(flags, directories)])
    os.close(calls)


def _exec_job(command: Sequence[str], waiting: int, ignores_sigchld: bool) -> NoReturn:
    with open(waiting, "rb") as env_pipe:
        message = env_pipe.read()
    if not message.endswith(b"\0\0"):
        os._exit(1)
    os.environb.update(line.split(b"=", 1) for line in message.split(b"\0") if line)  # type: ignore[misc]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if ignores_sigchld:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        _enter_working_directory_again()
        os.execvp(command[0], list(command))
    except OSError as error:
        print(f"sfit: {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _enter_working_directory_again() -> None:
    """The working directory was entered before the mounts, so it is still the shared one."""
    try:
        path = os.getcwd()
        os.chdir(path)
    except FileNotFoundError as error:  # it lies in a scratch directory, which starts empty
        if error.filename:
            os.makedirs(path)
            os.chdir(path)
    except PermissionError:  # then it is not staged either
        pass
