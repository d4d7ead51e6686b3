import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from benchmarks import slowfs
from staging import lease, recovery
from staging.background import FEW_FILES
from staging.contents import Mover
from staging.journal import Journal
from staging.tiers import Tier
from tests.staging.conftest import AS_USER, SFIT, Job
from tests.staging.test_nothing_is_lost import EARLY, patched
from tests.staging.trees import put, texts, until

pytestmark = pytest.mark.slow

OLD = {f"{d}/{n}": f"old {d} {n} " * 2000 for d in "abc" for n in range(12)}
SCRIPT = """cd out; for n in {0..11}; do sed -i s/old/new/g a/$n; done; mv b moved; cp -r c copied
rm c/0; pause"""
NEW = {f"a/{n}": OLD[f"a/{n}"].replace("old", "new") for n in range(12)}
NEW |= {
    f"{new}/{n}": OLD[f"{old}/{n}"]
    for old, new in (("b", "moved"), ("c", "copied"))
    for n in range(12)
}
NEW |= {f"c/{n}": OLD[f"c/{n}"] for n in range(1, 12)}
KILLS = int(os.environ.get("KILLS", 8))


def until_trips(site, job, more):
    """A point in the work that does not depend on how fast this machine is."""
    goal = slowfs.counts(site.shared)["trips"] + more
    while job.poll() is None and slowfs.counts(site.shared)["trips"] < goal:
        time.sleep(0.003)


def kill(site, job):
    if job.poll() is None:
        job.kill_all()
    until(lambda: "running" not in site.stage("status").stdout)


@pytest.mark.parametrize("seed", range(KILLS))
def test_kill_9_during_the_flush(slow_site, seed):
    put(out := slow_site.backing / "out", OLD)
    slowfs.control(slow_site.shared, "latency_us", 3000)
    job = slow_site.start(SCRIPT).until_paused().resume()
    until(
        lambda: (
            any((journal / "ended").exists() for journal in slow_site.journals) or job.poll() == 0
        )
    )
    until_trips(slow_site, job, random.Random(seed).randrange(400))
    kill(slow_site, job)
    for name, text in texts(out).items():
        assert ".sfit-tmp-" in name or text in (OLD.get(name), NEW.get(name))
    assert all((out / name).exists() for name in OLD.keys() & NEW.keys())
    assert slow_site.stage("recover").stderr == ""
    assert (texts(out), slow_site.journals) == (NEW, [])


