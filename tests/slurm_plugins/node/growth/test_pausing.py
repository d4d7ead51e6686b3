"""A pause for memory changes the result of no system call."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from slurm_plugins.node.growth.tracer import Tracer, resuming
from staging import linux
from staging.calls import registers
from staging.processes import call_of, state_of, threads, tracer_of
from tests.staging.trees import until

pytestmark = pytest.mark.skipif(
    not (registers.IS_POSSIBLE and linux.is_at_least(5, 6)), reason="needs Linux 5.6, x86-64"
)

START = """
import ctypes, os, select, signal, socket, sys, threading
data = b"".join(b"%07d\\n" % number for number in range(100_000))
def report(what): print(what, file=sys.stderr, flush=True)
report(os.getpid())
"""
DATA = b"".join(b"%07d\n" % number for number in range(100_000))
WRITE = "report(os.write(1, data))"


@pytest.fixture
def start():
    """Starts a program below a shell, as a job's are, and waits until it is in that call."""
    shells = []

    def start(program, call=b"1"):
        command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-ISuc", START + program]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        shells.append(shell := subprocess.Popen(command, **pipes, start_new_session=True))
        pid = int(shell.stderr.readline())
        if program.endswith(WRITE):
            select.select([shell.stdout], [], [])
        until(lambda: call_of(pid) == call and state_of(pid) == b"S")
        return shell, pid

    yield start
    for shell in shells:
        with shell, suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@contextmanager
def paused(pid, *, is_traced=True):
    tracers = [Tracer(pid)] if is_traced else []
    os.kill(pid, signal.SIGSTOP)
    until(lambda: all(state_of(thread) in b"tT" for thread in threads(pid)))
    yield
    with resuming([pid]):
        os.kill(pid, signal.SIGCONT)
    for tracer in tracers:
        tracer.end()


def read(shell, size):
    """With a size over a pipe's 64 KB, some of it was written after the last pause."""
    got = b""
    while len(got) < size:
        got += (more := os.read(shell.stdout.fileno(), size - len(got)))
        assert more
    return got


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "stopped before a restart"])
def test_a_write_to_a_full_pipe_is_completed(start, is_traced):
    shell, pid = start(WRITE)
    got = b""
    for _ in range(3):
        with paused(pid, is_traced=is_traced):
            pass
        got += read(shell, 100_000)
    assert got + shell.stdout.read() == DATA
    assert int(shell.stderr.read()) == len(DATA)


TERMINAL = "import tty; out, into = os.openpty(); tty.setraw(into)"
SOCKETS = "out, into = (one.detach() for one in socket.socketpair())"
TCP = """server = socket.create_server(("127.0.0.1", 0)); data *= 20
into = socket.create_connection(server.getsockname()).detach(); out = server.accept()[0].detach()"""


@pytest.mark.parametrize(
    "ends", ["out, into = os.pipe()", TERMINAL, SOCKETS, TCP], ids=["pipe", "tty", "unix", "tcp"]
)
def test_another_thread_can_read_what_is_written(start, ends):
    program = f"""{ends}
def empty():
    sys.stdin.readline(); report(open(out, "rb").read(len(data)) == data)
threading.Thread(target=empty).start()
os.write(into, data) == len(data) or os._exit(1)"""
    shell, pid = start(program)
    until(lambda: len(threads(pid)) == 2 and (call_of(pid), state_of(pid)) == (b"1", b"S"))
    with paused(pid):
        pass
    assert shell.communicate(b"\n", timeout=120)[1] == b"True\n"


def test_a_handled_signal_ends_the_write_with_a_true_count(start):
    shell, pid = start(f"signal.signal(signal.SIGUSR1, lambda *_: None); {WRITE}")
    with paused(pid):
        pass
    got = read(shell, 100_000)
    os.kill(pid, signal.SIGUSR1)
    written = int(shell.stderr.readline())
    assert got + shell.stdout.read() == DATA[:written] != DATA


def test_a_signal_without_a_handler_does_not(start):
    shell, pid = start(WRITE)
    with paused(pid):
        os.kill(pid, signal.SIGCHLD)
        os.kill(pid, signal.SIGPIPE)
    assert shell.stdout.read() == DATA


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_the_writer_can_be_killed_meanwhile(start, number):
    shell, pid = start(f"signal.signal(signal.SIGPIPE, signal.SIG_DFL); {WRITE}")
    with paused(pid):
        pass
    read(shell, 100_000)
    shell.stdout.close() if number == signal.SIGPIPE else os.kill(pid, number)
    assert shell.wait(120) == 128 + number


@pytest.mark.parametrize(("timeout_ms", "result"), [(-1, 1), (600_000, -1)])
def test_a_wait_for_events_goes_on_unless_that_would_make_it_much_longer(start, timeout_ms, result):
    program = f"""
poll = select.epoll(); poll.register(0, select.EPOLLIN)
report(ctypes.CDLL(None).epoll_wait(poll.fileno(), bytes(12), 1, {timeout_ms}))"""
    shell, pid = start(program, call=b"232")
    with paused(pid):
        pass
    until(lambda: not tracer_of(pid))
    assert int(shell.communicate(b"\n", timeout=120)[1]) == result
