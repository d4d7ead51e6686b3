"""A signal never fails a call only because the call is held."""

import _ctypes
import os
import shutil
import signal
import sys
from functools import partial

import pytest

from slurm_plugins.node.agent.gauges import parent_of
from slurm_plugins.node.growth.tracer import Tracer
from staging.calls import seccomp
from staging.processes import state_of
from tests.staging.test_listings import UNASKED, needs_5_19
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, texts, until

can_hold = seccomp.HOLDS_ALL and seccomp.usable_flags()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_hold, reason="needs Linux 5.9, x86-64"),
]

START = """
import ctypes, fcntl, glob, os, select, signal, subprocess, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def status(field, pid="thread-self"):
    return open(f"/proc/{pid}/status").read().split(field + ":")[1].split()[0]
def is_traced():
    return status("TracerPid") != "0"
def until(is_so):
    while not is_so():
        time.sleep(0.001)
def timer():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
def on_a_child():
    signal.signal(signal.SIGCHLD, lambda *_: None)
def ending_children():
    parent = os.getpid()
    if not os.fork():
        while os.getppid() == parent:
            os.kill(parent, signal.SIGCHLD)
            time.sleep(0.001)
        os._exit(0)
def work():
    for number in range(100):
        os.mkdir(f"out/{number}")
        os.close(libc.open(b"out/%d/f" % number, os.O_WRONLY | os.O_CREAT, 0o600))
        os.rename(f"out/{number}/f", f"out/{number}/g")
        assert len(glob.glob("in/*/*")) == 4
"""
INPUT = dict.fromkeys(("a/1", "a/2", "b/1", "b/2"), "")


BEFORE_5_19 = "from staging.calls import seccomp; seccomp._WAIT_KILLABLE = 0"
any_kernel = pytest.mark.usefixtures("kernel")


@pytest.fixture(params=["this kernel", "before 5.19"])
def kernel(request, site):
    if request.param != "this kernel":
        site.run = partial(site.run, prefix=patched(BEFORE_5_19))


def run(site, program, wrapper=""):
    put(site.shared / "in", INPUT)
    (site.shared / "job.py").write_text(f"{START}\n{program}\nsys.stdout.flush(); os._exit(0)")
    return site.run(f"{wrapper} {sys.executable} -IS job.py", "--in=in", "--out=out")


@pytest.mark.parametrize(
    "program",
    [
        "timer(); work()",
        """def again(*_): signal.setitimer(signal.ITIMER_REAL, 0.002)
signal.signal(signal.SIGALRM, again); again(); until(is_traced); work()""",
        "on_a_child()\nif os.fork(): os._exit(os.wait()[1] != 0)\nending_children(); work()",
        """go = threading.Event()
(thread := threading.Thread(target=lambda: (go.wait(), work()))).start()
timer(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]); go.set(); thread.join()""",
    ],
    ids=[
        "a timer",
        "a timer that is set again",
        "an inherited handler for SIGCHLD",
        "an older thread",
    ],
)
@any_kernel
def test_signals_that_keep_coming_fail_no_call(site, program):
    assert run(site, program).stderr == ""
    assert texts(site.out) == {f"{number}/g": "" for number in range(100)}


@any_kernel
def test_they_fail_none_after_the_job_was_paused_and_its_open_files_were_moved(site):
    program = """
timer(); log = open("out/log", "w", buffering=1); log.write("before ")
(thread := threading.Thread(target=os.unlink, args=["/proc/slurmfit-now"])).start()
threading.excepthook = id; thread.join(); log.write("after\\n")
assert os.stat("out").st_dev == os.stat(".").st_dev; work()"""
    run(site, program)
    assert (site.out / "log").read_text() == "before after\n"


@any_kernel
def test_a_call_that_we_carry_out_is_carried_out_once(site):
    program = """
for number in range(300):
    open(f"out/{number:0200}", "w").close()
timer(); print(*os.listdir("out"))
for number in range(20):
    open("out/new", "w").close(); os.rename("out/new", f"moved{number}")
for _ in range(20):
    print(*os.listdir("out"))"""
    assert set(run(site, program).stdout.splitlines()) == {" ".join(os.listdir(site.out))}
    assert len(list(site.shared.glob("moved*"))) == 20


def test_before_5_19_a_single_signal_does_not_fail_a_call_that_waits_for_a_save(site):
    signal_it = """
import os; from staging import saving
def save_early(*asked, whole=saving.save_early):
    is_saved = whole(*asked)
    os.kill(int(open("out/pid").read()), 15)
    return is_saved
saving.save_early = save_early"""
    site.run = partial(site.run, prefix=patched(BEFORE_5_19 + signal_it))
    program = """
signal.signal(signal.SIGTERM, lambda *_: print("signalled"))
with open("out/pid", "w") as file: file.write(str(os.getpid()))
os.mkdir("done"); print(is_traced())"""
    assert run(site, program).stdout == "signalled\nFalse\n"


