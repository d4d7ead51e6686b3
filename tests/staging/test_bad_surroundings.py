"""Clean-ups, full tiers, lost mounts and broken logs around a job that does nothing wrong."""

import errno
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks import slowfs
from staging.calls import failed_writes
from staging.calls.needs import SHARES_NOW
from staging.journal import RUN_VARIABLE, Header, Journal, Mark
from staging.plan import Role
from staging.tiers import Tier
from tests.cluster.harness import until
from tests.staging.conftest import AS_USER, Site
from tests.staging.test_nothing_is_lost import patched
from tests.staging.test_recovery import kill
from tests.staging.trees import put, texts

YEAR_S = 365 * 86_400


def aged(path):
    os.utime(path, (time.time() - YEAR_S,) * 2)


@pytest.mark.slow
def test_a_clean_up_by_modification_time_deletes_nothing_that_is_shared(site):
    put(site.out, {"precious": "p"})
    aged(site.out / "precious")
    job = site.start("pause; printf 1 >out/new").until_paused()
    subprocess.run(["find", site.tier, "-type", "f", "-mtime", "+7", "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints
    (aside,) = site.out.glob(".sfit-aside-*")
    assert texts(site.out) == {"precious": "p", f"{aside.name}/new": "1"}


@pytest.mark.parametrize("which", [["-type", "f", "-mtime", "+7"], ["-mindepth", "1"]])
def test_a_clean_up_of_an_input_fails_the_job(site, which):
    put(site.shared, {"in/old": "o"})
    aged(site.shared / "in/old")
    job = site.start("pause; ls in", "--in=in").until_paused()
    subprocess.run(["find", site.tier, *which, "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints
    assert site.run("ls in", "--in=in").stdout == "old\n"


@pytest.mark.parametrize("which", [["-name", "*.dat"], ["-type", "f", "-size", "+50k"]])
@pytest.mark.parametrize("role", ["in", "out"])
def test_a_clean_up_by_name_or_size_fails_the_job_and_deletes_nothing_shared(site, role, which):
    put(site.out, files := {"d/old.dat": "o" * 60_000})
    job = site.start("pause; ls out/d", f"--{role}=out").until_paused()
    subprocess.run(["find", site.tier, *which, "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints
    assert texts(site.out) == files


@pytest.mark.slow
def test_a_clean_up_of_a_scratch_directory_fails_the_job(site):
    job = site.start("head -c 1M /dev/zero >tmp/f; pause", "--scratch=tmp", "--flush-every=0.05")
    job.until_paused()
    (claim,) = site.tier.glob("*/claims/*")
    until(lambda: int(claim.read_text()) % (1 << 30) == 1023 << 20)  # so the file has been seen
    subprocess.run(["find", site.tier, "-name", "f", "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints


def test_a_job_fails_if_the_tier_of_its_scratch_directory_is_emptied(site):
    job = site.start("echo 1 >tmp/f; pause", "--scratch=tmp").until_paused()
    subprocess.run(["rm", "-r", *site.tier.iterdir()], check=True)
    assert "something deleted files" in job.finish(status=74).complaints


@pytest.mark.slow
def test_a_clean_up_of_a_new_file_is_noticed_also_after_a_removal_in_a_container(site):
    put(site.out, {"old": ""})
    noting = """from staging.clean_ups import RemovalWatch as Watch
Watch.note_made = lambda *a, note=Watch.note_made: (note(*a), print("paused", flush=True))"""
    script = "unshare -rm rm out/old; echo 1 >out/new; until read -rt 1; do touch -c out/new; done"
    job = site.start(script, prefix=patched(noting)).until_paused()
    subprocess.run(["find", site.tier, "-name", "new", "-delete"], check=True)
    assert "something deleted files" in job.finish(status=74).complaints


@pytest.mark.slow
def test_renames_that_race_for_one_name_are_no_clean_up(site):
    racing = """import os
names = os.listdir()
for rank in range(4):
    if not os.fork():
        for name in names[rank::4]: os.rename(name, "last")
        os._exit(0)
for rank in range(4): os.wait()"""
    put(site.out, dict.fromkeys(map(str, range(600)), ""))
    job = site.start(f"cd out; pause; {sys.executable} -c '{racing}'").until_paused()
    subprocess.run(["du", "-s", site.tier], check=True, capture_output=True)
    job.finish()
    assert os.listdir(site.out) == ["last"]


def test_a_job_may_delete_its_files_while_someone_looks_through_the_tier(site):
    put(site.out, dict.fromkeys(("a", "b", "c", "d/e", "moved", "f", "g"), ""))
    contained = "unshare -rm sh -c 'mount --rbind . /mnt; rm /mnt/f g'"
    job = site.start(f"cd out; pause; rm -r a d; mv b c; mv moved ..; {contained}").until_paused()
    subprocess.run(["du", "-s", site.tier], check=True, capture_output=True)
    job.finish()
    assert texts(site.shared) == {"out/c": "", "moved": ""}


def need_counters():
    if (counter := failed_writes.counter(os.getpid())) is None:
        pytest.skip("the kernel has no tracepoints")
    os.close(counter)


def counters_of(job):
    links = []
    for descriptor in Path(f"/proc/{job.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return links.count("anon_inode:[perf_event]")


def test_a_job_sees_the_room_of_the_shared_file_system(small_tier, ram):
    script = "df --output=size out; fallocate -l 70M out/f && exit 9; rm out/f; stat -c %d out"
    plain = subprocess.check_output(["df", "--output=size", small_tier], text=True)
    assert Site(small_tier, ram).run(script).stdout == f"{plain}{ram.stat().st_dev}\n"


@pytest.mark.parametrize("frees", ["rm out/old", ": >out/old"])
def test_a_job_can_allocate_the_room_that_it_has_freed(small_tier, ram, frees):
    resize(small_tier, "100M")
    put((site := Site(small_tier, ram)).out, {"old": "x" * (50 << 20)})
    site.run(f"{frees}; fallocate -l 70M out/f; rm out/f")


def test_it_can_allocate_on_a_file_system_that_gives_no_size(small_tier, ram):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=0", "none", small_tier], check=True)
    try:
        Site(small_tier, ram).run("fallocate -l 70M out/f; rm out/f")
    finally:
        subprocess.run(["umount", "--lazy", small_tier], check=True)


def test_it_can_allocate_more_than_its_tier_holds_in_the_top_of_a_file_system(site, small_tier):
    site.tier = small_tier
    site.out.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100M", "none", site.out], check=True)
    try:
        assert site.run("fallocate -l 70M out/f; stat -c %d out").stdout.split() == [
            str(small_tier.stat().st_dev)
        ]
        assert (site.out / "f").stat().st_size == 70 << 20
    finally:
        subprocess.run(["umount", "--lazy", site.out], check=True)


def resize(tier, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", tier], check=True)


def test_a_failed_write_elsewhere_does_not_fail_a_job_whose_tier_has_room(site, small_tier):
    need_counters()
    site.tier = small_tier
    resize(small_tier, "8G")
    (site.shared / "elsewhere").symlink_to("/dev/full")
    site.run("echo 1 >out/f; echo 2 >elsewhere || true", prefix=[])
    assert texts(site.out) == {"f": "1\n"}


@pytest.mark.slow
def test_failed_writes_are_counted_only_while_the_tier_has_little_room(site, small_tier):
    need_counters()
    site.tier = small_tier
    resize(small_tier, "8G")
    script = "exec 3>out/f; pause; echo 1 >&3; /bin/echo 2 >&4 || true"
    opened_before = ["sh", "-c", 'exec "$@" 4>/dev/full', "sh"]
    job = site.start(script, prefix=opened_before).until_paused()
    assert not counters_of(job)
    for size, is_counting in (("1G", True), ("8G", False), ("1G", True)):
        resize(small_tier, size)
        until(lambda wanted=is_counting: bool(counters_of(job)) == wanted)
    assert "was full" in job.finish(status=74).complaints


@pytest.mark.slow
@pytest.mark.parametrize(("file", "status"), [("out/f", 74), ("/dev/full", 0)])
def test_a_failed_write_is_noticed_although_the_tier_is_never_seen_full(
    site, small_tier, file, status
):
    need_counters()
    site.tier = small_tier
    never_full = """from staging import tiers
tiers.Tier.is_full = tiers.is_nearly_full = tiers.is_filling = lambda _: False
import time
from staging.calls.failed_writes import FailedWrites as F
F.add = lambda *given, add=F.add: (add(*given), time.sleep(0.3))  # the next message is read late"""
    script = f"touch out/done; head -c 30M /dev/zero >{file} || sleep 0.3"
    site.run(script, status=status, prefix=patched(never_full)[len(AS_USER) :])
    assert (site.out / "done").exists() == (not status)


@pytest.mark.slow
def test_a_job_leaves_a_tier_that_another_is_filling_before_it_is_full(site, small_tier):
    site.tier = small_tier
    job = site.start("exec 3>out/f; echo 1 >&3; pause; head -c 30M /dev/zero >&3").until_paused()
    put(small_tier, {"filler": bytes(37 << 19)})
    until(lambda: not site.journals)
    job.finish()
    assert (site.out / "f").read_bytes() == b"1\n" + bytes(30 << 20)


@pytest.mark.slow
def test_a_failed_write_to_a_deleted_file_is_noticed(site, small_tier):
    site.tier = small_tier
    fill = "exec 3>tmp/f; rm tmp/f; sleep 0.6; head -c 30M /dev/zero >&3 || true; pause"
    job = site.start(fill, "--scratch=tmp").until_paused()
    until(lambda: (site.journals[0] / Mark.FILLED).exists())
    assert "was full" in job.finish(status=74).complaints


def test_copies_do_not_look_unused_to_a_purge_by_access_time(site):
    put(site.out, {"old": "o"})
    aged(site.out / "old")
    assert site.run("find out -atime +7; mv out/old out/moved").stdout == ""
    assert (site.out / "moved").stat().st_atime > time.time() - 3600


@pytest.mark.slow
def test_a_copy_that_lost_its_header_is_not_thrown_away(site):
    kill(site, site.start("printf 1 >out/result; pause").until_paused())
    (journal,) = site.journals
    (journal / "header.json").unlink()
    site.run("true")
    assert "lost its header" in site.stage("recover", status=74).stderr
    assert texts(journal / "data") == {"result": "1"}


@pytest.mark.slow
def test_a_job_whose_tier_runs_out_of_inodes_goes_on_with_the_shared_directory(site, small_tier):
    site.tier = small_tier
    subprocess.run(["mount", "-o", "remount,nr_inodes=40", small_tier], check=True)
    assert "storage is nearly full" in site.run("touch out/{1..50}").stderr
    assert len(texts(site.out)) == 50


@pytest.mark.slow
def test_a_job_that_fills_a_small_tier_with_small_files_goes_on(site, small_tier):
    site.tier = small_tier
    site.run("for n in {1..300}; do head -c 100k /dev/zero >out/$n; done")
    assert [one.stat().st_size for one in site.out.iterdir()] == [100 << 10] * 300


@pytest.mark.slow
def test_a_job_that_frees_room_after_a_failed_write_still_fails(site, small_tier):
    """It holds a lock, so that the copy cannot be given up in time."""
    site.tier = small_tier
    fill = "head -c 3M /dev/zero >out/tmp; head -c 30M /dev/zero >out/result || true"
    done = site.run(f"exec 3>out/lock; flock 3; {fill}; rm out/tmp", status=74)
    assert "was full" in done.stderr


@pytest.mark.slow
def test_a_damaged_copy_is_set_aside_once_and_with_the_jobs_other_outputs(site):
    put(site.shared, {"out/old": "o", "flags/old": "o"})
    os.utime(site.out / "old", (time.time() - YEAR_S,) * 2)
    steps = f"for n in 1 2; do echo $n >out/result; rmdir {SHARES_NOW} || true; done"
    job = site.start(f"pause; {steps}; touch flags/done", "--out=out", "--out=flags").until_paused()
    subprocess.run(["find", site.tier, "-type", "f", "-mtime", "+7", "-delete"], check=True)
    job.finish(status=74)
    (aside,) = site.out.glob(".sfit-aside-*")
    assert texts(aside) == {"result": "2\n"}
    assert texts(site.shared / "flags") == {"old": "o", f"{aside.name}/done": ""}


@pytest.mark.slow
def test_an_open_file_leaves_a_tier_that_is_filling_up(site, small_tier):
    site.tier = small_tier
    subprocess.run(["mount", "-o", "remount,nr_inodes=100", small_tier], check=True)
    wait = 'while [ "$(stat -fc %T out)" = tmpfs ]; do sleep 0.05; done'
    job = site.start(f"exec 3>out/f; echo 1 >&3; pause; {wait}; head -c 30M /dev/zero >&3")
    job.until_paused()
    put(small_tier, {f"{n}": "" for n in range(os.statvfs(small_tier).f_favail - 6)})
    assert "storage is nearly full" in job.finish().complaints
    assert (site.out / "f").read_bytes() == b"1\n" + bytes(30 << 20)


@pytest.mark.slow
def test_a_full_scratch_directory_fails_the_job(site, small_tier):
    site.tier = small_tier
    done = site.run("head -c 30M /dev/zero >tmp/f || true", "--scratch=tmp", status=74)
    assert "was full" in done.stderr


@pytest.mark.slow
def test_nothing_is_saved_under_a_bare_mount_point(tmp_path, ram, mount_slow):
    backing, at = tmp_path / "backing", tmp_path / "slow"
    with mount_slow(backing, at) as shared:
        site = Site(shared, ram)
        kill(site, site.start("printf 1 >out/result; pause").until_paused())
    assert "not mounted" in site.stage("recover", status=74).stderr
    with mount_slow(backing, at):
        site.stage("recover")
    assert texts(backing / "out") == {"result": "1"}


@pytest.mark.slow
def test_a_directory_gives_way_to_a_link_only_once_its_files_are_saved(slow_site):
    put(out := slow_site.backing / "out", {"latest/f": "precious"})
    job = slow_site.start(
        "cd out; cp -r latest run1; rm -r latest; ln -s run1 latest; pause"
    ).until_paused()
    slowfs.control(slow_site.shared, "write_errno", errno.EDQUOT)
    job.finish(status=74)
    assert texts(out) == {"latest/f": "precious"}
    slowfs.control(slow_site.shared, "write_errno", 0)
    slow_site.stage("recover")
    assert (os.readlink(out / "latest"), texts(out / "run1")) == ("run1", {"f": "precious"})


@pytest.mark.slow
def test_a_result_that_is_written_again_is_saved_though_the_old_one_was_deleted(site):
    put(site.out, {"result": "same"})
    job = site.start("pause; printf same >out/result").until_paused()
    (site.out / "result").unlink()
    job.finish()
    assert texts(site.out) == {"result": "same"}


def test_a_log_that_cannot_be_written_stops_neither_the_job_nor_its_flush(site):
    (site.shared / "in").mkdir()
    os.mknod(site.shared / "in/socket", 0o140600)
    with open("/dev/full", "w") as log:
        site.run("printf 1 >out/f", "--in=in", "--out=out", stdout=log, stderr=log)
    assert texts(site.out) == {"f": "1"}


def test_a_job_that_a_stopped_job_submitted_does_not_hold_up_its_files(ram):
    (tier := Tier(ram)).prepare()
    journal = Journal.create(tier, "job1.0.n1", 0)
    journal.begin(Header(role=Role.OUT, shared="/out", inode=1, kept=True))
    journal.unlock()
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = ["/bin/sh", "-c", "echo started; read -r _"]
    with subprocess.Popen(command, env={RUN_VARIABLE: journal.run}, **pipes) as submitted:
        assert submitted.stdout.readline()
        assert not journal.is_in_use()


CLEANS_WHILE_COPYING = """import subprocess; from staging import copier
def in_parallel(work, paths, whole=copier.in_parallel):
    done = whole(work, paths)
    subprocess.run("find {tier}/*/runs -type f {test} -delete", shell=True)
    return done
copier.in_parallel = in_parallel"""


@pytest.mark.parametrize("role", ["in", "out"])
@pytest.mark.parametrize("test", ["-mtime +7", "-name old"])
def test_a_directory_stays_shared_if_a_clean_up_meets_its_stage_in(site, role, test):
    put(site.out, {"d/old": "1\n"})
    os.utime(site.out / "d/old", (1e9, 1e9))
    cleaning = patched(CLEANS_WHILE_COPYING.format(tier=site.tier, test=test))
    done = site.run("cat out/d/old", f"--{role}=out", prefix=cleaning)
    assert done.stdout == "1\n"
    assert "is not staged: something deleted files" in done.stderr
