import subprocess
import sys

import pytest

from slurm_plugins.node.watching.call_sampler import _program_if_it_expects_signals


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
        found = _program_if_it_expects_signals(str(process.pid))
        process.communicate(b"\n")
    assert found.startswith("python") is is_expected
