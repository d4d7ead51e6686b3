import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from predictor.encoders import EmbeddingWorker, embedding_worker, load_encoder

pytestmark = pytest.mark.slow

# Only a failing test waits this long.
GIVE_UP_S = 120
NICENESS = embedding_worker.NICENESS


@pytest.fixture(autouse=True)
def _at_our_own_priority(monkeypatch):
    """At the lowest, the process can take minutes to start on a busy machine."""
    monkeypatch.setattr(embedding_worker, "NICENESS", os.nice(0))


@pytest.fixture
def started(monkeypatch):
    """The processes that are started during the test."""
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return processes


@pytest.fixture
def worker(started, monkeypatch):
    monkeypatch.setattr("predictor.encoders.embedding_worker.CAPACITY", 100)
    with closing(EmbeddingWorker("hashed")) as worker:
        yield worker


def wait_for(condition):
    deadline = time.monotonic() + GIVE_UP_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def collect(worker, count):
    done = []
    wait_for(lambda: done.extend(worker.collect()) or len(done) >= count)
    return done


def keys(worker, count):
    return [key for key, _ in collect(worker, count)]


def warm_up(worker):
    worker.ask("warm", "true")
    collect(worker, 1)


def test_vectors_are_those_of_the_encoder(worker):
    scripts = ["bwa mem\nref.fa", "", "\0\udcff🙂", "sort big.tsv " * 20_000]
    for script in scripts:
        worker.ask(script, script)
    done = collect(worker, len(scripts))
    assert [key for key, _ in done] == scripts
    assert b"".join(row for _, row in done) == load_encoder("hashed").encode(scripts).tobytes()


def test_the_process_starts_on_demand_is_niced_and_ends_on_close(worker, started, monkeypatch):
    monkeypatch.setattr(embedding_worker, "NICENESS", NICENESS)
    assert (worker.collect(), started) == ([], [])
    worker.ask("first", "true")
    wait_for(lambda: worker._child)
    assert os.getpriority(os.PRIO_PROCESS, started[0].pid) == 19
    worker.close()
    worker.ask("late", "true")
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def test_duplicates_and_overflow_are_dropped_while_the_process_is_stuck(worker, started):
    warm_up(worker)
    started[0].send_signal(signal.SIGSTOP)
    for i in range(1000):
        worker.ask(str(i // 2), "x" * 100_000)
    assert worker.collect() == []
    started[0].send_signal(signal.SIGCONT)
    assert keys(worker, 100) == [str(i) for i in range(100)]
    worker.ask("0", "again")
    assert keys(worker, 1) == ["0"]


def test_many_threads_get_one_answer_a_key(worker):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: worker.ask(str(i % 50), "true"), range(400)))
    assert sorted(map(int, keys(worker, 50))) == list(range(50))


def test_a_dead_process_is_replaced(worker, started, caplog):
    warm_up(worker)
    started[0].kill()
    started[0].wait()
    worker.ask("next", "true")
    assert keys(worker, 1) == ["next"]
    [line] = caplog.messages
    assert "ended with status -9" in line


def test_a_hung_process_is_replaced_and_its_script_dropped(worker, started, monkeypatch):
    warm_up(worker)
    started[0].send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("predictor.encoders.embedding_worker.HUNG_AFTER_S", 0.1)
        worker.ask("hangs", "true")
        wait_for(lambda: started[0].returncode)
    worker.ask("next", "true")
    assert keys(worker, 1) == ["next"]


def test_a_model_that_will_not_load_is_retried_and_logged_once(
    started, caplog, monkeypatch, tmp_path
):
    (tmp_path / "transformers.py").write_text("raise ImportError")  # fails without a slow import
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("predictor.encoders.embedding_worker.FIRST_PAUSE_S", 0.01)
    with closing(EmbeddingWorker("/no/such/model")) as worker:
        worker.ask("key", "true")
        wait_for(lambda: len(started) >= 3)
        assert worker.collect() == []
    [line] = caplog.messages
    assert "/no/such/model" in line


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_the_process_ends_when_its_parent_is_killed():
    # The test's own end of the pipe keeps the input open, as a forked sibling would.
    program = """if True:
        import os, time
        from predictor.encoders import EmbeddingWorker, embedding_worker
        embedding_worker.NICENESS = os.nice(0)
        worker = EmbeddingWorker("hashed")
        worker.ask("key", "true")
        while not worker.collect():
            time.sleep(0.01)
        print(worker._child._process.pid, flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        child = int(parent.stdout.readline())
        with open(f"/proc/{child}/fd/0", "wb"):
            assert is_running(child)
            parent.kill()
            wait_for(lambda: not is_running(child))
