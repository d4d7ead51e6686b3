"""A staged directory is a mount point, and a job must not be able to tell."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import slowfs
from staging.calls.needs import SHARES_NOW
from staging.plan import LARGE_BYTES
from tests.staging.conftest import AS_USER
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, snapshot, texts

WHERE = "stat -fc %T"
REPLACE = f"{sys.executable} -c 'import os, sys; os.replace(*sys.argv[1:])'"
BUSY = """
import os, signal, threading, time
def write(name):
    n = after = 0
    while after < 50:
        os.write(3, f"{name} {n}\\n".encode())
        n, after = n + 1, after + os.path.exists("../log")
        open(name, "w").close()
        sum(range(20000)) if name == "child" else time.sleep(0.001)
    os.write(1, f"{name} {n}\\n".encode())
signal.signal(signal.SIGALRM, lambda *_: None)
if not os.fork():
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    os._exit(write("child") or 0)
for name in "abc":
    threading.Thread(target=write, args=[name]).start()
while not all(map(os.path.exists, ["a", "b", "c", "child"])):
    time.sleep(0.01)
os.rename("log", "../log")
assert os.wait()[1] == 0
"""
SHARE = f"rmdir {SHARES_NOW} 2>/dev/null || true"
WATCH = """import ctypes, os, signal; signal.alarm(60); libc = ctypes.CDLL(None)
libc.inotify_add_watch(events := libc.inotify_init(), b'out', 0x100)"""
EVENT = "print(os.read(events, 99)[16:17].decode())"
TWO_TABLES = "db.executescript('CREATE TABLE b (x); CREATE TABLE c (x)')"
SCRIPTS = {
    "remade": "echo 1 >out/f; rm -rf out; mkdir out; echo 2 >out/g",
    "removed": "echo 1 >out/f; rm -r out",
    "renamed": "echo 1 >out/f; mv out old; mkdir out; echo 2 >out/g",
    "rotated": "mv out old; mkdir out; echo 2 >out/g; rm -r old",
    "rotated twice": "mv out o1; mkdir out; touch out/f; mv o1 o2; mv out o1; rm -r o1; ls . o2",
    "renamed back": "mv out o2; mv o2 out; rm -r out; mkdir out; echo 2 >out/g",
    "rotated and shared": f"mv out old; mkdir out; echo 2 >out/g; {SHARE}; find old out | sort",
    "rotated and linked": "mv out old; mkdir out; ln old/old out/x; cat out/x",
    "cloned": (
        "git init -q out/r; git -C out/r -c user.name=a -c user.email=a commit -qma --allow-empty;"
        "git clone -q out/r clone; git clone -q --local clone out/c; git -C out/c log --format=%s;"
        "rm -rf clone out/r out/c"
    ),
    "made read-only": "echo 1 >out/f; chmod -R a-w out",
    "renamed in use": "exec 3>out/log; cd out; mv ../out ../old; echo 1 >&3; >f; mkdir ../out",
    "removed in use": "top=$PWD; cd out; echo 1 >f; rm -rf $top/out",
    "replaced": f"mkdir new; echo 1 >new/f; rm -r out/*; {REPLACE} new out; echo 2 >out/g",
    "moved in": f"echo 1 >t; {REPLACE} t out/old; cat out/old",
    "moved in from within": f"cd out; echo 1 >../t; {REPLACE} ../t f; {REPLACE} old ../gone",
    "folder moved out": f"echo 1 >out/d/f; {REPLACE} out/d d",
    "linked in": "echo 1 >f; ln f out/f; echo 2 >>f; cat out/f",
    "linked out": "echo 1 >>out/old; ln out/old f; echo 2 >>out/old; cat f",
    "folders moved from within": (
        f"cd out; mkdir ../n; ln -s x ../n/l; echo 1 >../n/f; ln ../n/f ../n/g; {REPLACE} ../n n; "
        f"echo 2 >>d/e; {REPLACE} d ../d"
    ),
    "linked in from within": "cd out; mkdir n; echo 1 >../f; ln ../f n; echo 2 >>../f; cat n/f",
    "linked out from within": "cd out; echo 1 >f; ln f ../f; echo 2 >>f; echo 3 >>../f; cat f ../f",
    "linked and removed from within": "cd out; ln old ../f; rm old; ln ../f d/new; cat d/new",
    "link renamed": "echo 1 >f; cd out; ln ../f a; mv a b; ln b c; echo 2 >>c; mv b ../g; cat ../g",
    "link forced": "echo 1 >f; cd out; ln -f ../f old; ln -f ../f old; echo 2 >>old; cat ../f",
    "link moved in": "echo 1 >f; ln f g; mv g out; echo 2 >>out/g; cat f",
    "link moved out": "ln out/old out/g; mv out/g g; echo 2 >>out/old; cat g",
    "open file moved out": "exec 3>out/log; echo 1 >&3; mv out/log log; echo 2 >&3; cat log",
    "open file linked out": "exec 3>>out/old; ln out/old f; echo 2 >&3; cat f",
    "own log moved out": "exec >out/d/log 2>&1; echo 1; mv out/d d; echo 2 >&2; sh -c 'echo 3'",
    "deleted file in use": (
        f"exec 3>out/t 4<out/t; rm out/t; echo 1 >&3; {SHARE}; echo 2 >&3; cat <&4; "
        f"[ $({WHERE} -L /dev/fd/3) = $({WHERE} .) ]"
    ),
    "half-read file moved out": "seq 3 >out/f; exec <out/f; read; mv out/f f; echo 4 >>f; cat",
    "working directory moved out": "cd out/d; mv ../d ../../d; echo 1 >f; cat ../d/e ../d/f",
    "link moved out from within": "cd out; >a; ln a b; mv b ..; echo 1 >>a; cat ../b",
    "folder with a link renamed": "echo 1 >f; cd out; ln ../f d; mv d e; echo 2 >>e/f; cat ../f",
    "linked onto a name in use": "cd out; touch ../f; ln ../f old || echo taken",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_job_may_move_remove_and_link_across_the_edge(site, tmp_path, name):
    plain = tmp_path / "plain"
    for top in (site.shared, plain):
        put(top, {"out/old": "old\n", "out/d/e": "e"})
    direct = subprocess.check_output([*AS_USER, "bash", "-ec", SCRIPTS[name]], cwd=plain, text=True)
    assert site.run(f"{WHERE} out; {SCRIPTS[name]}").stdout == f"tmpfs\n{direct}"
    assert (snapshot(site.shared), site.journals) == (snapshot(plain), [])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_so_may_a_job_of_roots(site):
    site.run("touch f; ln f out/f; rm f", prefix=[])
    assert texts(site.shared) == {"out/f": ""}


def test_an_output_may_get_the_name_of_one_that_was_never_made(site):
    site.run("echo 1 >out/f; mv out final; rm -r final", "--out=out", "--out=final")
    assert os.listdir(site.shared) == []


def test_or_the_name_of_a_folder_above_one(site):
    script = "echo 1 >out/f; rm -rf final; mv out final; mkdir final/sub; echo 2 >final/sub/g"
    site.run(script, "--out=out", "--out=final/sub")
    assert texts(site.shared) == {"final/f": "1\n", "final/sub/g": "2\n"}


def test_a_directory_that_is_made_again_is_staged_again(site):
    assert site.run(f"rm -r out; mkdir out; {WHERE} out").stdout == "tmpfs\n"


@pytest.mark.parametrize(
    "make", ["[ ! -e a/asm ]; mkdir a; mkdir a/asm", "mkdir -p a/asm/sub", ":"]
)
def test_an_output_is_staged_when_the_job_makes_it_or_first_writes_there(site, make):
    done = site.run(f"umask 027; {make}; cd a/asm; echo 1 >f; {WHERE} .", "--out=a/asm")
    assert (done.stdout, done.stderr, texts(site.shared)) == ("tmpfs\n", "", {"a/asm/f": "1\n"})
    assert (site.shared / "a/asm").stat().st_mode & 0o777 == 0o750


def test_an_output_that_the_job_never_makes_is_not_made(site):
    site.run("true", "--out=never")
    assert os.listdir(site.shared) == ["out"]


def test_a_scratch_directory_is_there_and_may_still_be_made_and_removed(site):
    script = f"[ -d tmp ]; mkdir tmp; {WHERE} tmp; touch tmp/f; rm -r tmp"
    assert site.run(script, "--scratch=tmp").stdout == "tmpfs\n"
    assert os.listdir(site.shared) == ["out"]


def test_a_directory_stays_staged_while_a_process_has_a_file_open_in_it(site):
    script = "exec 3>out/log; echo 1 >&3; touch f; ln f out/f; echo 2 >&3"
    assert site.run(f"{script}; {WHERE} out").stdout == "tmpfs\n"
    assert texts(site.out) == {"log": "1\n2\n", "f": ""}


def test_a_job_that_is_busy_loses_nothing_when_its_directory_is_unstaged(site):
    script = f"""for n in {{1..300}}; do echo $n >>out/log; done & touch f