def test_a_data_loader_is_safe_without_being_traced(site):
    """Any library of that name will do, and PyTorch takes seconds to load."""
    shutil.copy(_ctypes.__file__, site.shared / "libtorch_python.so")
    program = 'ctypes.CDLL("./libtorch_python.so"); ending_children(); on_a_child(); work()'
    assert run(site, f"{program}; print(is_traced())").stdout == "False\n"


def test_a_timer_still_ends_a_wait_for_a_lock_or_a_fifo(site):
    program = """
os.mkfifo("fifo"); fcntl.flock(held := open("lock", "w"), fcntl.LOCK_EX); other = open("lock")
timer()
print(libc.flock(other.fileno(), fcntl.LOCK_EX), libc.open(b"fifo", os.O_WRONLY), libc.pause())"""
    assert run(site, program).stdout == "-1 -1 -1\n"


def test_a_traced_process_is_suspended_and_killed_as_usual_and_its_programs_are_not_traced(site):
    program = """
print(is_traced()); on_a_child(); print(is_traced(), flush=True)
if not os.fork():
    os.execvp("grep", ["grep", "TracerPid", "/proc/self/status"])
os.wait()
if not (child := os.fork()):
    os.kill(os.getpid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGTERM)
print(os.WSTOPSIG(os.waitpid(child, os.WUNTRACED)[1])); os.kill(child, signal.SIGCONT)
print(os.wait()[1])"""
    assert run(site, program).stdout.split() == ["False", "True", "TracerPid:", "0", "19", "15"]


def test_a_traced_process_can_be_killed_while_the_listener_hangs(site):
    """Or Slurm would drain the node, for a step that does not end."""
    hang = f"""from staging.calls.listener import Listener
def hang(self, notice, mkdir=83):
    for name in ("fifo", "fifo2") * (notice.number == mkdir):
        open("{site.shared}/" + name, "w").close()
Listener._prepare_for = hang"""
    for name in ("fifo", "fifo2"):
        os.mkfifo(site.shared / name)
    site.run = partial(site.run, prefix=patched(hang))
    program = """
if not (child := os.fork()):
    on_a_child(); os.mkdir("new")
open("fifo").close(); os.kill(child, signal.SIGKILL); print(os.wait()[1]); open("fifo2").close()"""
    assert run(site, program).stdout == "9\n"


def test_a_time_limit_or_a_single_signal_gets_no_process_traced(site):
    program = """
for number in (signal.SIGALRM, signal.SIGUSR1):
    signal.signal(number, print); signal.alarm(60); signal.alarm(0)
print(is_traced())"""
    assert run(site, program).stdout == "False\n"


@needs_5_19
def test_a_signal_does_not_fail_a_call_for_a_free_lock(site):
    site.run = partial(site.run, prefix=patched(UNASKED))
    program = """
file = open("lock", "w"); fcntl.flock(file, fcntl.LOCK_EX); timer()
for how in (fcntl.LOCK_UN, fcntl.LOCK_EX) * 1000:
    assert libc.flock(file.fileno(), how) == 0"""
    run(site, program)


def test_the_agents_pause_of_a_traced_process_is_not_seen_by_its_shell(site):
    program = "on_a_child(); print(os.getpid(), flush=True); sys.stdin.readline()"
    (site.shared / "job.py").write_text(f"{START}\n{program}")
    job = site.start(f"set -m; {sys.executable} -IS job.py; echo $?")
    tracer = Tracer(pid := int(job.stdout.readline()))
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state_of(pid) == state_of(parent_of(pid)) == b"t")
    os.kill(pid, signal.SIGCONT)
    tracer.end()
    assert job.finish().said == "0\n"


@pytest.mark.parametrize("container", ["", "unshare -Urpf --mount-proc"])
def test_a_debugger_can_take_over(site, container):
    program = """
on_a_child(); trace_me, seize = 0, 0x4206
if not os.fork():
    os._exit(libc.ptrace(trace_me, 0, 0, 0))
print(os.wait()[1])
if not (child := os.fork()):
    signal.pause()
until(lambda: status("State", child) == "S")
print(libc.ptrace(seize, child, 0, 0)); os.kill(child, signal.SIGKILL)"""
    assert run(site, program, container).stdout.split() == ["0", "0"]


