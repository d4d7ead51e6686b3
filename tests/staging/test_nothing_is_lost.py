"""The eight ways in which Sea loses data, the traps of a bind mount, and other writers."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from benchmarks import slowfs
from staging.calls.needs import SHARES_NOW
from staging.journal import Mark
from tests.staging.conftest import AS_USER
from tests.staging.trees import put, snapshot, texts, until

pytestmark = pytest.mark.slow

BIG = os.urandom(1 << 20) * 24
EARLY = ("--out=out", "--flush-every=0.1")


def patched(code):
    """A prefix that runs `code` in sfit's process before it starts."""
    run_sfit = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
    return [*AS_USER, sys.executable, "-c", f"{code}\n{run_sfit}"]


def test_a_job_that_ends_before_its_prefetch_leaves_the_input_whole(slow_site):
    put(slow_site.backing, {"in/big": BIG})
    slowfs.control(slow_site.shared, "bw_mb", 1)
    script = f"until find {slow_site.tier} -name big | grep -q .; do sleep 0.05; done"
    assert slow_site.run(script, "--in=in", "--prefetch").stderr == ""
    assert (slow_site.backing / "in/big").read_bytes() == BIG
    assert list(slow_site.tier.rglob("big")) == []


def test_a_file_that_is_being_prefetched_reads_whole(slow_site):
    put(slow_site.backing, {"in/big": BIG, "reference": BIG})
    slowfs.control(slow_site.shared, "bw_mb", 1)
    same = f"cmp in/big {slow_site.backing}/reference"
    swapped = "until [ $(stat -fc %T in) = tmpfs ]; do sleep 0.1; done"
    script = f"[ $(stat -fc %T in) != tmpfs ]; pause; {same}; {swapped}; {same}"
    job = slow_site.start(script, "--in=in", "--prefetch").until_paused()
    slowfs.control(slow_site.shared, "bw_mb", 30)
    job.finish()


def test_a_quota_error_fails_the_job_and_says_where_the_data_is(slow_site):
    put(slow_site.backing, {"out/result": "old", "out/renamed": "r"})
    job = slow_site.start("cd out; seq 1000 >result; mv renamed moved; pause").until_paused()
    slowfs.control(slow_site.shared, "write_errno", errno.EDQUOT)
    (journal,) = slow_site.journals
    job.finish(status=74)
    assert "Disk quota exceeded" in job.complaints
    assert f"{journal}/data" in job.complaints
    assert texts(slow_site.backing / "out") == {"result": "old", "renamed": "r"}
    slow_site.stage("recover", status=74)
    slowfs.control(slow_site.shared, "write_errno", 0)
    assert slow_site.stage("status").stdout.startswith("unsaved")
    slow_site.stage("recover")
    numbers = "".join(f"{n}\n" for n in range(1, 1001))
    assert texts(slow_site.backing / "out") == {"result": numbers, "moved": "r"}
    assert slow_site.journals == []


@pytest.mark.parametrize("then", ["head -c 1500k b 1<>$f", "head -c 17000k a >$f", "rm $f"])
def test_a_large_file_is_copied_while_it_is_written_and_only_once(slow_site, then):
    """The job changes the file just as each early flush has read it."""
    interrupting = """import os; from staging import file_saver
def check(source, entry, _):
    while not os.path.exists("changed"):
        os.path.exists("read") or open("read", "w").close()
    return True
file_saver.has_changed = check"""
    put(top := slow_site.backing, {"a": BIG, "b": BIG[::-1], "expected/f": BIG})
    subprocess.run(f"f=expected/f; {then}", shell=True, cwd=top, check=True)
    script = f"""cd {top}; mkdir $OLDPWD/out/d; f=$OLDPWD/out/d/f; cp a $f.part; mv $f.part $f
until [ -e read ]; do sleep 0.02; done; {then}; touch changed"""
    slow_site.run(script, *EARLY, "--skip=*.part", prefix=patched(interrupting))
    assert snapshot(top / "out/d") == snapshot(top / "expected")
    assert os.listdir(top / "out") == ["d"]
    assert slowfs.counts(slow_site.shared)["written"] < 1.5 * len(BIG)


