import _ctypes
import shutil
import subprocess
import sys

import pytest

from staging.calls import signals


@pytest.mark.parametrize(
    ("names", "is_expected"),
    [("", False), ("USR1", False), ("CHLD", True), ("ALRM", True), ("ALRM VTALRM PROF", False)],
)
def test_a_handler_for_a_signal_that_keeps_coming_is_noticed(names, is_expected):
    program = f"""import signal
for name in {names.split()}: signal.signal(getattr(signal, "SIG" + name), print)
input("ready\\n")"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-ISc", program], **pipes) as process:
        process.stdout.readline()
        found = signals.could_be_interrupted(process.pid, signals.caught_by(process.pid))
        process.communicate(b"\n")
    assert found is is_expected


LOADER = """
import ctypes, os, signal, sys
from staging.calls import signals
ctypes.CDLL("./libtorch_python.so")
def handle():
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return signals.could_be_interrupted(os.getpid(), signals.caught_by(os.getpid()))
assert handle(), "with no workers, this is not the handler of a DataLoader"
go, going = os.pipe()
if not (worker := os.fork()):
    os.read(go, 1)
    while True:
        os.kill(os.getppid(), signal.SIGCHLD)
        os.sched_yield()
try:
    assert not handle()
    assert not signals.could_be_interrupted(worker, signals.caught_by(worker))
    os.write(going, b".")
    for _ in range(300):
        os.chdir(".")
finally:
    os.kill(worker, signal.SIGKILL)
"""


@pytest.mark.slow
def test_the_end_of_a_child_fails_no_call_of_a_data_loader(site):
    """Any library of that name will do, and PyTorch takes seconds to load."""
    shutil.copy(_ctypes.__file__, site.shared / "libtorch_python.so")
    site.run(f"{sys.executable} -c '{LOADER}'")
