"""A job that did not ask for a copy of its output, while others work in the shared one."""

import fcntl
import os
import signal
import socket
import sqlite3
import subprocess
import sys

import pytest

from tests.staging.conftest import AS_USER
from tests.staging.test_bad_surroundings import resize
from tests.staging.test_edges import EVENT, WATCH
from tests.staging.test_listings import needs_5_19
from tests.staging.test_listings import pytestmark as needs_listings
from tests.staging.trees import put, texts, until
from tests.staging.unasked import unasked

pytestmark = needs_listings


@pytest.fixture
def site(site):
    return unasked(site)


def test_it_sees_what_they_add_change_and_delete(site):
    put(site.out, {"deck": "1\n", "old": "", "log": "a\n"})
    seen = "[ -e new/stop -a ! -e old ] && grep -q 2 deck && grep -q b log"
    job = site.start(f"cd out; exec 3<log; pause; await '{seen}'; cat deck - <&3; rm new/stop")
    job.until_paused()
    with socket.socket(socket.AF_UNIX) as cannot_be_copied, (site.out / "log").open("a") as log:
        cannot_be_copied.bind(str(site.out / "socket"))
        log.write("b\n")
    put(site.out, {"deck": "2\n", "new/stop": ""})
    (site.out / "old").unlink()
    assert job.finish().said == "2\na\nb\n"
    assert texts(site.out) == {"deck": "2\n", "log": "a\nb\n"}


def test_a_folder_that_they_move_in_appears_whole_and_outlasts_the_job(site):
    files = {f"{number}": "x" for number in range(300)}
    put(site.shared, {f"{folder}/{name}": text for folder in "ab" for name, text in files.items()})
    job = site.start("cd out; pause; await '[ -d a ]'; ls a | wc -l").until_paused()
    for folder in "ab":
        (site.shared / folder).rename(site.out / folder)
    assert job.finish().said == "300\n"
    assert texts(site.out / "a") == texts(site.out / "b") == files


def test_an_update_of_theirs_is_not_lost_in_silence(site):
    put(site.out, {"count": "0\n"})
    job = site.start("cd out; n=$(<count); pause; await 'grep -q 1 count'; echo $((n + 5)) >count")
    job.until_paused()
    put(site.out, {"count": "1\n"})
    assert "the job and someone else both changed count" in job.finish(74).complaints


def test_after_their_change_it_still_takes_its_locks_on_the_shared_side(site):
    put(site.out, {"lock": ""})
    job = site.start("pause; await '[ -e out/note ]'; flock out/lock stat -fc %T out")
    job.until_paused()
    put(site.out, {"note": ""})
    assert job.finish().said != "tmpfs\n"


@pytest.mark.parametrize(
    "script",
    [
        "flock out/f bash -c 'echo paused; read -r _'",
        "exec 3>out/f; flock 3; pause",
        f'exec 3>out/f; {sys.executable} -c \'import fcntl; fcntl.lockf(3, 2); print("paused", '
        "flush=True); input()'",
    ],
)
def test_others_see_its_lock_on_a_new_file(site, script):
    job = site.start(script).until_paused()
    lock = fcntl.lockf if "lockf" in script else fcntl.flock
    with (site.out / "f").open("r+") as file, pytest.raises(BlockingIOError):
        lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    job.finish()


def test_others_see_a_folder_that_it_makes_as_a_lock(site):
    script = "mkdir -p out/own/x.lock; [ $(stat -fc %T out) = tmpfs ]; mkdir out/x.lock; pause"
    job = site.start(script).until_paused()
    with pytest.raises(FileExistsError):
        (site.out / "x.lock").mkdir()
    job.finish()


def test_it_shares_a_new_database(site):
    (site.shared / "job.py").write_text("""import sqlite3; db = sqlite3.connect("out/db")
db.execute("CREATE TABLE t (x)"); print("paused", flush=True); input()
print(*db.execute("SELECT x FROM t").fetchone())""")
    job = site.start(f"{sys.executable} job.py").until_paused()
    sqlite3.connect(site.out / "db").executescript("INSERT INTO t VALUES (7)").connection.close()
    assert job.finish().said == "7\n"


def test_its_watch_sees_what_others_add(site):
    (site.shared / "job.py").write_text(f"{WATCH}; print('paused', flush=True); {EVENT}")
    job = site.start(f"{sys.executable} job.py; stat -fc %T out").until_paused()
    put(site.out, {"f": ""})
    name, file_system = job.finish().said.split()
    assert (name, file_system == "tmpfs") == ("f", False)