while [ $({WHERE} out) = tmpfs ]; do ln f out/f$((++n)); done; wait"""
    site.run(script)
    assert texts(site.out)["log"].split() == list(map(str, range(1, 301)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("true", {"d/big": 0}),
        ("printf x >>d/big", {"d/big": 1}),
        ("rm d/big", {}),
        ("mv d e; printf x >>e/big", {"e/big": 1}),
        ("mv d/big kept; cp kept d/big", {"kept": 0, "d/big": 0}),
    ],
)
def test_a_large_old_result_is_left_in_place_until_the_job_moves_it(site, script, left):
    put(site.out, {"d/big": b"x" * LARGE_BYTES})
    done = site.run(f"cd out; {WHERE} d d/big; {script}; {WHERE} .")
    assert [kind == "tmpfs" for kind in done.stdout.split()] == [True, False, True]
    assert texts(site.out) == {name: "x" * (LARGE_BYTES + more) for name, more in left.items()}


@pytest.mark.slow
def test_a_folder_that_is_moved_in_keeps_what_another_process_writes_there_later(site):
    (site.shared / "theirs").mkdir()
    with (site.shared / "theirs/log").open("w", buffering=1) as log:
        job = site.start(f"mv theirs out; pause; {WHERE} out/theirs").until_paused()
        log.write("later\n")
    assert (job.finish().said, texts(site.shared)) == ("tmpfs\n", {"out/theirs/log": "later\n"})


def test_a_file_that_is_never_saved_is_not_linked_by_its_old_version(site):
    put(site.out, {"a.part": "old"})
    script = "cd out; echo new >a.part; ln a.part ../f || cp a.part ../f; cat ../f"
    assert site.run(script, "--out=out", "--skip=*.part").stdout == "new\n"


def test_an_open_file_that_is_moved_in_gets_its_later_lines(site):
    site.run("exec 3>log; echo 1 >&3; mv log out/log; echo 2 >&3")
    assert texts(site.shared) == {"out/log": "1\n2\n"}


@pytest.mark.parametrize(
    "script", ["flock 3; mv out/log log", "mkfifo out/p; exec 4<>out/p; mv out/log log"]
)
def test_an_open_file_that_cannot_follow_a_move_out_fails_the_job(site, script):
    done = site.run(f"exec 3>out/log; echo 1 >&3; {script}; echo 2 >&3", status=74)
    assert "the job's result may be wrong" in done.stderr


@pytest.mark.slow
def test_busy_threads_and_processes_lose_nothing_when_their_open_files_are_moved(site):
    """They share one position in the log, and one of them computes, sleeps and takes signals."""
    (site.shared / "busy.py").write_text(BUSY)
    done = site.run(f"exec 3>out/log; cd out; {sys.executable} ../busy.py; {WHERE} .")
    lines = [line.split() for line in (site.shared / "log").read_text().splitlines()]
    counts = dict(line.split() for line in done.stdout.splitlines()[:-1])
    assert (len(counts), done.stdout.endswith("tmpfs\n")) == (4, False)
    for name, count in counts.items():
        assert [int(n) for who, n in lines if who == name] == list(range(int(count)))


@pytest.mark.slow
def test_a_write_that_is_under_way_ends_before_its_file_is_moved(site, tmp_path, mount_slow):
    """`shutil` copies with sendfile, which a pause does not interrupt while it waits for data."""
    put(tmp_path, {"backing/big": (data := os.urandom(2 << 20))})
    copy = f"{sys.executable} -c 'import shutil, sys; shutil.copyfile(*sys.argv[1:])'"
    is_waiting = "[ -s out/f ] && grep -q 'disk sleep' /proc/$!/status"
    with mount_slow(tmp_path / "backing", tmp_path / "slow") as slow:
        slowfs.control(slow, "bw_mb", 1)
        wait = f"until {is_waiting} || ! kill -0 $!; do sleep 0.01; done"
        done = site.run(f"{copy} {slow}/big out/f & {wait}; {SHARE}; wait $!; {WHERE} out")
    assert ((site.out / "f").read_bytes() == data, done.stdout != "tmpfs\n") == (True, True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("db = sqlite3.connect('out/db'); db.execute('CREATE TABLE a (x)')", TWO_TABLES),
        ("db = sqlite3.connect('out/db')", TWO_TABLES),
        ("s = socket(AF_UNIX); s.bind('out/s'); s.listen()", "socket(AF_UNIX).connect('out/s')"),
    ],
)
def test_a_database_or_socket_still_works_after_the_job_starts_other_work(site, before, after):
    imports = "import os, sqlite3; from socket import *"
    (site.shared / "job.py").write_text(f"{imports}\n{before}\nos.system({SHARE!r})\n{after}")
    site.run(f"{sys.executable} job.py")


def test_a_log_can_still_be_followed_after_the_job_starts_other_work(site):
    follow = "echo 1 >out/log; exec 3< <(exec tail -f out/log); trap 'kill $!' EXIT"
    is_watching = "until grep -qs ^inotify /proc/$!/fdinfo/*; do sleep 0.01; done"
    site.run(f"{follow}; {is_watching}; {SHARE}; echo 2 >>out/log; timeout 60 grep -qm1 2 <&3")


def test_a_folder_can_still_be_watched_after_the_job_starts_other_work(site):
    (site.shared / "job.py").write_text(f"{WATCH}; os.system('{SHARE}; touch out/f'); {EVENT}")
    assert site.run(f"{sys.executable} job.py").stdout == "f\n"


@pytest.mark.parametrize("before", ["rm -f asm/done", "cd asm || :; cd $OLDPWD"])
def test_a_look_into_a_missing_output_does_not_keep_the_job_from_making_it(site, before):
    assert site.run(f"{before}; mkdir asm; {WHERE} asm", "--out=asm").stdout == "tmpfs\n"


def test_git_finds_the_repository_above_a_staged_directory(site):
    subprocess.run(["git", "init", "-q", site.shared], check=True)
    assert site.run("git -C out rev-parse --show-prefix").stdout == "out/\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "left"), [("rm big", {}), ("printf 2 >new; mv -T new big", {"big": "2"})]
)
def test_a_large_old_result_is_deleted_or_replaced_without_being_copied(site, script, left):
    put(site.out, {"big": b"x" * LARGE_BYTES})
    (outcome,) = json.loads(site.run(f"cd out; {script}", "--out=out", "--json").stderr)
    assert (outcome["bytes_in"], texts(site.out)) == (0, left)


@pytest.mark.slow
def test_a_write_to_a_large_old_result_does_not_overtake_the_removal_of_its_marker(site):
    put(site.out, {"big": b"x" * LARGE_BYTES, "big.done": ""})
    job = site.start("rm out/big.done; printf half >out/big; pause").until_paused()
    assert texts(site.out) == {"big": "half"}
    job.finish()


def test_many_files_reach_one_folder(site):
    site.run("for n in {1..100}; do echo $n >out/$n; done")
    assert sorted(os.listdir(site.out), key=int) == [str(n) for n in range(1, 101)]


def test_children_that_end_do_not_fail_a_glob_or_a_cd_in_dash(site):
    if not shutil.which("dash"):
        pytest.skip("needs dash")
    checks = "set -- o*; [ $1 = out ]; cd .;" * 6
    site.run(f"dash -ec 'for n in $(seq 300); do : >out/x & {checks} done; wait'")


@pytest.mark.parametrize("role", ["--out", "--scratch"])
def test_a_fallocate_takes_no_room_from_other_jobs_on_a_small_tier(site, small_tier, role):
    site.tier = small_tier
    script = "if fallocate -l 9P out/f; then exit 1; fi; fallocate -l 100M out/f\n"
    script += "echo start 1<>out/f; stat -c %s out/f; pause; rm out/f"
    job = site.start(script, f"{role}=out")
    assert job.stdout.readline() == f"{100 << 20}\n"
    assert shutil.disk_usage(small_tier).used < 1 << 20
    job.until_paused().finish()


@pytest.mark.parametrize("marker", ["touch done", "ln -s ../done out/link; : >out/link"])
def test_an_output_is_saved_before_a_marker_outside_it(site, marker):
    job = site.start(f"echo 1 >out/f; {marker}; pause").until_paused()
    assert (site.out / "f").read_text() == "1\n"
    job.finish()


@pytest.mark.parametrize("timer", ["timeout {} true", "perl -e 'alarm {}'"])
def test_many_changes_are_saved_before_a_short_timer_starts(site, timer):
    """Or saving them before a marker could use up the timer."""
    script = f"touch out/{{1..60}}; {timer.format(600)}; pause; {timer.format(5)}; pause"
    job = site.start(script).until_paused()
    assert texts(site.out) == {}
    job.resume().until_paused()
    assert len(texts(site.out)) == 60
    job.finish()


def test_a_copy_that_cannot_be_left_is_not_saved_before_each_of_many_outside_changes(site):
    script = "exec 3>out/lock; flock 3; for n in {1..99}; do : >out/$n; : >progress; done; pause"
    job = site.start(script).until_paused()
    assert "1" in texts(site.out)
    assert "99" not in texts(site.out)
    job.finish()


def test_calls_outside_that_change_nothing_cause_no_save(site):
    job = site.start("echo 1 >out/f; mkdir -p $PWD/out/new; rm -f done; chmod 700 out; pause")
    job.until_paused()
    assert texts(site.out) == {}
    job.finish()


def test_a_command_inherits_an_ignored_sigchld_and_keeps_its_exit_status(site):
    put(site.shared, {"in/f": "1"})
    ignoring = patched("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    script = "cp in/f out; trap -p CHLD; exit 3"
    done = site.run(script, "--in=in", "--out=out", status=3, prefix=ignoring)
    assert (done.stdout, texts(site.out)) == ("trap -- '' SIGCHLD\n", {"f": "1"})
