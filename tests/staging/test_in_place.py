"""A file that the job rewrote in place is never replaced, as another node may have it open."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from benchmarks import slowfs
from staging import listing, recovery
from staging.baseline import handle_of
from staging.contents import BLOCK_BYTES, Mover
from staging.journal import Journal
from staging.plan import LARGE_BYTES, Directory, Plan, Role
from staging.stage import Stage
from staging.tiers import Tier
from tests.staging.conftest import AS_USER
from tests.staging.test_nothing_is_lost import EARLY, patched
from tests.staging.trees import put, snapshot, texts, until

pytestmark = pytest.mark.slow

OLD = {"f": "old\n" * 50_000, "done": "yes\n"}
NEW = "yes new | head -c 100k"
# Each script, and the name that the file has in the end.
SCRIPTS = {
    "large": (f"{NEW} >f; truncate -s {LARGE_BYTES} f", "f"),
    "its marker goes": (f"rm done; {NEW} >f", "f"),
    "executable": (f"{NEW} >f", "f"),
    "read-only": (f"chmod u+w f; {NEW} >f; chmod u-w f", "f"),
    "renamed": (f"{NEW} >f; mv f g", "g"),
    "rotated": ("mv f g; echo next >f; echo last >>g", "g"),
    "its folder is made": (f"{NEW} >f; mkdir d; mv f d; mv d e; ln e/f e/g", "e/f"),
    "a folder takes its name": (f"mv f g; mkdir f; {NEW} >g", "g"),
    "separate": (f"{NEW} >f", "f"),
}
NO_ROOM = ["prlimit", "--fsize=1000000:unlimited", *AS_USER]
TOO_MUCH = "ulimit -S -f unlimited; yes | head -c 3M"


@pytest.mark.parametrize(
    ("name", "is_early"),
    [(name, False) for name in SCRIPTS] + [(name, True) for name in ("large", "renamed")],
)
def test_whoever_has_the_file_open_keeps_writing_to_it(site, tmp_path, name, is_early):
    script, last_name = SCRIPTS[name]
    for top in (site.out, plain := tmp_path / "plain"):
        put(top, OLD)
        (top / "f").chmod({"executable": 0o755, "read-only": 0o444}.get(name, 0o644))
    subprocess.run([*AS_USER, "bash", "-ec", script], cwd=plain, check=True)
    options = [*(EARLY if is_early else ["--out=out"]), *["--separate"] * (name == "separate")]
    with (site.out / "f").open("rb") as theirs:
        if is_early:
            job = site.start(f"cd out; {script}; touch ended; pause; rm ended", *options)
            job.until_paused()
            until((site.out / "ended").exists)
            job.finish()
        else:
            site.run(f"cd out; {script}", *options)
        assert os.path.samestat(os.fstat(theirs.fileno()), (site.out / last_name).stat())
    assert snapshot(site.out) == snapshot(plain)


@pytest.mark.parametrize("name", ["renamed", "rotated", "into a new folder", "with its folder"])
def test_so_also_where_links_are_refused(site, tmp_path, name):
    script, first_name, last_name = {
        "into a new folder": (f"{NEW} >f; mkdir d; mv f d", "f", "d/f"),
        "with its folder": ("chmod 600 old/f; mv old d", "old/f", "d/f"),
    }.get(name) or (SCRIPTS[name][0], "f", "g")
    for top in (site.out, plain := tmp_path / "plain"):
        put(top, OLD | {"old/f": OLD["f"]})
    subprocess.run([*AS_USER, "bash", "-ec", script], cwd=plain, check=True)
    refusing = (
        "import os; from staging import file_updater as f; f.link = lambda *_: os.link('', '')"
    )
    with (site.out / first_name).open("rb") as theirs:
        site.run(f"cd out; {script}", prefix=patched(refusing))
        assert os.path.samestat(os.fstat(theirs.fileno()), (site.out / last_name).stat())
    assert snapshot(site.out) == snapshot(plain)


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("mv running done; echo x >done", "done"),
        ("echo x >running; mv running done", "running"),
        ("echo x >running; mv running done; chmod 600 done", "running"),
    ],
)
def test_a_renamed_file_is_written_under_the_name_that_the_job_used(site, script, name):
    telling = """import os; from staging.contents import Mover
def append(*given, whole=Mover.append):
    print(*(name for name in os.listdir("out") if name[0] != "."), flush=True)
    whole(*given)