def test_a_growing_log_is_followed_from_outside(site):
    script = "exec 3>out/log; echo 1 >&3; pause; echo 2 >&3; pause; echo 3 >&3"
    job = site.start(script, *EARLY).until_paused()
    until(lambda: texts(site.out) == {"log": "1\n"})
    with (site.out / "log").open() as follower:
        assert follower.read() == "1\n"
        job.resume().until_paused()
        until(lambda: (site.out / "log").read_text() == "1\n2\n")
        assert job.finish().complaints == ""
        assert follower.read() == "2\n3\n"


def test_a_log_is_followed_while_the_job_never_rests(site):
    script = """echo paused; for ((n = 0; ; n++)); do echo $n >>out/a; echo $n >>out/b
[ ! -e enough ] || break; sleep 0.001; done"""
    job = site.start(script, *EARLY).until_paused()
    until(lambda: len(texts(site.out).get("b", "")) > 200)
    (site.shared / "enough").touch()
    assert job.finish().complaints == ""
    rows = texts(site.out)["a"].split()
    assert rows == texts(site.out)["b"].split() == list(map(str, range(len(rows))))


def test_no_marker_is_ever_seen_before_its_row(slow_site):
    out = slow_site.backing / "out"
    script = """exec 3>>out/rows; for n in {1..40}; do echo $n >&3; touch out/$n.done
[ $n != 30 ] || pause; sleep 0.03; done"""  # paced, so that flushes come between its writes
    job, seen = slow_site.start(script, *EARLY), set()

    def look():
        markers = {path.stem for path in out.glob("*.done")}
        assert markers <= set((out / "rows").read_text().split() if markers else ())
        seen.add(len(markers))
        return markers

    until(look, every_s=0.003)
    job.resume()
    until(lambda: look() and job.poll() is not None, every_s=0.003)
    job.finish()
    assert seen - {0, 40}
    assert len(list(out.glob("*.done"))) == 40


def test_a_lock_that_was_saved_early_goes_when_the_job_removes_it(site):
    put(site.out, {"todo/item": "i"})
    script = "cd out; touch lock; pause; mv todo done; rm lock; pause"
    job = site.start(script, *EARLY).until_paused()
    until((site.out / "lock").exists)
    job.resume().until_paused()
    until(lambda: texts(site.out) == {"done/item": "i"})
    job.finish()


def test_a_file_that_was_saved_early_and_then_deleted_frees_its_quota(site):
    job = site.start("echo 1 >out/passing; pause; rm out/passing; pause", *EARLY).until_paused()
    until((site.out / "passing").exists)
    job.resume().until_paused()
    until(lambda: not (site.out / "passing").exists())
    job.finish()


def test_a_skipped_file_stays_for_as_long_as_the_job_runs(site):
    script = """cd out; mkdir -p d/tmp; echo 1 >d/tmp/x; echo 2 >y.part; touch d/sum; pause
cat d/tmp/x y.part >d/sum"""
    job = site.start(script, *EARLY, "--skip=tmp", "--skip=*.part").until_paused()
    until((site.out / "d/sum").exists)
    job.finish()
    assert texts(site.out) == {"d/sum": "1\n2\n"}


@pytest.mark.parametrize(("ending", "status"), [("exit 3", 3), ("kill -9 $$", 137)])
def test_a_job_that_fails_is_saved_and_keeps_its_status(site, ending, status):
    site.run(f"echo partial >out/result; {ending}", status=status)
    assert texts(site.out) == {"result": "partial\n"}


