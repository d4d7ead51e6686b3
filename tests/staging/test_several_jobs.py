"""Jobs that use one written directory at the same time."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest

from staging import lease
from staging.calls.needs import SHARES_NOW
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, texts, until

pytestmark = pytest.mark.slow

INSERT = """import sqlite3; db = sqlite3.connect("out/db", timeout=100)
db.execute("CREATE TABLE IF NOT EXISTS t (x)")
db.execute("INSERT INTO t VALUES (1)"); db.commit()"""


def test_six_jobs_share_a_log_a_database_and_a_claim(site):
    script = f"""flock out/lock sh -c 'echo row >>out/log'; {sys.executable} -c '{INSERT}'
if mkdir out/claim 2>/dev/null; then echo won; fi"""
    jobs = [job.finish() for job in [site.start(script) for _ in range(6)]]
    rows = sqlite3.connect(site.out / "db").execute("SELECT count(*) FROM t").fetchone()
    assert (texts(site.out)["log"], rows, "".join(job.said for job in jobs)) == (
        "row\n" * 6,
        (6,),
        "won\n",
    )


@pytest.mark.parametrize(
    ("first", "second"), [("out", "out"), ("out", "out/d"), ("out/d", "out"), ("out", "out/d/new")]
)
def test_a_second_job_waits_and_is_told_why(site, first, second):
    put(site.out, {"d/f": "0"})
    holder = site.start("printf 1 >>out/d/f; pause", f"--out={first}").until_paused()
    waiter = site.start("printf 2 >>out/d/f", f"--out={second}")
    assert f"waiting for run-{holder.pid}-" in waiter.stderr.readline()
    holder.finish()
    waiter.finish()
    assert texts(site.out) == {"d/f": "012"}
    assert not list(site.out.rglob(lease.NAME))


def test_jobs_that_write_separate_files_run_at_once(site):
    script = "mkdir -p out/new/d; echo {0} | tee out/new/d/{0} >out/{0}; pause"
    jobs = [site.start(script.format(n), "--out=out", "--separate").until_paused() for n in "ab"]
    assert [job.finish().complaints for job in jobs] == ["", ""]
    assert texts(site.out) == {f"{d}{n}": f"{n}\n" for d in ("", "new/d/") for n in "ab"}


@pytest.mark.parametrize("then", [":", "touch a-marker-that-causes-an-early-flush"])
def test_a_job_fails_if_another_has_claimed_the_same_task_by_renaming_it(site, then):
    put(site.out, {"task": "1"})
    script = f"mv out/task out/mine; pause; {then}"
    job = site.start(script, "--out=out", "--flush-every=999").until_paused()
    (site.out / "task").rename(site.out / "theirs")
    assert "task" in job.finish(status=74).complaints
    assert texts(site.out) == {"mine": "1", "theirs": "1"}


@pytest.mark.parametrize("name", ["task", "task/file"])
def test_a_job_fails_if_another_has_removed_the_same_task(site, name):
    put(site.out, {name: "1"})
    script = "mv out/task out/mine; rm -r out/mine; pause"
    job = site.start(script, "--out=out", "--flush-every=999").until_paused()
    subprocess.run(["rm", "-r", site.out / "task"], check=True)
    assert "may have been done twice: task" in job.finish(status=74).complaints


@pytest.mark.parametrize(("old", "start"), [("x", ":"), ("x", "touch out/log"), ("log", ":")])
def test_separate_jobs_that_append_the_same_line_lose_neither(site, old, start):
    put(site.out, {old: "old\n"})
    script = f"{start}; echo ok >>out/log; pause"
    options = "--out=out", "--separate", "--flush-every=999"
    first, second = (site.start(script, *options).until_paused() for _ in "ab")
    first.finish()
    second.finish(status=74)
    assert "".join(texts(site.out).values()).count("ok") == 2


def test_its_chmod_holds_for_a_file_that_another_has_written(site):
    put(site.out, {"f": "1"})
    job = site.start("chmod 600 out/f; pause", "--out=out", "--flush-every=999").until_paused()
    (site.out / "f").write_text("22")
    job.finish()
    assert (texts(site.out), (site.out / "f").stat().st_mode & 0o777) == ({"f": "22"}, 0o600)


def test_the_lease_of_a_node_that_died_runs_out(site):
    path = site.out / lease.NAME
    (path / f"job7.0.n9 n9 - {site.out.stat().st_ino}").mkdir(parents=True)
    os.utime(path, (time.time() - 2 * lease.LASTS_S,) * 2, follow_symlinks=False)
    done = site.run("stat -fc %T out")
    assert (done.stdout, done.stderr, os.listdir(site.out)) == ("tmpfs\n", "", [])


@pytest.mark.parametrize("ours", ["echo two >>out/log", "(echo one; yes | head -c 1M) >out/log"])
def test_a_file_that_another_job_has_open_is_not_replaced(site, ours):
    with (site.out / "log").open("a") as theirs:
        print("one", file=theirs, flush=True)
        site.run(ours, prefix=[])
        print("three", file=theirs, flush=True)
    lines = texts(site.out)["log"].split()
    assert (lines[0], lines[-1], len(lines) > 2) == ("one", "three", True)


@pytest.mark.parametrize("flush_every_s", [0.1, 1000])
def test_a_file_that_another_node_has_open_is_rewritten_in_place(slow_site, flush_every_s):
    put(out := slow_site.backing / "out", {"log": "old\n" * 50_000})
    script = "yes new | head -c 100k >out/log; truncate -s 1M out/log; pause"
    ours = b"new\n" * 25_600 + bytes(924 << 10)
    with (out / "log").open("ab") as theirs:
        job = slow_site.start(script, "--out=out", f"--flush-every={flush_every_s}").until_paused()
        until(lambda: flush_every_s > 1 or (out / "log").read_bytes() == ours)
        job.finish()
        theirs.write(b"theirs")
    assert (os.listdir(out), (out / "log").read_bytes()) == (["log"], ours + b"theirs")
    assert (out / "log").stat().st_blocks < 1000


def test_a_colleagues_file_in_a_sticky_folder_can_be_appended_to(slow_site):
    put(out := slow_site.backing / "out", {"shared.log": "theirs\n"})
    for path, mode in ((out, 0o1777), (out / "shared.log", 0o666)):
        os.chown(path, 4242, 4242)
        path.chmod(mode)
    slow_site.run("echo ours >>out/shared.log")
    assert (texts(out), (out / "shared.log").stat().st_uid) == (
        {"shared.log": "theirs\nours\n"},
        4242,
    )
    assert slow_site.journals == []


@pytest.mark.parametrize("claim", ["mkdir out/claim", "echo 1 >>out/count"])
def test_a_name_that_someone_else_made_too_is_a_conflict(site, claim):
    job = site.start(f"pause; {claim}").until_paused()
    subprocess.run(claim, shell=True, cwd=site.shared, check=True)
    assert "someone else" in job.finish(status=74).complaints


def test_a_job_with_a_conflict_is_not_given_the_other_writers_file(site):
    script = f"exec 3>out/f; echo 1 >&3; pause; rmdir {SHARES_NOW} || true; echo 2 >&3"
    job = site.start(script).until_paused()
    put(site.out, {"f": "theirs\n"})
    job.resume().finish(74)
    assert texts(site.out)["f"] == "theirs\n"
    assert "1\n2\n" in texts(site.out).values()


def test_a_copy_of_a_leased_directory_is_not_leased(site):
    job = site.start("pause").until_paused()
    shutil.copytree(site.out, site.shared / "copy")
    assert site.run("stat -fc %T copy", "--out=copy").stdout == "tmpfs\n"
    job.finish()


@pytest.mark.parametrize("role", ["--in", "--out"])
def test_a_job_sees_the_file_that_tells_it_to_stop(site, role):
    script = "stat -fc %T out; until [ -e out/STOP ]; do sleep 0.02; done; cat out/STOP"
    job = site.start(script, f"{role}=out", "--flush-every=0.1")
    assert job.stdout.readline() == "tmpfs\n"
    put(site.shared, {"new": "now"})
    (site.shared / "new").rename(site.out / "STOP")
    assert job.finish().said == "now"


def test_a_staged_command_inside_a_staged_job_can_link_out_of_its_output(site):
    (site.shared / "inner").mkdir()
    inner = site.command("echo 1 >inner/f; ln inner/f link", "--out=inner", prefix=[])
    assert "inside a staged job" in site.run(shlex.join(map(str, inner))).stderr
    assert (site.shared / "link").samefile(site.shared / "inner/f")


APPENDS_UNTIL_THE_END = """
from staging import contents, stage
ended, append, start = [], contents.Mover.append, stage.Stage.__init__
def noted(self, *given, **more):
    start(self, *given, **more); ended.append(self._while_running.cancelled)