@pytest.mark.parametrize("seed", range(KILLS // 2))
@pytest.mark.parametrize("role", ["in", "out"])
def test_kill_9_during_stage_in(slow_site, role, seed):
    put(out := slow_site.backing / "out", OLD)
    slowfs.control(slow_site.shared, "latency_us", 10_000)
    job = slow_site.start("pause", f"--{role}=out")
    until_trips(slow_site, job, random.Random(seed).randrange(10, 140))
    kill(slow_site, job)
    slow_site.stage("recover")
    assert (texts(out), slow_site.journals) == (OLD, [])
    slow_site.run(f"diff -rx {lease.NAME} out {out}", f"--{role}=out")


@pytest.fixture
def in_the_foreground():
    """A shell has its background jobs, and so their children, ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_a_flush_and_a_recovery_in_good_order(slow_site, tmp_path, in_the_foreground):
    """A large file has threads of its own, which must have ended before it is closed."""
    out, large = slow_site.backing / "out", random.Random(0).randbytes(30 << 20)
    (tmp_path / "large").write_bytes(large)
    small = range(FEW_FILES + 1)  # with fewer, the large one could be saved while the job runs
    script = f"for n in {{0..{FEW_FILES}}}; do printf $n >out/$n; done\n"
    # With a hole at its end, it is not copied while it is written.
    script += f"truncate -s 31M out/large; cat {tmp_path}/large 1<>out/large"
    slowfs.control(slow_site.shared, "bw_mb", 2)
    job = slow_site.start(f"pause; {script}", "--out=out", "--flush-every=1000").until_paused()

    def is_saving_it():
        with suppress(FileNotFoundError):
            return any(one.stat().st_size > 100 for one in out.glob(".sfit-tmp-*"))

    def interrupt(saver):
        until(is_saving_it)
        saver.send_signal(signal.SIGINT)
        assert "cancelled. It is all in" in saver.finish(status=74).complaints
        assert not any(".sfit-tmp-" in name for name in os.listdir(out))

    interrupt(job.resume())
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    interrupt(Job([*AS_USER, SFIT, "stage", "recover"], text=True, **pipes))
    slowfs.control(slow_site.shared, "bw_mb", 1000)
    slow_site.stage("recover")
    assert (out / "large").read_bytes() == large + bytes(1 << 20)
    (out / "large").unlink()
    assert texts(out) == {str(n): str(n) for n in small}


@pytest.mark.parametrize("stop", ["os.kill(os.getpid(), 9)", "raise StagingError('cancelled')"])
def test_a_rewrite_that_stops_halfway_is_no_conflict_with_the_jobs_next_version(site, stop):
    stops_once = f"""import os; from staging.contents import Mover, StagingError
from staging.baseline import Baseline
Baseline.least_size = lambda *_: 0  # as after `>`, but no flush can find the file empty
def rewrite(mover, source, entry, target, whole=Mover.rewrite):
    Mover.rewrite = whole
    whole(mover, source, entry._replace(size=1000), target)
    while not os.path.exists("{site.tier}/is_newer"): pass
    {stop}
Mover.rewrite = rewrite"""
    put(site.out, {"state": "old\n" * 25_000})
    script = f"cat a 1<>out/state; pause; cat b 1<>out/state; touch {site.tier}/is_newer; pause"
    put(site.shared, {"a": "a" * 100_000, "b": "b" * 100_000})
    job = site.start(script, *EARLY, prefix=patched(stops_once)).until_paused()
    until(lambda: (site.out / "state").stat().st_size == 1000)
    job.resume().until_paused().communicate("\n")
    kill(site, job)
    assert site.stage("recover").stderr == ""
    assert texts(site.out) == {"state": "b" * 100_000}


@pytest.mark.parametrize("theirs", ["", "OLD\n"])
def test_an_append_that_is_killed_is_told_from_a_change_by_someone_else(site, theirs):
    dies = f"""import os; from staging.contents import Mover
def append(mover, source, start, end, target, whole=Mover.append):
    whole(mover, source, start, start + 2, target)
    while not os.path.exists("{site.tier}/is_newer"): os.sched_yield()
    os.kill(os.getpid(), 9)
Mover.append = append"""
    put(site.out, {"log": "old\n"})
    script = f"echo more >>out/log; pause; echo next >out/log; touch {site.tier}/is_newer; pause"
    job = site.start(script, *EARLY, prefix=patched(dies)).until_paused()
    until(lambda: texts(site.out) == {"log": "old\nmo"})
    job.resume().until_paused().communicate("\n")
    kill(site, job)
    with (site.out / "log").open("r+") as log:
        log.write(theirs)
    site.stage("recover", status=74 if theirs else 0)
    assert sorted(texts(site.out).values()) == ["OLD\nmo"] * bool(theirs) + ["next\n"]


@pytest.mark.parametrize("is_early", [False, True])
def test_a_kill_before_a_small_file_is_cut_to_its_new_size_is_no_conflict(site, is_early):
    dies = patched("import os; os.ftruncate = lambda *_: os.kill(os.getpid(), 9)")
    put(site.out, {"f": "old\n" * 9})
    # With `>`, a flush could find the file empty.
    script = f"echo new 1<>out/f; truncate -s 4 out/f; {'pause' * is_early}"
    job = site.start(script, *EARLY * is_early, prefix=dies)
    until(lambda: job.poll() is not None)
    job.communicate("\n")
    kill(site, job)
    assert texts(site.out) == {"f": "new\n" + "old\n" * 8}
    assert site.stage("recover").stderr == ""
    assert texts(site.out) == {"f": "new\n"}


def test_recovery_removes_a_lease_that_was_half_released(site):
    kill(site, site.start("pause").until_paused())
    (holder,) = (site.out / lease.NAME).iterdir()
    holder.rmdir()
    site.stage("recover")
    assert os.listdir(site.out) == []


def test_recovery_outwaits_a_brief_lock(site, monkeypatch):
    command = site.command("printf 1 >out/new; kill -9 $PPID", prefix=[])
    subprocess.run(command, cwd=site.shared, capture_output=True, timeout=120)
    (held,), (same,) = (Journal.all_on(Tier(site.tier)) for _ in range(2))
    until(lambda: recovery.status(held) is recovery.Status.UNSAVED)
    assert held.lock()
    assert recovery.recover([same], Mover()) == []
    try_lock = same.lock
    monkeypatch.setattr(same, "lock", lambda: try_lock() or held.unlock())  # free after one failure
    assert recovery.recover([same], Mover(), patience_s=60)
    assert texts(site.out) == {"new": "1"}


@pytest.mark.parametrize("days", [0, 2])
def test_a_killed_jobs_deletions_are_believed_until_a_clean_up_may_have_come(site, days):
    put(site.out, {"changed": "0", "missing": "0"})
    kill(site, site.start("cd out; printf 1 | tee changed >new; rm missing; pause").until_paused())
    (row,) = json.loads(site.stage("status", "--json").stdout)
    assert (row["status"], row["path"]) == ("unsaved", str(site.out))
    os.utime(site.journals[0] / "alive", (time.time() - days * 86_400,) * 2)
    assert ("kept 1 that the copy no longer had" in site.stage("recover").stderr) == bool(days)
    assert texts(site.out) == {"changed": "1", "new": "1"} | ({"missing": "0"} if days else {})
    assert not (site.out / lease.NAME).exists()


def test_a_job_that_outlives_its_supervisor_is_left_alone(site):
    job = site.start("pause; echo late >out/late").until_paused()
    job.kill()
    job.wait()
    assert "still running" in site.stage("recover").stderr
    job.finish(status=-9)
    kill(site, job)
    site.stage("recover")
    assert texts(site.out) == {"late": "late\n"}


def edit_header(site, **changes):
    path = site.journals[0] / "header.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_after_a_power_cut_a_copy_that_may_be_damaged_overwrites_nothing(site):
    put(site.out, {"input": "whole"})
    kill(site, site.start("printf 1 >out/new; pause").until_paused())
    edit_header(site, boot="an earlier one")
    (site.journals[0] / "data/input").write_text("")
    site.stage("recover")
    (aside,) = site.out.glob(".sfit-aside-*")
    assert texts(aside) == {"input": "", "new": "1"}
    assert {path.name for path in site.out.iterdir()} == {"input", aside.name}
    assert (site.out / "input").read_text() == "whole"


def test_after_a_reboot_a_failed_flush_is_completed(slow_site):
    put(out := slow_site.backing / "out", OLD)
    job = slow_site.start(SCRIPT).until_paused()
    slowfs.control(slow_site.shared, "write_errno", 5)
    job.finish(status=74)
    slowfs.control(slow_site.shared, "write_errno", 0)
    edit_header(slow_site, boot="an earlier one")
    slow_site.stage("recover")
    assert texts(out) == NEW


def test_a_journal_of_a_newer_release_is_left_as_it_is(site):
    kill(site, site.start("printf 1 >out/new; pause").until_paused())
    edit_header(site, format=99)
    assert "needs a newer slurmfit" in site.stage("recover", status=74).stderr
    site.run("true")
    assert (site.journals[0] / "data/new").read_text() == "1"