def test_a_process_that_outlives_the_command_is_waited_for(site):
    """It writes after a flush that began when the command had ended."""
    script = """(while kill -0 $$; do sleep 0.02; done; touch out/late; pause; echo late >out/late
) <&0 2>/dev/null &"""
    job = site.start(script, *EARLY).until_paused()
    until((site.out / "late").exists)
    job.finish()
    assert texts(site.out) == {"late": "late\n"}


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once(site, send):
    """The supervisor forwards signals in order, so a second SIGTERM would precede SIGRTMIN."""
    counter = """import signal
signal.pthread_sigmask(signal.SIG_BLOCK, both := {signal.SIGTERM, signal.SIGRTMIN})
with open("out/log", "w") as log:
    print("paused", flush=True)
    while signal.sigwait(both) == signal.SIGTERM: log.write("x")"""
    job = site.start(f"exec {sys.executable} -c '{counter}'").until_paused()
    send(job.pid, signal.SIGTERM)
    os.kill(job.pid, signal.SIGRTMIN)
    job.finish()
    assert texts(site.out) == {"log": "x"}


def test_pkill_cat_does_not_swallow_a_later_signal(site):
    script = """trap 'echo warned >out/log' TERM; pkill -P $PPID cat || :; kill $PPID
for _ in {1..300}; do [ -e out/log ] || sleep 0.1; done"""
    site.run(script)
    assert texts(site.out) == {"log": "warned\n"}


def test_stdout_inside_a_staged_directory_keeps_every_line(site):
    script = "echo one; cat out/logs/job.out >out/seen; echo two >>out/logs/job.out; echo three"
    put(site.out, {"logs/job.out": "zero\n"})
    with (site.out / "logs/job.out").open("a") as log:
        site.run(script, *EARLY, stdout=log)
    assert texts(site.out) == {"logs/job.out": "zero\none\ntwo\nthree\n", "seen": "zero\none\n"}


def test_a_directory_that_another_node_moves_away_is_still_saved(site):
    job = site.start("cd out; echo 1 >before; pause; echo 2 >after").until_paused()
    site.out.rename(site.shared / "moved")
    assert "moved or deleted" in job.finish().complaints
    assert texts(site.out) == {"before": "1\n", "after": "2\n"}


def test_a_file_can_be_moved_out_of_a_staged_directory(site):
    put(site.out, {"f": "1"})
    site.run("mv out/f elsewhere")
    assert texts(site.shared) == {"elsewhere": "1"}


def test_what_someone_else_changed_is_kept_too(slow_site):
    """They write behind the mount's cache, as another node would."""
    out = slow_site.backing / "out"
    put(out, dict.fromkeys(["both", "deleted", "theirs", "gone", "d/f"], "0"))
    script = "cd out; for f in both new gone d/f; do printf A >$f; done; rm deleted; pause"
    job = slow_site.start(script).until_paused()
    subprocess.run(["rm", "-r", out / "gone", out / "d"], check=True)
    put(out, dict.fromkeys(["both", "deleted", "theirs", "new", "d"], "B"))
    assert "the job's versions are in both.sfit-" in job.finish(status=74).complaints
    assert "another changed: deleted, gone" in job.complaints
    label = next(out.glob("both.sfit-*")).name.removeprefix("both")
    ours = dict.fromkeys([f"both{label}", f"new{label}", f"d{label}/f", "gone"], "A")
    assert texts(out) == ours | dict.fromkeys(["both", "deleted", "theirs", "new", "d"], "B")


def test_jobs_that_wrongly_say_that_they_write_separate_files_lose_no_version(slow_site):
    put(slow_site.backing, {"out/count": "0"})
    slowfs.control(slow_site.shared, "latency_us", 20_000)
    jobs = [
        slow_site.start(f"printf {n} >out/count; pause", "--out=out", "--separate") for n in "1123"
    ]
    for job in [job.until_paused() for job in jobs]:
        job.resume()
    assert sorted(job.wait() for job in jobs) == [0, 74, 74, 74]
    assert sorted(texts(slow_site.backing / "out").values()) == list("1123")


