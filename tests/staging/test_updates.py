"""A file of which the job changed a part keeps the rest, whatever happens to the flush."""

import errno
import mmap
import os
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from staging import processes, recovery
from staging.contents import BLOCK_BYTES as MIB
from staging.contents import Mover
from staging.journal import Journal
from staging.listing import PAGE_BYTES as PAGE
from staging.ordering import Act
from staging.plan import Directory, Plan, Role
from staging.stage import Stage
from staging.tiers import Tier
from tests.staging.conftest import SFIT
from tests.staging.test_any_operations import Killed
from tests.staging.test_nothing_is_lost import patched
from tests.staging.test_recovery import kill
from tests.staging.trees import put, texts

OLD = random.Random(0).randbytes(2 * MIB + 100)
SCATTERED = [(0, b"header"), (5 * PAGE - 1, b"x" * PAGE), (2 * MIB, b"y")]
# A number is a truncation. A pair is a write.
JOBS = {
    "a few pages": SCATTERED,
    "and a hole at the end": [*SCATTERED, 9 * MIB, (5 * MIB, b"z")],
    "and less at the end": [*SCATTERED, MIB + 7],
    "zeros": [(MIB, bytes(MIB))],
    "every page": [(0, OLD[::-1])],
    "cut back and continued": [(0, b"header"), MIB + 7, (MIB + 7, b"x" + OLD[MIB + 8 :])],
    "emptied and almost the same": [0, (0, b"x" + OLD[1:-1] + b"x")],
}


class Job:
    """Changes `f` in its copy, and reports its truncations as the listener would."""

    def __init__(self, top, *, are_calls_held=True):
        self.tier, self.out = (Path(tempfile.mkdtemp(dir=top)) for _ in range(2))
        (shared := self.out / "f").write_bytes(OLD)
        self.shared, self.least_size = shared, len(OLD)
        plan = Plan((Directory(Role.OUT, self.out),), (self.tier,), always=True, room_mb=1)
        self.stage = Stage(plan, "job", print)
        self.stage.prepare(None)
        self.local = Path(self.stage.variables()["SFIT_OUT"], "f")
        self._baseline = self.stage._all[0].saving.baseline if are_calls_held else None
        if self._baseline:
            self._baseline.expect_truncations()

    def change(self, calls):
        with self.local.open("r+b", buffering=0) as file:
            for call in calls:
                if isinstance(call, int):
                    self.least_size = min(call, self.least_size)
                    if self._baseline:
                        self._baseline.note_truncation(self.local.stat().st_ino, call)
                    file.truncate(call)
                else:
                    os.pwrite(file.fileno(), call[1], call[0])
        return self.local.read_bytes()

    def recover(self):
        self.stage.leave()
        return [
            one.unsaved for one in recovery.recover([*Journal.all_on(Tier(self.tier))], Mover())
        ]

    @contextmanager
    def watched(self, stops=lambda calls, at: None):
        """Yields the shared file's truncations and writes. A write that stops ends after a page."""
        calls, whole = [], {name: getattr(os, name) for name in ("write", "pwrite", "ftruncate")}

        def watch(name):
            def call(file, what, *at):
                if os.path.samestat(os.fstat(file), self.shared.stat()):
                    is_write = name != "ftruncate"
                    start = (at or [os.lseek(file, 0, os.SEEK_CUR)])[0]
                    if error := stops(calls, start):
                        if is_write and error is Killed:
                            whole[name](file, what[: PAGE - start % PAGE], *at)
                        if is_write or error is Killed:
                            raise error
                    calls.append((start, len(what)) if is_write else what)
                return whole[name](file, what, *at)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in whole:
                patch.setattr(os, name, watch(name))
            yield calls


@pytest.fixture(autouse=True)
def no_other_processes(monkeypatch):
    monkeypatch.setattr(processes, "own_pids", list)


@pytest.mark.parametrize("are_calls_held", [True, False])
@pytest.mark.parametrize("is_early", [True, False])
def test_only_the_pages_that_differ_are_written_and_the_first_goes_last(
    ram, is_early, are_calls_held
):
    job = Job(ram, are_calls_held=are_calls_held)
    new = job.change(SCATTERED)
    with job.watched() as calls:
        assert job.stage.save_early() if is_early else job.stage.finish()
    assert calls == [(4 * PAGE, 2 * PAGE), (2 * MIB, 100), (0, PAGE)]
    assert job.shared.read_bytes() == new


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_early"),
    [(name, False) for name in JOBS] + [("a few pages", True), ("cut back and continued", True)],
)
def test_a_killed_flush_leaves_what_the_job_could_have_left_and_is_recovered(ram, name, is_early):
    for kill_at in range(9):
        job = Job(ram)
        new = job.change(JOBS[name])
        with job.watched(lambda calls, _, n=kill_at: len(calls) >= n and Killed):
            assert job.stage.save_early() if is_early else job.stage.finish()
            assert (job.shared.read_bytes(), kill_at > 0) == (new, True)
            return
        left, kept = job.shared.read_bytes(), job.least_size
        assert len(left) >= kept
        for at in range(0, kept, PAGE):
            page = slice(at, min(at + PAGE, kept))
            assert left[page] in (OLD[page], new[page])
        assert left == OLD or kept == len(new) or new[kept:].startswith(left[kept:])
        if is_early:  # the job ran on for a moment
            new = job.change([(1, b"later"), (MIB - 1, b"later")])
        assert job.recover() == [None]
        assert (os.listdir(job.out), job.shared.read_bytes()) == (["f"], new)
    pytest.fail("the flush never ended")


