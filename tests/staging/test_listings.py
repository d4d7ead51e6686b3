"""A job gets a copy's names in the order that the shared directory gives."""

import os
import subprocess
import sys
from functools import partial

import pytest

from staging.calls import seccomp
from staging.listing_order import MOST_UNSORTED
from tests.staging.conftest import Site
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, texts

can_hold = seccomp.HOLDS_ALL and seccomp.usable_flags()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_hold, reason="needs Linux 5.9, x86-64"),
]
needs_5_19 = pytest.mark.skipif(
    seccomp.can_be_interrupted(seccomp.usable_flags()), reason="needs Linux 5.19"
)

UNASKED = """from dataclasses import replace; from staging import launching, tiers
def run(plan, *more, whole=launching.run):
    unasked = (replace(one, is_asked=False) for one in plan.directories)
    return whole(replace(plan, directories=tuple(unasked)), *more)
launching.run, tiers.LOGIND_SEATS = run, "none"
"""
PYTHON = f"{sys.executable} -IS -c"
COPIES = 'to=$(mktemp -d); cp -rv data $to | cut -d" " -f1; rm -r $to'
LISTS = f"""
find data; ls -U data/a; {COPIES}
tar cf - data | tar tf -
{PYTHON} 'import glob; print(glob.glob("data/**", recursive=True))'
"""
MAKES = """
mkdir data/a data/b
for n in $(seq 40); do seq 1000 > data/a/$((n * 7 % 41)); : > data/b/x$((n * 11 % 41)); done
"""
FILES = {f"{folder}/{number * 7 % 41}": "x" for folder in "ab" for number in range(40)}


@pytest.fixture(params=["a disk", "RAM"])
def site(request, site, disk):
    """The tier and the shared directory are on file systems with different orders."""
    site = site if request.param == "RAM" else Site(site.tier, disk)
    site.run, site.start = (partial(one, prefix=patched(UNASKED)) for one in (site.run, site.start))
    return site


asked_or_not = pytest.mark.parametrize("patch", ["", UNASKED], ids=["asked", "unasked"])


def plainly(site, script):
    command = ["bash", "-ec", script]
    return subprocess.run(command, cwd=site.shared, check=True, capture_output=True, text=True)


@pytest.mark.parametrize("role", ["--in", "--out"])
@asked_or_not
def test_files_that_were_there(site, role, patch):
    put(site.shared / "data", FILES)
    done = site.run(f"stat -c %d data; {LISTS}", f"{role}=data", "--out=out", prefix=patched(patch))
    where, listed = done.stdout.split("\n", 1)
    assert (int(where), listed) == (site.tier.stat().st_dev, plainly(site, LISTS).stdout)


@asked_or_not
def test_files_that_the_job_makes(site, patch):
    lists = LISTS.replace(COPIES, "")  # a disk does not give the same inodes twice
    script = f"{MAKES}\n{lists}\nrm data/a/1*; : > data/a/new; {lists}"
    wanted = plainly(site, f"mkdir data; {script}").stdout
    plainly(site, "rm -r data; mkdir data")
    done = site.run(script, "--out=data", prefix=patched(patch))
    assert (done.stdout, done.stderr) == (wanted, "")


def test_a_program_that_needs_no_order_causes_no_save(site):
    script = f"mkdir data; {MAKES}\nls -l data/a data/b/* >/dev/null; rm -r data/b; pause"
    job = site.start(script, "--out=data").until_paused()
    assert texts(site.shared / "data") == {}
    job.finish()


def test_a_long_listing_survives_removals_a_fork_and_a_rewind(site):
    put(site.shared / "data", {f"{number:0200}": "" for number in range(700)})
    wanted = os.listdir(site.shared / "data")
    program = """
import os
folder = os.open("data", os.O_RDONLY)
assert os.listdir(folder) == os.listdir(folder)
listing = os.scandir("data")
print(first := next(listing).name, flush=True)
os.rename(f"data/{first}", "data/moved")
if not os.fork():
    print(*(one.name for one in listing), flush=True)
    os._exit(0)
os.wait()
os.unlink("data/moved")
for one in os.scandir("data"):
    os.unlink(one)
    if one.name.endswith("07"):
        os.listdir("data")
    print(one.name)
"""
    assert site.run(f"{PYTHON} '{program}'", "--out=data").stdout.split() == wanted + wanted[1:]
    assert os.listdir(site.shared / "data") == []


def test_a_folder_that_find_sorts_by_inode_on_some_file_systems(site):
    (site.shared / "data").mkdir()
    for number in range(MOST_UNSORTED + 1):
        os.mknod(site.shared / f"data/{number}")
    script = f"find data; {PYTHON} 'import os; print(os.listdir(\"data\"))'"
    wanted = plainly(site, script).stdout
    for patch in ("", UNASKED):
        assert site.run(script, "--in=data", "--out=out", prefix=patched(patch)).stdout == wanted


@pytest.mark.parametrize(
    "search", ["find . -xdev", "du -ax . | cut -f2", "tar c --one-file-system . | tar t"]
)
def test_a_search_that_stays_on_one_file_system_finds_the_staged_files(site, search):
    put(site.shared / "top", {"in/a": "", "out/old": ""})
    script = f"cd top; echo x > out/new; {search} | sort"
    done = site.run(script, "--in=top/in", "--out=top/out", prefix=patched(""))
    assert done.stdout == plainly(site, script).stdout
    assert done.stderr.count("on one file system only") == 2


def test_a_container_that_has_the_folder_at_another_path(site):
    put(site.shared / "data", FILES)
    (site.shared / "a view").mkdir()
    script = """unshare -Urm sh -ec 'mount --bind data/a "a view"; find "a view"'"""
    assert site.run(script, "--out=data").stdout == plainly(site, script).stdout


def test_a_job_that_keeps_listing_new_files_goes_back_to_the_shared_directory(site):
    deep = "out/$n/a/b/c/d/e/f"
    each = (
        f"mkdir -p {deep}; touch {deep}/{{x.tmp,y}} out/$n/z.tmp; find out/$n -name *.tmp -delete"
    )
    done = site.run(f"for n in $(seq 40); do {each}; done")
    assert [path[-1] for path in texts(site.out)] == ["y"] * 40
    assert "it often lists new files" in done.stderr