def test_copies_list_their_files_in_the_shared_order(site):
    put(site.shared, {f"{top}/{n % 3}/{n}": "" for top in ("in", "out") for n in range(60)})
    unstaged = subprocess.check_output(["find", "in", "out"], cwd=site.shared, text=True)
    assert site.run("stat -fc %T in out; find in out").stdout == "tmpfs\n" * 2 + unstaged


def test_a_marker_outside_it_never_comes_before_its_data(site):
    script = "exec 3>out/f; echo 1 >&3; touch begun; echo 2 >&3; touch done; stat -fc %T out >fs"
    job = site.start(f"{script}; pause").until_paused()
    assert texts(site.shared) == {"out/f": "1\n2\n", "begun": "", "done": "", "fs": "tmpfs\n"}
    job.finish()


def test_what_is_written_during_a_save_also_comes_before_the_next_marker(site):
    os.mkfifo(site.shared / "saving")
    writer = "exec 3>out/f 4<&0; { read -r _ <&4; echo late >&3; exec 3>&-; echo paused; } &"
    job = site.start(f"{writer} exec 3>&-; touch begun; wait; touch done; pause")
    with (site.shared / "saving").open("w"):
        job.resume().until_paused()
    job.until_paused()
    assert (site.out / "f").read_text() == "late\n"
    job.finish()


def test_what_a_container_wrote_also_comes_before_a_marker(site):
    script = "unshare -rm sh -c 'mount --rbind out /mnt; echo 1 >/mnt/f'; touch done; pause"
    job = site.start(script).until_paused()
    assert texts(site.out) == {"f": "1\n"}
    job.finish()


@pytest.mark.parametrize("call", ["touch begun", "ln out/f linked"])  # a link then pauses the job
@needs_5_19
def test_a_signal_during_a_save_does_not_fail_another_process_s_call(site, call):
    os.mkfifo(site.shared / "saving")
    other = """import os, signal; signal.signal(signal.SIGUSR1, lambda *_: None)
input(f"{os.getpid()}\\n"); os.mkdir("out/new")"""
    then = f"read pid; echo $pid; echo 1 >out/f; {call}"
    job = site.start(f"set -o pipefail; {sys.executable} -BS -c '{other}' | ({then})")
    with (site.shared / "saving").open("w"):
        pid = int(job.stdout.readline())
        (site.shared / "received").touch()
        job.resume()
        until((site.shared / "received").read_text)
        os.kill(pid, signal.SIGUSR1)
    job.finish()
    assert sorted(os.listdir(site.out)) == ["f", "new"]


@pytest.mark.parametrize(("files", "is_staged"), [("out/0 $n", False), ("$n", True)])
def test_it_is_unstaged_if_the_job_keeps_writing_on_both_sides(site, files, is_staged):
    done = site.run(f": >out/0; for n in {{1..99}}; do touch {files}; done; stat -fc %T out")
    assert (done.stdout == "tmpfs\n", "outside it" in done.stderr) == (is_staged, not is_staged)


