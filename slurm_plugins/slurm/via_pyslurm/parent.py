"""Starts, asks and ends the process that holds pyslurm.

pyslurm keeps the interpreter's lock while it waits for Slurm, libslurm exits on a bad slurm.conf,
and a build for another release reads the wrong memory. None of that may happen in the service.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm.release import installed_release, release_in

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # the service logs a failure; cron would mail it each minute

# Slurm's default MessageTimeout. The command is run after this, so a rescue may be that late.
PATIENCE_S = 10
# The process reads slurm.conf once, so it is replaced after this long. After a failure, the next is
# started after the same time.
TERM_S = 600

Rows = list[dict[str, str]]


class Inexact(Exception):
    """pyslurm cannot give exactly what the command would, so run the command. It is no failure."""


class BackEnd:
    """Passes questions to the pyslurm process, and replaces it when it is old or fails."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _PyslurmProcess | None = None
        self._replace_at = 0.0
        self._last_logged = ""

    def ask(self, question: str, *arguments: object) -> Rows | None:
        """The rows, or None. Never raises, and never waits for another thread's question."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if time.monotonic() >= self._replace_at:
                self._replace_child()
            return self._child.ask(question, arguments) if self._child else None
        except (SlurmError, OSError) as error:
            self._end_child()
            self._replace_at = time.monotonic() + TERM_S
            self._log_once(logging.WARNING, f"using Slurm's commands, not pyslurm: {error}")
            return None
        finally:
            self._lock.release()

    def _replace_child(self) -> None:
        self._end_child()
        self._replace_at = time.monotonic() + TERM_S
        if not find_spec("pyslurm"):
            return
        self._child = _PyslurmProcess()
        version, slurm = self._child.receive()["version"], installed_release()
        if release_in(version) != slurm:
            raise SlurmError("it is {}, and Slurm is {}.{:02}".format(version, *slurm))
        self._log_once(logging.INFO, f"using pyslurm {version}")

    def _end_child(self) -> None:
        if self._child:
            self._child.end()
        self._child = None

    def _log_once(self, level: int, line: str) -> None:
        if line != self._last_logged:
            log.log(level, "%s", line)
        self._last_logged = line


class _PyslurmProcess:
    """Our end of `child.py`. They speak JSON lines, over a socket that is its standard input."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:  # ours stays open until the file made of it is closed
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(2 * PATIENCE_S)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is for the parent
            )
            ours.settimeout(PATIENCE_S)
            self._lines = ours.makefile("rwb")

    def ask(self, question: str, arguments: tuple[object, ...]) -> Rows | None:
        """Each row is a line of its own: reading one long line would hold up a submission."""
        self._lines.write(json.dumps([question, *arguments]).encode() + b"\n")
        self._lines.flush()
        count = self.receive()["rows"]
        return None if count is None else [self.receive() for _ in range(count)]

    def receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self._lines.readline())
        except TimeoutError:
            raise SlurmError(f"it gave no answer in {PATIENCE_S} s") from None
        except (ValueError, ConnectionError):
            raise SlurmError("its process died") from None
        if "error" in message:
            raise SlurmError(message["error"])
        return message

    def end(self) -> None:
        self._process.kill()
        with suppress(OSError):  # it tries again to send what it could not
            self._lines.close()
        with suppress(subprocess.TimeoutExpired):  # no signal ends a wait for a dead file server
            self._process.wait(1)
