"""Programs must not be able to tell, and neither must whoever reads the results."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.staging.conftest import AS_USER, SFIT
from tests.staging.trees import put, snapshot, texts

PYTHON = f"{sys.executable} -c"
COPY_IN_C = """#include <stdio.h>
int main(int c, char **v) { FILE *a = fopen(v[1], "r"), *b = fopen(v[2], "w");
for (int x; (x = getc(a)) != EOF;) putc(x, b); return fclose(b); }"""
PROGRAMS = {
    "static": "../copy $PWD/old.txt $PWD/copied; cp ../copy . && ./copy old.txt again",
    "python": f"""{PYTHON} 'import pathlib, shutil; shutil.copytree("d", "e"); shutil.move("d", "f")
print(sorted(pathlib.Path().rglob("*")), pathlib.Path("old.txt").stat().st_mtime_ns)'""",
    "mmap": f"""{PYTHON} 'import mmap; m = mmap.mmap((f := open("old.txt", "r+b")).fileno(), 0)
m[0] = m[0] ^ 32; m.close()'""",
    "sqlite": f"""{PYTHON} 'import sqlite3; c = sqlite3.connect("db", isolation_level=None)
c.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (42)")
print(sqlite3.connect("db").execute("SELECT * FROM t").fetchall()); c.close()'""",
    "git": """export GIT_{AUTHOR,COMMITTER}_{NAME=t,EMAIL=t,DATE=2020-01-01T00:00:00}
git init -q; git add .; git commit -qm one; git mv d e; git commit -qm two; git fsck; git log
rm .git/index""",
    "tar": "tar cf ../$$.tar d old.txt; mkdir x; tar xpf ../$$.tar -C x; tar df ../$$.tar -C x",
    "rsync": "rsync -aH d/ e/; rm d/a; rsync -aH --delete d/ e/; rsync -aHni d/ e/",
    "closed": "mkdir -p n/m; echo x >n/m/f; chmod 0 n/m/f n/m old.txt; chmod 500 n",
    "read-only": "cd locked; chmod u+w .; echo x >new; rm old; mkdir d; chmod u-w .",
    "kinds": "rm -r d old.txt; echo x >d; mkdir old.txt; ln -s ../d old.txt/l; mkfifo pipe",
    "odd names": r"""for n in 'a b' $'a\nb' $'\xff\xfe' -rf '*' $(printf 'x%.0s' {1..255}); do
mkdir -- "$n"; echo "$n" >"./$n/$n"; done; echo more >>$'old\n\xff'""",
}


@pytest.fixture(scope="module")
def static_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("static") / "copy"
    subprocess.run(
        ["cc", "-static", "-xc", "-o", program, "-"], input=COPY_IN_C.encode(), check=True
    )
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_behave_the_same(site, static_program, name):
    shutil.copy(static_program, site.shared)
    plain = site.shared / "plain"
    for top in (site.out, plain):
        put(top, {"old.txt": "old", "d/a": "a", "d/b": "b", "locked/old": "", "old\n\udcff": "x"})
        os.link(top / "d/b", top / "d/c")
        os.utime(top / "old.txt", ns=(0, 1234567890123456789))
        (top / "locked").chmod(0o555)
    direct = subprocess.check_output(
        [*AS_USER, "bash", "-ec", PROGRAMS[name]], cwd=plain, text=True
    )
    staged = site.run(f"[ $(stat -fc %T .) = tmpfs ]\n{PROGRAMS[name]}", "--out=.", cwd=site.out)
    assert (staged.stdout, staged.stderr) == (direct, "")
    assert snapshot(site.out) == snapshot(plain)
    assert site.journals == []


@pytest.mark.slow
@pytest.mark.parametrize("before", [[], ["--state", "unused"]])
def test_the_program_gets_no_setting_that_sfit_makes_for_itself(site, before):
    command = site.command("echo ${OMP_WAIT_POLICY-unset}")
    after_sfit = command.index(SFIT) + 1
    command[after_sfit:after_sfit] = before
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    assert subprocess.check_output(command, cwd=site.shared, env=env) == b"unset\n"


def test_times_and_holes_are_kept_both_ways(site):
    with (site.out / "sparse").open("wb") as file:
        file.seek(40 << 30)
        file.write(b"far")
    script = "stat -c %b sparse; cp sparse second; mkdir d; touch -d @1000 second d"
    script += "; touch -d @2000 sparse"
    assert int(site.run(f"cd out; {script}").stdout) < 1000
    for name, time in {"second": 1000, "d": 1000, "sparse": 2000}.items():
        assert ((status := (site.out / name).stat()).st_mtime, status.st_blocks < 1000) == (
            time,
            True,
        )
    with (site.out / "second").open("rb") as file:
        file.seek((40 << 30) - 1)
        assert file.read() == b"\0far"


