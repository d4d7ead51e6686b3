"""A job that did not ask for a copy of its input, and does more than read it."""

import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from staging.calls.needs import SHARES_NO_MORE
from tests.staging.conftest import AS_USER
from tests.staging.test_listings import pytestmark as needs_listings
from tests.staging.trees import put, snapshot, texts
from tests.staging.unasked import unasked

pytestmark = needs_listings


@pytest.fixture
def site(site):
    return unasked(site)


PRELUDE = """import ctypes, mmap, os, struct
def attempt(work, *arguments):
    try:
        work(*arguments)
    except OSError as error:
        print(error.errno)
"""


WITHOUT_BIRTH_TIMES = """from staging import listing
listing._entry = lambda *fields, whole=listing._entry: whole(*fields)._replace(birth_ns=0)
"""


def python(program):
    return f"{sys.executable} -ISB <<'END'\n{PRELUDE}{program}\nEND"


def runs_as_unstaged(site, script, prepare=":"):
    """Returns the file system that `in` was on when the script ended."""
    twin = site.shared.with_name(f"{site.shared.name}-twin")
    put(site.shared, {"in/a": "1\n", "in/b": "2\n", "in/d/c": ""})
    shutil.copytree(site.shared, twin)
    for top in (site.shared, twin):
        subprocess.run(["bash", "-ec", prepare], cwd=top, check=True)
    plain = subprocess.check_output([*AS_USER, "bash", "-ec", script], cwd=twin, text=True)
    where = f"stat -fc %T {site.shared}/in"
    first, *said, last = site.run(f"{where}\n{script}\n{where}").stdout.splitlines()
    assert (first, said, snapshot(site.shared)) == ("tmpfs", plain.splitlines(), snapshot(twin))
    return last