@pytest.mark.parametrize(("removes", "is_staged"), [("true", False), ("false", True)])
def test_it_keeps_out_of_dev_shm_if_a_logout_would_empty_that(
    site, monkeypatch, removes, is_staged
):
    put(site.shared, {"seats/seat0": "", "bin/busctl": f"#!/bin/sh\necho b {removes}"})
    (site.shared / "bin/busctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(site.shared / "bin"), prepend=":")
    assert (site.run("stat -fc %T out").stdout == "tmpfs\n") == is_staged


def test_it_does_not_use_a_tier_on_which_a_failed_write_could_be_blamed(site, small_tier):
    site.tier = small_tier
    where = f"[ $(stat -c %d out) = {site.out.stat().st_dev} ]"
    assert site.run(f"{where}; echo 1 >out/f").stderr == ""
    resize(small_tier, "8G")
    job = site.start(f"exec 3>out/f; pause; await '{where}'; echo 2 >&3").until_paused()
    assert site.journals
    resize(small_tier, "1G")
    job.finish()
    assert texts(site.out) == {"f": "2\n"}


def test_a_mapped_file_can_be_renamed_out(site):
    program = """import mmap, os
file = open("out/a", "w+b"); file.write(b".."); file.flush(); mapped = mmap.mmap(file.fileno(), 0)
os.rename("out/a", "a"); mapped[:] = b"hi" """
    assert "the job memory-maps" in site.run(f"{sys.executable} -c '{program}'").stderr
    assert texts(site.shared) == {"a": "hi"}


def test_memory_that_is_shared_elsewhere_leaves_it_staged(site):
    program = """import mmap; file = open("m", "w+b"); file.truncate(9)
mmap.mmap(-1, 9); mmap.mmap(file.fileno(), 0)"""
    done = site.run(f"{sys.executable} -c '{program}'; stat -fc %T out")
    assert (done.stdout, done.stderr) == ("tmpfs\n", "")


@pytest.mark.parametrize("folder", ["in", "out"])
def test_a_write_through_a_hard_link_outside_it_shows_inside(site, folder):
    put(site.shared, {f"{folder}/params": "old\n"})
    os.link(site.shared / folder / "params", site.shared / "params")
    script = f"touch other; stat -fc %T {folder}; echo new >params; cat {folder}/params"
    kind, text = site.run(script).stdout.split()
    assert (kind == "tmpfs", text) == (folder == "in", "new")


def test_a_lock_is_still_shared_after_a_mapping_that_had_to_stay_in_the_copy(site):
    program = """import mmap, os
empty, file = open("out/empty", "w+b"), open("out/a", "w+b")
file.truncate(9); os.write(file.fileno(), b"."); mmap.mmap(file.fileno(), 0)"""
    script = (
        f"{sys.executable} -c '{program}'; stat -fc %T out; flock 3 3>>out/a; stat -fc %T out ."
    )
    before, after, shared = site.run(script).stdout.split()
    assert (before, after) == ("tmpfs", shared)


@pytest.mark.parametrize("claimed", ["out/mine", "mine"])
def test_it_claims_a_task_by_renaming_the_shared_file(site, claimed):
    put(site.out, {"todo/a": "", "todo/b": ""})
    job = site.start(f"mv out/todo/a {claimed}; pause; mv out/todo/b {claimed} || echo taken")
    job.until_paused()
    assert os.listdir(site.out / "todo") == ["b"]
    (site.out / "todo/b").unlink()
    assert job.finish().said == "taken\n"


def claiming(tasks):
    return f"for n in {tasks}; do if mkdir out/$n 2>/dev/null; then echo $n; fi; done"


def test_two_workers_share_the_directory_and_do_each_task_once(site):
    first = site.start(f"{claiming('1')} >&2; stat -fc %T out >&2; pause; {claiming('2 3')}")
    first.until_paused()
    second = site.run(f"{claiming('1 2')}; [ $(stat -fc %T out) != tmpfs ]")
    assert (second.stdout, first.finish().said) == ("2\n", "3\n")
    assert first.complaints.startswith("1\ntmpfs\n")
    assert "because another job uses it too" in first.complaints


@pytest.mark.parametrize("making", ["mkdir -p out", ":"])
def test_two_workers_share_a_directory_that_was_missing_when_they_began(site, making):
    site.out.rmdir()
    start = f"pause; mkdir -p out; {claiming('1')} >&2; stat -fc %T out >&2"
    first = site.start(f"{start}; pause; {claiming('2 3')}").until_paused()
    second = site.start(f"pause; {making}; {claiming('1 2')}").until_paused()
    first.resume().until_paused()
    assert (second.finish().said, first.finish().said) == ("2\n", "3\n")
    assert first.complaints.startswith("1\ntmpfs\n")


NOTES_A_TRY = """from pathlib import Path; from staging.calls.switching import Switching
def leave(*arguments, whole=Switching.leave_unnoticed, note=Path("tried").absolute()):
    whole(*arguments)
    note.touch()
Switching.leave_unnoticed = leave"""


@pytest.mark.parametrize("walker", ["grep -r x out", "rm -rv out/t", "cp -rv out/t out/u"])
def test_a_second_job_waits_until_the_first_has_walked_its_tree(site, walker):
    make = "d=out/t/$t/b/c/d/e/f/g/h; mkdir -p $d; for n in {1..300}; do echo x >$d/$long$n; done"
    script = f"""set -o pipefail; long={"x" * 200}; for t in 1 2 3; do {make}; done
{walker} | {{ read -r _; echo paused; await "[ -e tried ]"; stat -fc %T out; cat >/dev/null; }}
pause"""
    first = unasked(site, NOTES_A_TRY).start(script).until_paused()
    second = site.start("[ $(stat -fc %T out) != tmpfs ]")
    assert first.stdout.readline() == "tmpfs\n"
    second.finish()
    first.until_paused().finish()


@pytest.mark.parametrize(
    ("du", "switches"), [("du -sB 1K", True), ("du --exclude x", True), ("du -s 2024", False)]
)
def test_only_the_folders_that_du_measures_are_switched_back(site, du, switches):
    put(site.shared, {"2024/a": "1", "out/a": "1"})
    assert (site.run(f"{du} >/dev/null; stat -fc %T out").stdout != "tmpfs\n") is switches


@pytest.mark.parametrize("work", ["mv $0 $0.new", "echo 2 >>$0; touch $0.new"])
def test_find_can_change_the_old_files_of_a_deep_tree(site, work):
    put(site.out, {f"{number}/b/c/d/e/f/g/old": "1" for number in range(3)})
    site.run(f"find out -name old -exec sh -c '{work}' {{}} ';'")
    assert len([*site.out.rglob("old.new")]) == 3


def test_it_can_leave_its_folder_after_removing_it(site):
    """On NFS it cannot, staged or not."""
    script = "cd out; touch old; rm -rf ../out; mkdir ../out; echo 1 >../out/new"
    ((plain := site.shared / "plain") / "out").mkdir(parents=True)
    site.run(script, status=subprocess.run(["bash", "-ec", script], cwd=plain).returncode)
    assert texts(site.out) == texts(plain / "out")


def test_another_program_can_use_its_fifo(site):
    job = site.start("mkfifo out/pipe; pause; cat out/pipe").until_paused().resume()
    (site.out / "pipe").write_text("from outside")
    assert job.finish().said == "from outside"


@pytest.mark.parametrize(
    "script", ["git clone -q origin out/r", "cp -r origin out/r; git -C out/r add f"]
)
def test_a_repository_that_it_leaves_does_not_look_edited(site, script):
    put(site.shared, {"origin/f": "1"})
    make = "git init -q; git add f; git -c user.name=a -c user.email=a commit -qma"
    subprocess.run(["bash", "-ec", make], cwd=site.shared / "origin", check=True)
    assert site.run(f"stat -fc %T out; {script}").stdout == "tmpfs\n"
    check = [*AS_USER, "git", "diff-index", "--name-only", "HEAD"]
    assert subprocess.check_output(check, cwd=site.out / "r", text=True) == ""


@pytest.mark.parametrize("folder", ["in", "out"])
def test_git_sees_no_edit_if_its_parent_waits_in_vfork_and_uses_the_copy(site, folder):
    put(site.shared, {f"{folder}/f": "1"})
    make = "git init -q; git add f; git -c user.name=a -c user.email=a commit -qma"
    subprocess.run([*AS_USER, "bash", "-ec", make], cwd=site.shared / folder, check=True)
    (site.shared / folder).chmod(0o555 if folder == "in" else 0o755)
    program = f"""import os, subprocess
os.chdir("{folder}")
with open("{site.out}/log", "w") as log:
    for command in ("stat -fc %T .", "git diff-index --name-only HEAD", "echo done"):
        subprocess.run(command.split(), stdout=log, check=True)"""
    site.run(f"{sys.executable} -ISc '{program}'")
    assert (site.out / "log").read_text() == "tmpfs\ndone\n"


@pytest.mark.parametrize("first", ["du", "git --no-optional-locks status"])
def test_a_switch_that_was_refused_is_tried_again_for_git_diff_index(site, first):
    put(site.shared, {"out/f": "1", "git": 'exec git "$@"'})  # a wrapper with no #! line
    make = "git init -q; git add f; git -c user.name=a -c user.email=a commit -qma; chmod +x ../git"
    subprocess.run([*AS_USER, "bash", "-ec", make], cwd=site.out, check=True)
    program = f'import os; database = open("new", "w+"); os.system("{first} >/dev/null")'
    refused = f"{sys.executable} -ISc '{program}'; stat -fc %T ."
    script = f"cd out; {refused}; ../git diff-index --name-only HEAD"
    assert site.run(script).stdout == "tmpfs\n"


@pytest.mark.parametrize("folder", ["in", "out"])
def test_git_can_link_the_objects_of_a_repository_in_it(site, folder):
    make = f"git init -q {folder}/r; git -C {folder}/r hash-object -w --stdin </dev/null"
    subprocess.run(["bash", "-ec", make], cwd=site.shared, check=True)
    script = f"stat -fc %T {folder}; git clone -q --local {folder}/r new"
    assert site.run(f"{script}; stat -c %h new/.git/objects/e6/*").stdout == "tmpfs\n2\n"