def slowly(self, source, begin, end, target):
    append(self, source, begin, begin + 1, target); ended[0].wait()
    append(self, source, begin + 1, end, target)
stage.Stage.__init__, contents.Mover.append = noted, slowly
"""


def test_a_job_may_end_while_anothers_lines_are_brought_in(site):
    put(site.out, {"log": ""})
    script, prefix = "pause; until [ -s out/log ]; do sleep 0.02; done", APPENDS_UNTIL_THE_END
    job = site.start(script, "--out=out", "--flush-every=0.1", prefix=patched(prefix))
    job.until_paused()
    put(site.out, {"log": "theirs"})
    job.finish()
    assert texts(site.out) == {"log": "theirs"}


WAIT_FOR_STOP = "echo started; until [ -e out/STOP ]; do sleep 0.02; done"


def test_it_sees_a_large_file_too_if_its_lock_keeps_it_on_the_copy(site):
    script = f"exec 9>out/lock; flock 9; {WAIT_FOR_STOP}; wc -c <out/large"
    job = site.start(script, "--out=out", "--room=1M", "--flush-every=0.1")
    job.stdout.readline()
    put(site.shared, {"large": "x" * (2 << 20)})
    (site.shared / "large").rename(site.out / "large")
    (site.out / "STOP").touch()
    assert job.finish().said == f"{2 << 20}\n"


def test_it_fails_if_such_a_file_fits_on_no_tier(site, small_tier):
    site.tier = small_tier
    tell = """from staging import others_changes
