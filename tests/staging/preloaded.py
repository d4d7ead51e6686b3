"""Runs `sfit stage` in a fork of a process that has imported it, which saves most of its CPU time.

The server reads a request from each line of stdin, and writes the result as a line to stdout.
"""

import json
import os
import signal
import subprocess
import sys
import traceback
from importlib import import_module
from tempfile import TemporaryFile


class PreloadedSfit:
    """Starts the server at first use, behind `prefix`."""

    def __init__(self, prefix):
        self._prefix, self._server = prefix, None

    def run(self, argv, cwd, timeout_s):
        if not self._server:
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            command = [*self._prefix, sys.executable, "-P", __file__]
            self._server = subprocess.Popen(command, text=True, **pipes)
        request = list(map(str, argv)), str(cwd), dict(os.environ), timeout_s
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return subprocess.CompletedProcess(argv, *json.loads(self._server.stdout.readline()))

    def close(self):
        if self._server:
            self._server.communicate()
            self._server = None


def run_in_fork(main, argv, cwd, environment, timeout_s):
    with TemporaryFile("a+", errors="replace") as out, TemporaryFile("a+", errors="replace") as err:
        if not (child := os.fork()):
            status = 1
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(out.fileno(), 1)
                os.dup2(err.fileno(), 2)
                os.chdir(cwd)
                os.environ.clear()
                os.environ.update(environment)
                sys.argv = argv
                status = main()
                sys.stdout.flush()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
        signal.alarm(timeout_s)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        out.seek(0)
        err.seek(0)
        return status, out.read(), err.read()


if __name__ == "__main__":
    import_module("slurm_plugins.cli.stage")
    import_module("staging.launching")
    main = import_module("slurm_plugins.cli.main").main
    for line in sys.stdin:
        print(json.dumps(run_in_fork(main, *json.loads(line))), flush=True)
