"""The network is used before an input can be copied, and while the job writes a large file."""

import json
import os
import subprocess

import pytest

from benchmarks import slowfs
from staging import read_ahead
from staging.contents import SPAN_BYTES
from staging.plan import LARGE_BYTES
from tests.staging.conftest import run_to_end
from tests.staging.test_nothing_is_lost import BIG, patched
from tests.staging.trees import put, snapshot, until

pytestmark = pytest.mark.slow

# However slow the machine, a file then counts as growing, and no early flush takes it.
STILL_GROWING = patched("""from staging import background
background.FIRST_PAUSE_S, background.FOLLOW_FACTOR = 1000, 100_000""")


def written(site):
    return slowfs.counts(site.shared)["written"]


def until_followed(site):
    put(site.backing, {"a": BIG, "b": BIG[::-1]})
    script = f'mkdir out/d; f=$PWD/out/d/f; cd {site.backing}; cp a $f; pause; eval "$(cat then)"'
    job = site.start(script, prefix=STILL_GROWING).until_paused()
    until(lambda: written(site) > SPAN_BYTES)
    return job


@pytest.mark.parametrize(
    "then",
    ["cat b >>$f", "head -c 1500k b 1<>$f", "truncate -s 17000k $f", "truncate -s 9 $f", "rm $f"],
)
def test_a_large_file_is_copied_before_any_flush_and_saved_as_the_job_left_it(slow_site, then):
    put(top := slow_site.backing, {"then": then, "expected/f": BIG})
    job = until_followed(slow_site)
    assert not (top / "out/d").exists()
    subprocess.run(f"f=expected/f; {then}", shell=True, cwd=top, check=True)
    job.finish()
    assert snapshot(top / "out/d") == snapshot(top / "expected")
    assert os.listdir(top / "out") == ["d"]
    assert written(slow_site) < len(BIG) * (2.2 if ">>" in then else 1.2)


def test_the_copy_of_a_file_that_the_job_deletes_is_dropped_before_any_flush(site):
    put(site.shared, {"a": BIG})
    job = site.start("cp a out/f; pause; rm out/f; pause", prefix=STILL_GROWING).until_paused()
    until(lambda: list(site.out.glob(".sfit-tmp-*")))
    job.resume().until_paused()
    until(lambda: not list(site.out.glob(".sfit-tmp-*")))
    job.finish()


def test_recovery_leaves_no_part_of_a_file_that_was_being_followed(slow_site):
    until_followed(slow_site).kill_all()
    until(lambda: "running" not in slow_site.stage("status", "--tier", slow_site.tier).stdout)
    slow_site.stage("recover", "--tier", slow_site.tier)
    assert (slow_site.backing / "out/d/f").read_bytes() == BIG
    assert os.listdir(slow_site.backing / "out") == ["d"]


def test_a_file_is_saved_whole_after_following_it_failed(slow_site):
    put(top := slow_site.backing, {"a": BIG})
    slowfs.control(slow_site.shared, "write_errno", 122)
    job = slow_site.start(f"cp {top}/a out/f; pause", prefix=STILL_GROWING).until_paused()
    until(lambda: list(top.glob("out/.sfit-tmp-*/file")))
    slowfs.control(slow_site.shared, "write_errno", 0)
    job.finish()
    assert ((top / "out/f").read_bytes(), os.listdir(top / "out")) == (BIG, ["f"])


def test_only_an_input_with_no_cached_copy_is_read_ahead(slow_site, monkeypatch):
    put(slow_site.backing, {"old/f": BIG[: 1 << 20], "new/d/f": BIG[: 2 << 20]})
    slow_site.run("true", "--in=old")
    os.mkfifo(slow_site.backing / "new/pipe")
    (area,) = slow_site.tier.iterdir()
    area.rename(area.with_name(f"slurmfit-{os.geteuid()}"))
    inputs = [str(slow_site.shared / name) for name in ("old", "new")]
    before = slowfs.counts(slow_site.shared)["read"]
    monkeypatch.setattr(read_ahead, "MOST_SECONDS", 100)
    read_ahead.start(["--in", inputs[0], f"--in={inputs[1]}"])
    until(lambda: slowfs.counts(slow_site.shared)["read"] - before >= 2 << 20)
    read_ahead.stop()
    assert slowfs.counts(slow_site.shared)["read"] - before == 2 << 20


def without_always(site, script, *options):
    command = site.command(script, "--in=in", "--json", *options)
    done = run_to_end([word for word in command if word != "--always"], site.shared)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stderr.splitlines()[-1])[0]


def put_large_input(top, small_files=0):
    put(top, {"in/d/large": "x"} | {f"in/{number}": "x" for number in range(small_files)})
    with (top / "in/d/large").open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 2 * LARGE_BYTES)


def test_a_few_large_inputs_are_read_into_the_page_cache_while_the_job_runs(site, disk):
    put_large_input(site.shared, small_files=1)
    cached = "$(fincore -bno RES in/d/large)"
    outcome = without_always(
        site, f"until (({cached} > {LARGE_BYTES * 3 // 2})); do sleep 0.01; done"
    )
    assert (outcome["tier"], "page cache" in outcome["unstaged"]) == (None, True)


def test_an_output_inside_such_an_input_is_not_read(site, disk):
    put_large_input(site.shared)
    put(site.shared, {"in/a/old": ""})
    with (site.shared / "in/a/old").open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 2 * LARGE_BYTES)
    script = f"is_read() {{ (($(fincore -bno RES $1) > {read_ahead.MOST_BYTES * 3 // 2})); }}"
    script += "; until is_read in/d/large; do sleep 0.01; done; ! is_read in/a/old"
    without_always(site, script, "--out=in/a")


def test_large_inputs_are_copied_if_there_are_many_small_ones_too(site, disk):
    put_large_input(site.shared, small_files=2)
    assert without_always(site, "true")["tier"]


def test_large_inputs_are_copied_if_the_file_system_forgets_them_at_each_open(slow_site):
    put_large_input(slow_site.backing)
    slowfs.control(slow_site.shared, "bw_mb", 0)
    assert without_always(slow_site, "true")["tier"]


def test_large_inputs_that_do_not_fit_in_ram_go_to_a_disk(site, ram, mount_slow, small_tier, disk):
    put_large_input(ram)
    with mount_slow(ram, site.shared / "slow", "bw_mb=0") as site.shared:
        site.tier = small_tier
        assert without_always(site, "true", f"--tier={disk}")["tier"] == str(disk)