LONG_WRITE = """
read, write = os.pipe(); writer, data = os.getpid(), os.urandom(1 << 20)
if not (reader := os.fork()):
    os.close(write); got = b""
    select.select([read], [], [])
    for _ in range(4):
        until(lambda: status("State", writer) == "S"); {interrupt}
        until(lambda: status("State", writer) == "S"); got += os.read(read, 9000)
    got += open(read, "rb").read() if {reads_all} else b""
    os._exit(not data.startswith(got))
os.close(read); {before}
print(os.write(write, data) == len(data)); os.close(write); print(os.waitpid(reader, 0)[1])"""
SLOW_TIMER = "signal.signal(signal.SIGALRM, id); signal.setitimer(signal.ITIMER_REAL, 600, 600)"
IGNORED, PAUSE = "os.kill(writer, signal.SIGCHLD)", "libc.unlink(b'/proc/slurmfit-later')"


@pytest.mark.parametrize(
    ("before", "interrupt", "reads_all", "is_whole"),
    [
        (SLOW_TIMER, IGNORED, True, True),
        ("", PAUSE, True, True),
        (SLOW_TIMER, f"{PAUSE}; {IGNORED}", True, True),
        (SLOW_TIMER, IGNORED, False, False),
        ("on_a_child()", IGNORED, True, False),
    ],
    ids=["an ignored signal", "a pause", "both", "the reader leaves", "a handled signal"],
)
def test_a_write_to_a_pipe_is_cut_short_only_as_it_would_be_unstaged(
    site, before, interrupt, reads_all, is_whole
):
    program = LONG_WRITE.format(before=before, interrupt=interrupt, reads_all=reads_all)
    assert run(site, program).stdout.split() == [str(is_whole), "0"]


def test_a_write_goes_on_after_a_signal_just_before_the_call_for_its_rest(site):
    """The reader keeps the writer at that instruction, by making it a jump to itself."""
    program = rf"""
import mmap
page = mmap.mmap(-1, 4096, prot=7); page.write(b"\xb8\1\0\0\0\x0f\5\xc3")  # write, and return
kind = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_long)
call = kind(ctypes.addressof(ctypes.c_char.from_buffer(page)))
read, write = os.pipe(); writer = os.getpid()
def ticks(): return int(open(f"/proc/{{writer}}/stat").read().split()[13])
if not os.fork():
    os.close(write); select.select([read], [], []); until(lambda: status("State", writer) == "S")
    page[5:7] = b"\xeb\xfe"
    for _ in range(2):
        {IGNORED}; before = ticks(); until(lambda: ticks() > before + 1)
    page[5:7] = b"\x0f\5"; open(read, "rb").read(); os._exit(0)
{SLOW_TIMER}
print(call(write, bytes(1 << 20), 1 << 20))"""
    assert run(site, program).stdout == f"{1 << 20}\n"


def test_a_program_that_another_thread_runs_gets_no_result_of_the_old_write(site):
    after = f"""{START}
read, write = os.pipe(); reader = os.getpid()
if not os.fork():
    until(lambda: open(f"/proc/{{reader}}/syscall").read().startswith(f"0 {{hex(read)}} "))
    {PAUSE}; os.write(write, b"ab"); os._exit(0)
print(libc.read(read, ctypes.create_string_buffer(9), 9))"""
    program = f"""
read, write = os.pipe()
def later():
    select.select([read], [], []); {PAUSE}; until(lambda: status("State", os.getpid()) == "S")
    os.execv(sys.executable, [sys.executable, "-ISc", {after!r}])
os.set_inheritable(read, True); threading.Thread(target=later).start()
os.write(write, bytes(1 << 20))"""
    assert run(site, program).stdout == "2\n"


def test_a_pause_does_not_cut_short_a_long_read(site):
    program = """
if not (child := os.fork()):
    os._exit(len(os.read(os.open("/dev/urandom", os.O_RDONLY), 1 << 26)) != 1 << 26)
until(lambda: status("State", child) == "Z" or int(status("RssAnon", child)) > 12_000)
libc.unlink(b"/proc/slurmfit-later"); print(os.wait()[1])"""
    assert run(site, program).stdout == "0\n"


def test_a_pause_does_not_fail_a_wait_for_events(site):
    program = """
poll, (read, write) = select.epoll(), os.pipe(); poll.register(read)
if not (child := os.fork()):
    os._exit(libc.epoll_wait(poll.fileno(), ctypes.create_string_buffer(12), 1, -1))
until(lambda: status("State", child) == "S")
libc.unlink(b"/proc/slurmfit-later"); until(lambda: status("State", child) in "SZ")
os.write(write, b"."); print(os.wait()[1] >> 8)"""
    assert run(site, program).stdout == "1\n"