def bring_in(staged, *rest, whole=others_changes.bring_in):
    whole(staged, *rest)
    staged.lacks_files and print("lacking", flush=True)
others_changes.bring_in = bring_in"""
    script = "exec 9>out/lock; flock 9; pause"
    job = site.start(script, "--out=out", "--room=1M", "--flush-every=0.1", prefix=patched(tell))
    job.until_paused()
    put(site.shared, {"large": "x" * (30 << 20)})
    (site.shared / "large").rename(site.out / "large")
    assert job.stdout.readline() == "lacking\n"
    assert "the job did not see all that is there" in job.finish(74).complaints


def test_it_sees_that_file_even_after_another_that_is_too_large_for_its_room(site):
    job = site.start(WAIT_FOR_STOP, "--out=out", "--room=1M", "--flush-every=0.1")
    job.stdout.readline()
    put(site.shared, {"large": "x" * (2 << 20)})
    (site.shared / "large").rename(site.out / "large")
    (site.out / "STOP").touch()
    assert "more to it than its copy has room for" in job.finish().complaints


def test_a_folder_of_many_new_files_is_saved_with_no_rename_between_folders(site):
    """Linux would make every other such rename on that file system wait."""
    refusing = """import os; from staging import linux
def rename_if_free(top, old, new, whole=linux.rename_if_free):
    assert os.path.dirname(old) == os.path.dirname(new)
    return whole(top, old, new)
linux.rename_if_free = rename_if_free"""
    site.run("for n in $(seq 40); do echo $n >out/$n; done", prefix=patched(refusing))
    assert texts(site.out) == {str(number): f"{number}\n" for number in range(1, 41)}
    assert {path.stat().st_nlink for path in site.out.iterdir()} == {1}
