"""Runs an encoder in another process, so that the service never waits for a model."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from predictor.errors import PredictorError
from predictor.model.scale import Vectors

log = logging.getLogger(__name__)

# Scripts asked for and not yet collected: a few minutes' work for a small model.
CAPACITY = 2048
# The pause before a restart doubles from the first to the last, as loading a model takes seconds.
FIRST_PAUSE_S, LAST_PAUSE_S = 1.0, 600.0
# A process that is silent for this long has hung. It leaves time to download a model.
HUNG_AFTER_S = 900.0
# The lowest priority: slurmctld shares this host.
NICENESS = 19

_ONE_CPU_THREAD = {
    "CUDA_VISIBLE_DEVICES": "",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class EmbeddingWorker:
    """Embeds scripts in the background. Any thread may call it; only `close` waits.

    An answer is not promised: a script is dropped if the queue is full, or if the process dies
    while it has that script. Its key may then be asked for again.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._changed = threading.Condition()  # guards all below, and is never held over I/O
        self._open_keys: set[str] = set()
        self._waiting: deque[tuple[str, str]] = deque()
        self._done: list[tuple[str, Vectors]] = []
        self._closed = False
        self._thread: threading.Thread | None = None
        self._child: _EncoderProcess | None = None

    def ask(self, key: str, script: str) -> None:
        """Queues the script, unless its key is already waiting to be embedded or collected."""
        with self._changed:
            if self._closed or key in self._open_keys or len(self._open_keys) >= CAPACITY:
                return
            self._open_keys.add(key)
            self._waiting.append((key, script))
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="embedding", daemon=True)
                self._thread.start()

    def collect(self) -> list[tuple[str, Vectors]]:
        """The vectors that have arrived since the last call."""
        with self._changed:
            done, self._done = self._done, []
            self._open_keys.difference_update(key for key, _ in done)
        return done

    def close(self) -> None:
        """Ends the process, and drops what it has not embedded."""
        with self._changed:
            self._closed = True
            self._changed.notify()
            thread, child = self._thread, self._child
        if child:
            child.kill()
        if thread:
            thread.join()

    def _run(self) -> None:
        pause_s, reported = FIRST_PAUSE_S, ""
        while self._wait_for_work():
            try:
                self._embed_next()
                pause_s, reported = FIRST_PAUSE_S, ""
            except (PredictorError, OSError) as error:
                self._discard_child()
                if not self._closed and str(error) != reported:
                    reported = str(error)
                    log.warning("no embeddings for now, will retry: %s", reported)
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, pause_s)
                pause_s = min(2 * pause_s, LAST_PAUSE_S)
        self._discard_child()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting)
            return not self._closed

    def _embed_next(self) -> None:
        child = self._child or self._start_child()
        child.check_alive()
        with self._changed:
            key, script = self._waiting.popleft()
        try:
            vector = np.array(child.exchange(script), np.float32)
        except PredictorError:
            with self._changed:  # not tried again: this script may be what killed it
                self._open_keys.remove(key)
            raise
        with self._changed:
            self._done.append((key, vector))

    def _start_child(self) -> "_EncoderProcess":
        child = _EncoderProcess(self.name)
        with self._changed:
            self._child = child
            if self._closed:
                child.kill()
        if problem := child.exchange():
            raise PredictorError(problem)
        return child

    def _discard_child(self) -> None:
        with self._changed:
            child, self._child = self._child, None
        if child:
            child.close()


class _EncoderProcess:
    """The parent's end of `embedder.py`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "predictor.encoders.embedder", name, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ONE_CPU_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the parent
        )
        os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)

    def exchange(self, script: str | None = None) -> Any:
        """Sends the script, if any, and returns the process's next answer."""
        assert self._process.stdin
        assert self._process.stdout
        watchdog = threading.Timer(HUNG_AFTER_S, self.kill)
        watchdog.start()
        try:
            if script is not None:
                self._process.stdin.write(json.dumps(script).encode() + b"\n")
                self._process.stdin.flush()
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError) as error:
            self.close()
            raise self._ended() from error
        finally:
            watchdog.cancel()

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._ended()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:  # closes the pipes, and reaps
            self.kill()

    def _ended(self) -> PredictorError:
        return PredictorError(
            f"the process of encoder {self._name!r} ended with status {self._process.returncode}"
        )