@pytest.mark.parametrize("at", [0, 5 * PAGE, MIB])
def test_what_someone_else_wrote_after_the_kill_is_kept(ram, at):
    job = Job(ram)
    new = job.change(SCATTERED)
    with job.watched(lambda *_: Killed):
        job.stage.finish()
    with job.shared.open("r+b") as file:
        os.pwrite(file.fileno(), b"theirs", at)
    theirs = job.shared.read_bytes()
    assert "someone else" in job.recover()[0]
    assert [path.read_bytes() for path in sorted(job.out.iterdir())] == [theirs, new]


def test_a_file_that_cannot_grow_stays_as_it_was(ram):
    job = Job(ram)
    new = job.change([*SCATTERED, (len(OLD), b"z" * 2 * MIB)])
    with job.watched(lambda _, at: at >= 3 * MIB and OSError(errno.EDQUOT, "over quota")):
        assert not job.stage.finish()
    assert job.shared.read_bytes() == OLD
    assert (job.recover(), job.shared.read_bytes()) == ([None], new)


def test_a_write_that_fails_halfway_is_no_conflict_with_the_jobs_next_version(ram):
    job = Job(ram)
    job.change(SCATTERED)
    with job.watched(lambda calls, _: calls and OSError(errno.EIO, "I/O error")):
        assert not job.stage.save_early()
    assert len(job.shared.read_bytes()) == len(OLD)
    new = job.change([(5 * PAGE, b"later")])
    assert job.stage.finish()
    assert (os.listdir(job.out), job.shared.read_bytes()) == (["f"], new)


def test_a_truncation_counts_for_one_flush_only(ram):
    job = Job(ram)
    job.change(JOBS["emptied and almost the same"])
    assert job.stage.save_early()
    for at in (PAGE, MIB):
        new = job.change([(at, b"later")])
        with job.watched() as calls:
            assert job.stage.save_early()
        assert (calls, job.shared.read_bytes()) == ([(at, PAGE)], new)


def test_a_write_reaches_a_hard_link_that_was_saved_as_a_copy(ram, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "not between folders")

    for module in ("file_saver", "file_updater"):
        monkeypatch.setattr(f"staging.{module}.link", refuse)
    job = Job(ram)
    os.link(job.local, job.local.with_name("g"))
    assert job.stage.save_early()
    new = job.change(SCATTERED)
    assert job.stage.finish()
    assert [path.read_bytes() == new for path in job.out.iterdir()] == [True, True]


@pytest.mark.parametrize("flushes_meanwhile", [0, 2])
def test_a_marker_is_not_saved_without_what_a_closed_mapping_wrote(
    ram, monkeypatch, flushes_meanwhile
):
    """In RAM, a write to a page that was read first changes none of the file's times."""
    job, mapped = Job(ram), set()
    monkeypatch.setattr(processes, "inodes_mapped_for_writing", mapped.copy)
    job.stage._call_order.note(Act.CHANGES.on("f", job.local.parent.stat().st_ino))
    with job.local.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        mapped.add(job.local.stat().st_ino)
        for _ in range(flushes_meanwhile):
            assert job.stage.save_early()
        memory[0] ^= 1
    mapped.clear()
    job.local.with_name("done").touch()
    assert job.stage.save_early()
    assert (job.out / "done").exists()
    assert job.shared.read_bytes()[0] == OLD[0] ^ 1


@pytest.mark.slow
def test_nor_without_what_a_short_mapping_wrote_to_a_file_that_stays_open(site):
    (site.out / "f").write_bytes(bytes(10))
    program = """import mmap, os
file = open("out/f", "r+b"); open("out/data", "w").write("x"); os.mkdir("begun")
with mmap.mmap(file.fileno(), 0) as memory:
    memory[0] ^= 1
os.mkdir("out/new"); os.mkdir("done"); print("paused", flush=True); input()"""
    job = site.start(f"{sys.executable} -ISc '{program}'").until_paused()
    assert (site.out / "f").read_bytes()[0] == 1
    job.finish()


def test_if_no_calls_are_held_a_file_with_no_old_page_left_is_taken_for_emptied(ram):
    job = Job(ram, are_calls_held=False)
    new = job.change(JOBS["every page"])
    with job.watched() as calls:
        assert job.stage.finish()
    assert (calls[0], job.shared.read_bytes(), [*texts(job.out)]) == (0, new, ["f"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("cat ../new >f", 0),
        (f"{sys.executable} -ISc 'import os; os.truncate(\"f\", 9000)'; cat ../new 1<>f", 9000),
        ("truncate -s 9000 f; cat ../new 1<>f", 9000),
        ("cat ../other 1<>f", len(OLD)),
        ("! dd of=f conv=excl </dev/null; cat ../new 1<>f", len(OLD)),
    ],
)
def test_a_recovery_knows_how_short_the_killed_job_had_cut_a_file(site, script, kept):
    put(site.shared, {"out/f": OLD, "new": b"x" + OLD[1:-1] + b"x", "other": OLD[::-1]})
    # Opening /dev/full waits for an answer from the `Stage`, which has then heard all else.
    job = site.start(f"cd out; {script}; : >/dev/full; pause").until_paused()
    kill(site, job)
    (journal,) = site.journals
    new = (journal / "data/f").read_bytes()
    dies = """import os; from staging import contents
contents._write = contents.Mover.append = lambda *_: os.kill(os.getpid(), 9)"""
    subprocess.run([*patched(dies), SFIT, "stage", "recover"])
    assert (site.out / "f").read_bytes() == OLD[:kept]
    assert site.stage("recover").stderr == ""
    assert (site.out / "f").read_bytes() == new