@pytest.mark.parametrize("then", ["true", f"rmdir {SHARES_NOW} || true"])
def test_a_file_that_fills_the_tier_fails_the_job_and_replaces_nothing(site, small_tier, then):
    site.tier = small_tier
    put(site.out, {"result": "good", "input": "i"})
    # The tier is not polled, so an early flush must notice by itself. None is due before then.
    flush_when_full = patched(f"""import os; from staging import background
from staging import tier_watch; tier_watch.WATCH_EVERY_S = 1000
background._has_finished_large_files = lambda *_: not os.statvfs("{small_tier}").f_bavail""")
    script = f"""exec 3>out/result; flock 3; head -c 30M /dev/zero >&3 || {then}
until [ -e {small_tier}/*/runs/*/{Mark.FILLED} ]; do sleep 0.05; done
rm out/input; ln -s . out/done"""
    done = site.run(script, status=74, prefix=flush_when_full)
    assert "was full" in done.stderr
    (aside,) = site.out.glob(".sfit-aside-*")
    assert {path.name for path in site.out.iterdir()} == {"result", "input", aside.name}
    assert (site.out / "result").read_text() == "good"
    assert ((aside / "result").stat().st_size >> 20, (aside / "done").exists()) == (19, True)


@pytest.mark.parametrize("meanwhile", [":", "echo 2 >out/more"])
def test_a_tier_that_someone_else_fills_does_not_fail_the_job(
    site, small_tier, tmp_path, meanwhile
):
    (looks := tmp_path / "looks").touch()
    counting = f"""import os; from staging.tiers import Tier
is_full, looks = Tier.is_full, os.open({str(looks)!r}, os.O_WRONLY)
Tier.is_full = lambda tier: (is_full(tier), os.write(looks, b"."))[0]"""

    def until_the_tier_is_checked():
        """Twice, as one check may have begun already. None comes once the copy has gone."""
        goal = looks.stat().st_size + 2
        until(lambda: looks.stat().st_size >= goal or not site.journals)

    site.tier = small_tier
    put(site.out, {"result": "old"})
    script = f"printf new >out/result; pause; {meanwhile}; pause"
    job = site.start(script, prefix=patched(counting)).until_paused()
    until_the_tier_is_checked()
    subprocess.run(f"cat /dev/zero >{small_tier}/filler", shell=True, capture_output=True)
    until_the_tier_is_checked()
    job.resume().until_paused()
    (small_tier / "filler").unlink()
    job.finish()
    assert texts(site.out) == {"result": "new"} | ({"more": "2\n"} if "more" in meanwhile else {})


def test_a_clean_up_of_the_tier_deletes_nothing_that_is_shared(site):
    put(site.out, {"precious": "p"})
    job = site.start("pause").until_paused()
    subprocess.run(["find", site.tier, "-type", "f", "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints
    assert texts(site.out) == {"precious": "p"}


def test_a_line_that_says_done_is_withheld_if_the_data_cannot_be_saved(site):
    put(site.out, {"progress": "begun\n"})
    script = "ulimit -S -f unlimited; yes | head -c 3M >out/data; echo done >>out/progress"
    site.run(script, status=74, prefix=["prlimit", "--fsize=1000000:unlimited"])
    assert texts(site.out) == {"progress": "begun\n"}


@pytest.mark.slow
def test_markers_of_one_clock_tick_appear_in_the_jobs_order(site):
    """The clock stands still, and the later file has the lower inode."""
    one_tick = """import sys; from staging import shared_dir, timeline
moment_of, put = timeline.moment_of, shared_dir.SharedDir.put
timeline.moment_of = lambda *a, **k: ((1, *moment_of(*a, **k)[0][1:]), 0)
shared_dir.SharedDir.put = lambda *a, **k: print(a[2], file=sys.stderr) or put(*a, **k)"""
    script = "cd out; echo ok >t; echo 5 >result; mv t done"
    assert site.run(script, prefix=patched(one_tick)).stderr.split() == ["result", "done"]