def test_files_that_the_job_left_alone_are_not_written(site):
    put(site.out, {"same": "1", "changed": "2"})
    before = (site.out / "same").stat()
    site.run("cat out/same >>out/changed")
    assert ((site.out / "same").stat().st_ctime_ns, texts(site.out)["changed"]) == (
        before.st_ctime_ns,
        "21",
    )


def test_a_replaced_file_keeps_its_extended_attributes(site):
    put(site.out, {"f": "1"})
    os.setxattr(site.out / "f", "user.origin", b"lab")
    site.run("echo 2 >>out/f")
    assert os.getxattr(site.out / "f", "user.origin") == b"lab"


def test_links_out_of_the_tree_work_and_are_never_followed_by_us(site):
    put(site.shared, {"elsewhere/precious": "p", "out/d/precious": "d"})
    (site.out / "link").symlink_to("../elsewhere")
    site.run("cd out; echo w >link/through; rm link; rm -r d; ln -s ../elsewhere d; ln -s /etc e")
    assert texts(site.shared / "elsewhere") == {"precious": "p", "through": "w\n"}
    assert {path.name: os.readlink(path) for path in site.out.iterdir()} == {
        "d": "../elsewhere",
        "e": "/etc",
    }


@pytest.mark.parametrize(
    "change", ["mv f g", "mv d e", "mv f g; echo more >>g", "head -c 1M /dev/zero >f", "cp -a f g"]
)
def test_acls_and_attributes_are_as_without_staging(site, tmp_path, change):
    site.tier = tmp_path / "disk"
    site.tier.mkdir()
    plain = site.shared / "plain"
    out, same = site.backing / "out", site.backing / "plain"
    for top in (out, same):
        put(top, {"f": "1", "d/f": "2"})
        protect = "setfacl -m u:0:rwx,g::- f d d/f; setfattr -n user.k -v v f d d/f"
        protect += "; setfacl -dm u:0:r d"
        subprocess.run(protect, shell=True, cwd=top, check=True)
    subprocess.run(change, shell=True, cwd=plain, check=True)
    site.run(f"cd out; {change}")
    assert snapshot(out) == snapshot(same)
    assert sum(len(facts[2]) >= 2 for facts in snapshot(out).values()) >= 3


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
def test_a_setgid_folder_gives_its_group_and_acl_only_where_it_would_unstaged(site):
    script = """echo 1 >a; chmod 640 a; mv a $0; echo 2 >$0/b; echo 3 >$0/c; mkdir $0/d $0/e $0/f
chgrp 0 $0/c $0/e; chmod g-s $0/d"""
    (site.shared / "plain").mkdir()
    for folder in (site.out, site.shared / "plain"):
        os.chown(folder, -1, 4321)
        folder.chmod(0o2775)
        subprocess.run(["setfacl", "-dm", "u:4321:rwx", folder], check=True)
    subprocess.run(["bash", "-ec", script, "plain"], cwd=site.shared, check=True)
    site.run(script.replace("$0", "out"), prefix=[])
    plain, staged = (
        subprocess.check_output(["getfacl", *"abcdef"], cwd=site.shared / name, text=True)
        for name in ("plain", "out")
    )
    assert staged == plain


def test_an_input_shows_its_attributes(site):
    put(site.shared, {"in/f": "1"})
    os.setxattr(site.shared / "in/f", "user.origin", b"lab")
    assert site.run("getfattr --only-values -n user.origin in/f", "--in=in").stdout == "lab"


def test_a_renamed_file_is_still_the_same_file_and_a_link_from_outside_follows_it(site):
    put(site.out, {"f": "1", "big": "x" * (1 << 20)})
    for name in ("f", "big"):
        os.link(site.out / name, site.shared / name)
    site.run("cd out; mv f g; yes | head -c 2M >big")
    assert (site.out / "g").samefile(site.shared / "f")
    assert (site.shared / "big").stat().st_size == 2 << 20


def test_a_path_of_over_4096_bytes_is_saved_copied_in_and_deleted(site):
    name = "d" * 200
    site.run(f"cd out; for _ in {{1..30}}; do mkdir {name}; cd {name}; done; echo deep >f")
    show = "find out -name f -execdir cat {} +"
    assert subprocess.check_output(show, shell=True, cwd=site.shared) == b"deep\n"
    done = site.run(f"stat -fc %T out; {show}; rm -r out/d*")
    assert (done.stdout, os.listdir(site.out), site.journals) == ("tmpfs\ndeep\n", [], [])