Mover.append = append"""
    put(site.out, {"running": "old\n"})
    inode = (site.out / "running").stat().st_ino
    assert site.run(f"cd out; {script}", prefix=patched(telling)).stdout.split() == [name]
    assert (texts(site.out), (site.out / "done").stat().st_ino) == ({"done": "x\n"}, inode)


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        ("rm done", "echo yes >done", {}),
        ("mv done running", "mv running done2", {}),
        ("echo no >done", "echo yes >done", {"done": ""}),
        ("echo no >done", "echo finished >done", {"done": ""}),
        ("exec 3<>f; rm done; sleep 0.03", ":", {}),
        ("echo no >done", ":", {"done": "no\n"}),
        (":", "rm done", {"done": "yes\n"}),
        (":", "echo again >new; mv new done", {"done": "yes\n"}),
    ],
)
def test_a_marker_stands_beside_half_a_file_only_if_it_did_for_the_job(site, before, after, left):
    put(site.out, OLD)
    site.run(f"cd out; {before}; {TOO_MUCH} >f; {after}", status=74, prefix=NO_ROOM)
    found = texts(site.out)
    assert (found.pop("f"), found.pop("running", ""), found) == ("y\n" * 500_000, "", left)
    assert site.stage("recover").stderr == ""
    assert (site.out / "f").stat().st_size == 3 << 20


def test_no_file_is_cut_short_once_another_has_failed(site):
    put(site.out, OLD)
    site.run(f"cd out; rm done; {TOO_MUCH} >new; {NEW} >f", status=74, prefix=NO_ROOM)
    assert texts(site.out) == OLD


def test_a_marker_that_is_renamed_and_touched_around_a_rewrite_keeps_its_content(site):
    put(site.out, OLD)
    site.run(f"cd out; mv done running; {NEW} >f; touch -d tomorrow running")
    assert texts(site.out) == {"f": "new\n" * 25_600, "running": OLD["done"]}


def test_a_folder_that_is_made_again_keeps_its_old_files_if_a_write_fails(site):
    put(site.out, {"f": OLD["f"], "d/w": OLD["f"]})
    script = f"cd out; {TOO_MUCH} >f; mv d d.old; mkdir d; echo new >d/w"
    site.run(script, status=74, prefix=NO_ROOM)
    assert OLD["f"] in texts(site.out).values()


@pytest.mark.parametrize(
    ("step", "meanwhile", "then"),
    [
        ("append", "echo bad | dd of=f bs=1 seek=9 conv=notrunc status=none", "cp ../good f"),
        ("append", "truncate -s 1100k f", "echo short >f"),
        ("copy_end", "sed s/old/bad/ ../good ../good 1<>f", "sed s/old/bad/ ../good >f"),
    ],
)
def test_a_file_that_the_job_changes_during_an_append_is_saved_right(site, step, meanwhile, then):
    """The job writes `f` while the flush waits before that step, and again while it waits after."""
    waits_once = f"""import os, time; from staging.contents import Mover
def pause(name):
    os.mkdir(path := "{site.tier}/" + name)
    while os.path.exists(path): time.sleep(0.01)
def step(*given, whole=Mover.{step}):
    Mover.{step} = whole
    pause("before")
    try: return whole(*given)
    finally: pause("after")
Mover.{step} = step"""
    put(site.shared, {"out/f": "old\n", "good": "old\n" + "new\n" * 300_000})
    script = f"""cd out; at() {{ until [ -e {site.tier}/$1 ]; do sleep 0.01; done; }}
tail -n+2 ../good >>f; at before; {meanwhile}; rmdir {site.tier}/before
at after; {then}; cat f; rmdir {site.tier}/after"""
    done = site.run(script, *EARLY, prefix=patched(waits_once))
    assert texts(site.out) == {"f": done.stdout}


@pytest.mark.parametrize("start", [1, BLOCK_BYTES, BLOCK_BYTES + 7, 2 * BLOCK_BYTES + 9])
def test_the_snapshot_for_an_append_holds_only_the_new_bytes(tmp_path, start):
    put(tmp_path, {"log": (log := os.urandom(2 * BLOCK_BYTES + 9))})
    with (tmp_path / "log").open() as source, (tmp_path / "end").open("w") as target:
        file, mover = (source.fileno(), listing.look_at(source.fileno())), Mover()
        digests = mover.digest_of_start(*file, start), mover.copy(*file, None)
        assert mover.copy_end(*file, start, target.fileno()) == digests
    assert (tmp_path / "end").read_bytes() == log[start:]


def test_a_hard_link_is_not_split_because_the_quota_is_used_up(site):
    over_quota = """from staging import file_saver
