"""Random jobs, alone, in pairs and stopped at random, beside the same operations unstaged."""

import os
import shutil
import struct
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations, count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from staging import attributes, processes, recovery
from staging.baseline import Baseline
from staging.contents import Mover
from staging.journal import Journal
from staging.plan import Directory, Plan, Role
from staging.shared_dir import SharedDir
from staging.stage import Stage
from staging.tiers import Tier
from tests.staging.trees import snapshot

pytestmark = pytest.mark.slow

NAMES = st.sampled_from(["a", "a b\n\udcff"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
KINDS = """write append update mkdir rename link symlink remove truncate chmod tag untag acl default
flush"""
OPERATION = st.tuples(
    st.sampled_from(KINDS.split()), PATHS, PATHS, st.binary(max_size=3), st.booleans()
)
OPERATIONS = st.lists(OPERATION, min_size=4, max_size=20)
many = settings(
    max_examples=int(os.environ.get("EXAMPLES", 120)),
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def no_other_processes(monkeypatch):
    """None has these files open, and searching /proc for one would take much of the time."""
    monkeypatch.setattr(processes, "own_pids", list)


def acl(uid):
    """The owner and that user may do all, and the group nothing."""
    entries = (1, 7, -1), (2, 7, uid), (4, 0, -1), (16, 7, -1), (32, 0, -1)
    return struct.pack("I", 2) + b"".join(struct.pack("HHi", *entry) for entry in entries)


def remove(path):
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def apply(top, kind, name, other, data, by_force):
    path, second = top / name, top / other
    if by_force and kind in ("write", "mkdir", "symlink", "rename", "link"):
        remove(second if kind in ("rename", "link") else path)
    with suppress(OSError):
        if kind in ("write", "mkdir"):
            path.parent.mkdir(parents=True, exist_ok=True)
        if kind in ("write", "append"):
            with path.open("wb" if kind == "write" else "ab") as file:
                file.write(data * (300 if by_force else 1))
        if kind == "update":
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), data, 70_000 if by_force else 1)
        {
            "mkdir": path.mkdir,
            "rename": lambda: path.rename(second),
            "link": lambda: os.link(path, second, follow_symlinks=False),
            "symlink": lambda: path.symlink_to(other),
            "remove": lambda: remove(path),
            "truncate": lambda: os.truncate(path, len(data) * 30_000),
            "chmod": lambda: path.chmod(0o700 + 8 * len(data)),
            "tag": lambda: os.setxattr(path, "user.tag", data),
            "untag": lambda: os.removexattr(path, attributes.ACL if by_force else "user.tag"),
            "acl": lambda: os.setxattr(path, attributes.ACL, acl(100 + len(data))),
            "default": lambda: os.setxattr(path, attributes.DEFAULT_ACL, acl(200 + len(data))),
        }.get(kind, int)()


class Site:
    def __init__(self, folder, before):
        self.plain, self.shared, self.tier = (Path(folder, n) for n in ("plain", "shared", "tier"))
        for top in (self.plain, self.shared, self.tier):
            top.mkdir()
            for operation in before if top != self.tier else []:
                apply(top, *operation)
        self.said, self._numbers = [], count()

    def stage(self, mover=None, **options):
        directories = (Directory(Role.OUT, self.shared, **options),)
        plan = Plan(directories, (self.tier,), always=True, patience_s=0, room_mb=1)
        stage = Stage(plan, f"job{next(self._numbers)}", self.said.append, mover=mover)
        stage.prepare(None)
        return stage, Path(stage.variables()["SFIT_OUT"])

    def run(self, stage, local, operations):
        """Each early flush must leave the shared side as the job has it just then."""
        for operation in operations:
            if operation[0] == "flush":
                assert stage.save_early()
                assert snapshot(self.shared) == snapshot(self.plain)
            apply(self.plain, *operation)
            apply(local, *operation)


@contextmanager
def site_with(before):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Site(folder, before)


@contextmanager
def old_files(top):
    """Holds its files open, as another program may. Yields what tells each one's later names."""

    def inodes():
        files = (path for path in top.rglob("*") if path.is_file() and not path.is_symlink())
        return {str(path.relative_to(top)): path.stat().st_ino for path in files}

    def names():
        now = inodes()
        return {old: {name for name in now if now[name] == before[old]} for old in before}

    with ExitStack() as stack:
        for name in (before := inodes()):
            stack.enter_context((top / name).open())
        yield names


@many
@given(before=OPERATIONS, during=OPERATIONS)
def test_one_job_leaves_the_same_tree(before, during):
    with site_with(before) as site:
        stage, local = site.stage()
        assert local.is_relative_to(site.tier)
        assert snapshot(local) == snapshot(site.plain)
        with old_files(site.shared) as staged, old_files(site.plain) as unstaged:
            site.run(stage, local, during)
            assert stage.finish()
            assert staged() == unstaged()
        assert (snapshot(site.shared), site.said) == (snapshot(site.plain), [])


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """From then on neither the shared names nor the baseline change, not even in our clean-up."""
    left, originals = iter(range(changes)), {}

    def until_killed(method):
        def call(*arguments):
            if next(left, None) is None:
                raise Killed
            return method(*arguments)

        return call

    names = "rename", "_rename_if_free", "_unlink", "remove_directory", "drop"
    for place in (*((SharedDir, name) for name in names), (Baseline, "write")):
        originals[place] = getattr(*place)
        setattr(*place, until_killed(originals[place]))
    try:
        with suppress(Killed):
            yield
    finally:
        for place, method in originals.items():
            setattr(*place, method)


@many
@given(before=OPERATIONS, during=OPERATIONS, changes=st.integers(0, 16))
@example(
    before=[], during=[("write", "a", "", b"1", True), ("link", "a", "b", b"", False)], changes=2
)
@example(
    before=[("write", "a/a", "", b"", False)], during=[("write", "a", "", b"", True)], changes=1
)
def test_a_job_that_is_stopped_at_any_moment_is_recovered_whole(before, during, changes):
    with site_with(before) as site:
        stage, local = site.stage()
        site.run(stage, local, during)
        with killed_after(changes):
            stage.finish()
        stage.leave()
        outcomes = recovery.recover(list(Journal.all_on(Tier(site.tier))), Mover())
        assert [outcome.unsaved for outcome in outcomes] in ([], [None])
        assert snapshot(site.shared) == snapshot(site.plain)


def end(site, stage, changes):
    """It is killed after that many changes, and then recovered. Returns whether all went well."""
    if changes is None:
        return stage.finish()
    with killed_after(changes):
        return stage.finish()
    stage.leave()
    journals = [one for one in Journal.all_on(Tier(site.tier)) if not one.is_in_use()]
    return not any(one.unsaved for one in recovery.recover(journals, Mover()))


STOPS = st.tuples(*[st.none() | st.integers(0, 8)] * 2)


@many
@given(
    before=OPERATIONS,
    turns=st.lists(st.tuples(OPERATION, st.booleans()), min_size=4, max_size=24),
    are_separate=st.booleans(),
    stops=STOPS,
)
def test_two_jobs_with_their_own_names_leave_the_same_tree(before, turns, are_separate, stops):
    """Unless they say that they write separate files, the second gets the shared directory."""

    def of_job(number, kind, name, other, *rest):
        return kind, f"{number:d}{name}", f"{number:d}{other}", *rest

    with site_with([of_job(number, *one) for number in (0, 1) for one in before]) as site:
        jobs = [site.stage(is_separate=are_separate) for _ in range(2)]
        assert (jobs[1][1] == site.shared) != are_separate
        for operation, is_second in turns:
            stage, local = jobs[is_second]
            if operation[0] == "flush":
                stage.save_early()
            for top in (site.plain, local):
                apply(top, *of_job(is_second, *operation))
        assert all(end(site, stage, at) for (stage, _), at in zip(jobs, stops, strict=True))
        assert snapshot(site.shared) == snapshot(site.plain)


def contents(top):
    return {facts[1] for facts in snapshot(top).values() if isinstance(facts[1], bytes)}


LETTERS = st.sampled_from("abc")
CLASHING = st.sampled_from(["write", "append", "remove", "rename", "tag", "flush"])
TWO_FILES = [("write", name, "", name.encode(), False) for name in "ab"]


@many
@given(
    turns=st.lists(st.tuples(CLASHING, LETTERS, LETTERS, st.booleans()), max_size=8),
    are_separate=st.booleans(),
    first_ends_first=st.booleans(),
    stops=st.just((None, None)) | STOPS,
)
def test_of_two_jobs_with_the_same_names_either_the_result_is_right_or_one_fails_and_none_is_lost(
    turns, are_separate, first_ends_first, stops
):
    """Each sees the other's changes only once they are saved.

    So here a job changes no file that it cannot see, and removes no name that it has just made.
    """
    with site_with(TWO_FILES) as site:
        jobs = [site.stage(is_separate=are_separate) for _ in range(2)]
        done, made = [], (set(), set())
        for number, (kind, name, other, job) in enumerate(turns):
            stage, local = jobs[job]
            is_writing = kind in ("write", "append")
            if kind == "flush":
                stage.save_early()
                made[job].clear()
            elif is_writing or ((local / name).exists() and name not in made[job]):
                made[job].update({other if kind == "rename" else name} - {*os.listdir(local)})
                done.append((job, operation := (kind, name, other, b"<%d>" % number, False)))
                apply(site.plain, *operation)
                apply(local, *operation)
        written = {data for _, local in jobs for data in contents(local) if b"<" in data}
        in_order = zip(jobs[:: 1 if first_ends_first else -1], stops, strict=True)
        are_sound = [end(site, stage, at) for (stage, _), at in in_order]
        if all(are_sound) and stops == (
            None,
            None,
        ):  # in some order, as changes count when they are saved
            assert snapshot(site.shared) in unstaged_results(done)
        else:
            assert contents(site.plain) & written <= contents(site.shared)


def unstaged_results(turns):
    """Of each way to interleave the two jobs' operations."""
    own = [[operation for job, operation in turns if job == number] for number in (0, 1)]
    for places in combinations(range(len(turns)), len(own[0])):
        queues = [iter(one) for one in own]
        with site_with(TWO_FILES) as site:
            for number in range(len(turns)):
                apply(site.plain, *next(queues[number not in places]))
            yield snapshot(site.plain)