CHANGES = {
    "a FIFO": "mkfifo in/pipe",
    "a group": "chgrp -R $(id -g) in",
    "a link's group": python('os.lchown("in/a", -1, os.getgid())'),
    "the top's mode": "chmod 700 in; stat -c %a in",
    "the top's time": "touch -d 2020-02-02 in; stat -c %Y in",
    "an open file's mode": python('os.fchmod(os.open("in/a", 0), 0o600)'),
    "an open file's time": python('os.utime(os.open("in/a", 0), (1, 1))'),
    "an open folder's mode": python('os.fchmod(os.open("in/d", 0), 0o700)'),
    "an ACL": python(
        "entries = (1, 6, -1), (2, 4, os.getuid()), (4, 4, -1), (16, 4, -1), (32, 0, -1)\n"
        "acl = struct.pack('I', 2) + b''.join(struct.pack('HHi', *one) for one in entries)\n"
        "attempt(os.setxattr, 'in/a', 'system.posix_acl_access', acl)"
    ),
    "a missing attribute": python("attempt(os.removexattr, 'in/a', 'user.x')"),
    "a file by openat2": python(
        "how = struct.pack('3Q', os.O_WRONLY | os.O_CREAT, 0o644, 0)\n"
        "print(ctypes.CDLL(None).syscall(437, -100, b'in/new', how, ctypes.c_long(24)) > 0)"
    ),
    "a mode by lchmod": python('os.chmod("in/a", 0o600, follow_symlinks=False)'),
    "a file by its descriptor's path": "exec 3<in/a; echo 3 >/dev/fd/3",
    "a file that mv brings": "echo 3 >x; mv x in/",
    "a folder that mv brings": "mkdir x; mv x in/d",
    "from inside": python("os.fchdir(os.open('in/d', 0)); open('new', 'w').close()"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_can_change_anything(site, change):
    assert runs_as_unstaged(site, CHANGES[change]) != "tmpfs"


@pytest.mark.parametrize(
    "script", ["chmod -R g+w .", "chmod -R g+w in", "rm -r in/d", "find in -name c -delete"]
)
def test_it_can_change_a_deep_tree(site, script):
    deep = "in/d/1/2/3/4/5/6"
    runs_as_unstaged(site, script, prepare=f"mkdir -p {deep} in/d/z/y; touch {deep}/c in/d/z/c")


def commit(top, *paths):
    git = f"git -C {top} -c user.name=a -c user.email=a"
    return f"{git} init -q; {git} add {' '.join(paths)}; {git} commit -qma"


@pytest.mark.parametrize(
    ("prepare", "script", "stays"),
    [
        (commit("in", "."), "git -C in diff-index --name-only HEAD", False),
        (commit(".", "in"), "cd in/d; git diff-files --name-only", False),
        (commit(".", "in"), "git rev-parse --show-prefix", True),
        (f"touch job.sh; {commit('.', 'job.sh')}", "git diff-index --name-only HEAD", True),
        (
            "sleep 0.02; tar -cg state -f /dev/null in",
            "tar -cg state in | tar -t | grep -v /$",
            False,
        ),
        (
            f"mkdir bin; touch bin/run; {commit('.', 'bin')}",
            "git add bin; git status -uno -s",
            True,
        ),
        (commit(".", "in"), "git diff-index --name-only HEAD -- in config", False),
        (commit(".", "in"), "git describe --always >/dev/null", True),
        ("sleep 0.02; tar cfg x state in", "tar cfg x state in; tar tf x | grep -v /$", False),
        (":", "find . -maxdepth 1 -ctime +3", False),
        ("git init -q", "git add '*'", False),
        (":", "du -s >/dev/null", False),
        ("touch other", "du other >/dev/null", True),
        (":", "find in -name c -exec du {} ';' >/dev/null", True),
        ("ln in/a linked", "find -name a -links 1", False),
        ("ln in/a linked", "find in -name a -links 1", False),
    ],
)
def test_programs_that_compare_inodes_or_times(site, prepare, script, stays):
    put(site.shared, {"in/a": "1\n", "in/d/c": ""})
    subprocess.run([*AS_USER, "bash", "-ec", prepare], cwd=site.shared, check=True)
    said = site.run(f"stat -fc %T in; ({script}) || :; stat -fc %T in").stdout.split()
    assert (said[:-1], said[-1] == "tmpfs") == (["tmpfs"], stays)


def test_a_clean_up_of_other_files_keeps_the_copy(site):
    assert runs_as_unstaged(site, "mkdir t; rm -r t; find . -name '*.tmp' -delete") == "tmpfs"


def test_it_can_make_its_read_only_input_writable(site):
    runs_as_unstaged(site, "chmod -R u+w in; echo 3 >in/d/c", prepare="chmod -R a-w in")


def test_a_change_that_it_may_not_make_fails_as_usual_and_keeps_the_copy(site):
    program = """for name in ("in/a", "in/d", "in/new", "in/missing/new"):
    for mode in ("w", "a", "x", "r+"):
        attempt(open, name, mode)
    for work in (os.mkdir, os.mkfifo, os.rmdir if name == "in/d" else os.unlink):
        attempt(work, name)
    attempt(os.rename, name, "in/other")
attempt(os.open, "in/a", os.O_RDONLY | os.O_CREAT)
attempt(os.symlink, "a", "in/new")
attempt(os.link, "in/a", "in/new")"""
    assert runs_as_unstaged(site, python(program), prepare="chmod -R a-w in") == "tmpfs"


@pytest.mark.parametrize(
    "script",
    [
        "exec 3<in/a 4<in/b; echo 3 >>in/a; echo 4 >>in/b; cat <&3; cat <&4",
        "exec 3<in/a; touch in/new; mv in/a in/moved; echo 3 >>in/moved; cat <&3",
        "exec 3<in/a; echo 3 >linked; cat <&3",
        "exec 3<in/a; flock -s 3; echo 3 >>in/a; cat <&3",
        "exec 3<in/a; flock -s 3; cat <&3; rm in/a",
        "exec 3<in/a; sed -i s/1/new/ in/a; flock -s 3; cat <&3",
        python(
            "view = mmap.mmap(os.open('in/a', 0), 0, prot=1); os.remove('in/a'); print(view[:])"
        ),
    ],
)
def test_its_open_files_show_what_it_writes(site, script):
    runs_as_unstaged(site, script, prepare="ln in/a linked")


def test_a_file_that_someone_else_replaces_stays_open_as_it_was(site):
    put(site.shared, {"in/a": "1\n2\n", "in/b": "", "new": "3\n4\n"})
    script = "cd in; exec 3<a 4<b; read -r _ <&3; pause; await 'read -r _ <&4'; cat - a <&3"
    job = site.start(script).until_paused()
    (site.shared / "new").rename(site.shared / "in/a")
    (site.shared / "in/b").write_text("once the job reads this, a has been looked at too\n")
    assert job.finish().said == "2\n3\n4\n"


def test_without_birth_times_a_new_file_may_have_an_open_ones_inode(site, disk):
    site.shared = disk
    put(site.shared, {"in/a": "1\n2\n", "in/b": ""})
    script = "exec 3<in/a 4<in/b; read -r _ <&3; pause; await 'read -r _ <&4'; cat <&3"
    job = unasked(site, WITHOUT_BIRTH_TIMES).start(script).until_paused()
    (site.shared / "in/a").unlink()
    put(site.shared, {"in/a": "3\n4\n5\n", "in/b": "once the job reads this, a has been seen\n"})
    assert job.finish().said == "2\n"


def test_a_job_that_works_in_it_sees_what_someone_else_adds(site):
    put(site.shared, {"in/d/a": ""})
    (site.shared / "in/d").chmod(0o555)
    job = site.start("cd in/d; stat -fc %T . >&2; pause; await '[ -e new ]'").until_paused()
    (site.shared / "in/d").chmod(0o755)
    (site.shared / "in/d/new").touch()
    assert job.finish().complaints.startswith("tmpfs")


def test_it_stays_in_its_folder_if_someone_else_swaps_that_for_another(site):
    put(site.shared, {"in/d/a": "old", "next/a": "newer"})
    (site.shared / "in/d").chmod(0o555)
    job = site.start(f"cd in/d; pause; rmdir {SHARES_NO_MORE} || :; cat a").until_paused()
    (site.shared / "in/d").rename(site.shared / "in/earlier")
    (site.shared / "next").rename(site.shared / "in/d")
    assert job.finish().said == "old"


def test_a_file_that_it_has_mapped_shows_what_it_writes(site):
    program = """with open("in/a") as file:
    whole, *_, end = (mmap.mmap(file.fileno(), 0, prot=1, offset=at) for at in [0, 8192] * 30)
if not os.fork():
    os.pwrite(os.open("in/a", os.O_WRONLY), b"new", 8192)
    os._exit(0)
os.wait()
print(whole[8190:8196], end[:5], len(os.listdir("/proc/self/fd")))"""
    runs_as_unstaged(site, f"ulimit -n 80; {python(program)}", prepare="seq 3000 >in/a")


@pytest.mark.parametrize("has_birth_times", [True, False])
def test_its_open_file_shows_what_someone_else_appends(site, has_birth_times):
    site = site if has_birth_times else unasked(site, WITHOUT_BIRTH_TIMES)
    put(site.shared, {"in/a": "1\n"})
    job = site.start("exec 3<in/a; read -r _ <&3; pause; await 'read -r line <&3'; echo $line")
    job.until_paused()
    with (site.shared / "in/a").open("a") as file:
        file.write("2\n")
    assert job.finish().said == "2\n"


@pytest.mark.parametrize("path", ["in/a", "in"])
def test_others_see_its_lock(site, path):
    put(site.shared, {"in/a": ""})
    job = site.start(f"exec 3<{path}; flock -s 3; pause").until_paused()
    with pytest.raises(BlockingIOError):
        fcntl.flock(
            os.open(site.shared / path, os.O_RDONLY if path == "in" else os.O_RDWR),
            fcntl.LOCK_EX | fcntl.LOCK_NB,
        )
    job.finish()


@pytest.mark.parametrize("path", ["in", "in/f"])
def test_an_input_that_it_may_write_does_not_look_read_only(site, path):
    put(site.shared, {"in/f": ""})
    assert site.run(f"[ -r {path} ]; stat -fc %T in; [ -w {path} ]").stdout == "tmpfs\n"


@pytest.mark.parametrize(
    "script",
    [
        "for n in {1..30}; do : >$n; done; ln -s in/f link; echo 2 >link",
        "ln -s in/f link; for n in {1..30}; do touch .; done; echo 2 >link",
        "ln -s in/f link; ln -L link hard; echo 2 >hard",
    ],
)
def test_a_write_through_a_link_reaches_the_input(site, script):
    put(site.shared, {"in/f": "1\n"})
    site.run(script)
    assert texts(site.shared / "in") == {"f": "2\n"}


def test_links_to_an_input_leave_it_staged(site):
    put(site.shared, {"in/f": "1\n"})
    script = "ln -s in/f a; ln -sf in/f a; cp -a a b; touch -h a; stat -fc %T in"
    assert site.run(script).stdout == "tmpfs\n"


HALF_LISTED = """import ctypes, os
libc, folder = ctypes.CDLL(None), os.open("in", os.O_RDONLY)
libc.fdopendir.restype = libc.readdir.restype = ctypes.c_void_p
listing = ctypes.c_void_p(libc.fdopendir(folder))
while entry := libc.readdir(listing):
    if (name := ctypes.string_at(entry + 19).decode()).isdecimal():
        print(name)
        libc.unlinkat(folder, name.encode(), 0)
"""


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_job_that_empties_its_input_while_it_lists_it(site, disk, is_on_disk):
    if is_on_disk:
        site.shared, site.tier = site.tier, disk
    put(site.shared, {f"in/{number:0200}": "" for number in range(400)})
    names = os.listdir(site.shared / "in")
    assert site.run(f"{sys.executable} -ISc '{HALF_LISTED}'").stdout.split() == names
    assert os.listdir(site.shared / "in") == []


def test_a_write_to_another_hard_linked_file_leaves_an_input_staged(site):
    put(site.shared, {"in/params": "", "other": ""})
    for name in ("in/params", "other"):
        os.link(site.shared / name, site.shared / f"{os.path.basename(name)}2")
    assert site.run("echo new >other; stat -fc %T in").stdout == "tmpfs\n"


def test_a_list_in_an_input_may_grow_while_it_is_read(site):
    put(site.shared, {"in/todo": "a\nb\n"})
    script = "while read t; do echo $t; [ $t != a ] || echo again >>in/todo; done <in/todo"
    assert site.run(script).stdout.split() == ["a", "b", "again"]