def link(*_): raise OSError(122, "over quota")
file_saver.link = link"""
    site.run("cd out; echo 1 >a; ln a b", status=74, prefix=patched(over_quota))
    site.stage("recover")
    assert (site.out / "a").samefile(site.out / "b")


def test_a_program_that_runs_on_this_node_is_replaced(site):
    shutil.copy("/bin/bash", program := site.out / "program")
    with subprocess.Popen([program, "-c", "read"], stdin=subprocess.PIPE):
        site.run(f"cd out; {NEW} >program")
    assert program.read_bytes() == b"new\n" * 25_600


@pytest.mark.parametrize("has_room", [True, False])
def test_a_file_in_a_read_only_folder_is_saved_while_the_job_runs(site, has_room):
    put(site.out / "locked", OLD)
    (site.out / "locked").chmod(0o555)
    no_room = patched("from staging import snapshots; snapshots.SMALL_SHARE = 0")
    job = site.start(f"{NEW} >out/locked/f; pause", *EARLY, prefix=AS_USER if has_room else no_room)
    job.until_paused()
    until(lambda: texts(site.out).get("locked/f") == "new\n" * 25_600)
    assert job.finish().complaints == ""


def test_a_file_that_is_rewritten_while_the_job_runs_is_sent_once(slow_site, tmp_path):
    put(out := slow_site.backing / "out", OLD)
    (tmp_path / "new").write_bytes(new := os.urandom(1 << 20) * 40)
    slow_site.tier = tmp_path / "disk"
    slow_site.tier.mkdir()
    script = f"pause; cat {tmp_path}/new >out/f; touch out/ended; pause"
    no_margin = "from staging import snapshots; snapshots.MARGIN_BYTES = 0"
    job = slow_site.start(script, *EARLY, prefix=patched(no_margin)).until_paused()
    job.resume().until_paused()
    until((out / "ended").exists)
    job.finish()
    assert (out / "f").read_bytes() == new
    assert slowfs.counts(slow_site.shared)["written"] < 1.5 * len(new)


def test_jobs_that_wrongly_say_that_they_write_separate_files_never_write_one_at_once(slow_site):
    put(out := slow_site.backing / "out", {"f": OLD["f"]})
    slowfs.control(slow_site.shared, "latency_us", 10_000)
    script = "yes {} | head -c 100k >out/f; pause"
    jobs = [slow_site.start(script.format(n), "--out=out", "--separate") for n in "123"]
    for job in [job.until_paused() for job in jobs]:
        job.resume()
    assert sorted(job.wait() for job in jobs) == [0, 74, 74]
    assert sorted(texts(out).values()) == [f"{n}\n" * 51_200 for n in "123"]


@pytest.mark.parametrize("tier", ["/dev/shm", None])
@pytest.mark.parametrize("after_crash", [False, True])
def test_without_birth_times_a_rewritten_file_is_told_from_a_new_one(
    site, monkeypatch, tier, after_crash
):
    """ext4 gives the new file the inode number of the one that was just removed."""
    entry = listing._entry
    monkeypatch.setattr(listing, "_entry", lambda *fields: entry(*fields)._replace(birth_ns=0))
    put(site.out, {"rewritten": "old", "replaced": "old"})
    for name in ("rewritten", "replaced"):
        os.link(site.out / name, site.shared / name)
    with tempfile.TemporaryDirectory(dir=tier) as folder:
        with tempfile.TemporaryFile(dir=folder) as file:
            if not handle_of(file.fileno(), listing.look_at(file.fileno())):
                pytest.skip("needs a file system with file handles")
        plan = Plan((Directory(Role.OUT, site.out),), (Path(folder),), always=True, room_mb=1)
        (stage := Stage(plan, "job", print)).prepare(None)
        (local := Path(stage.variables()["SFIT_OUT"])).joinpath("replaced").unlink()
        put(local, {"replaced": "new", "rewritten": "new"})
        if after_crash:
            stage.leave()
            recovery.recover(list(Journal.all_on(Tier(Path(folder)))), Mover())
        else:
            assert stage.finish()
    new = dict.fromkeys(("out/rewritten", "out/replaced", "rewritten"), "new")
    assert texts(site.shared) == new | {"replaced": "old"}
