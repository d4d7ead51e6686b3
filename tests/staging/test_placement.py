"""Tiers, claims, the cache, and running unstaged."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import suppress
from unittest.mock import Mock

import pytest

from benchmarks import slowfs
from staging import listing
from staging.contents import SPAN_BYTES, Mover
from staging.errors import StagingError
from staging.listing import look_at, space_for
from staging.plan import Directory, Plan, Role
from staging.stage import Stage
from tests.staging.conftest import AS_USER, PATIENCE_S, SFIT
from tests.staging.trees import put, texts

MB = 1 << 20
NO_NAMESPACES = [
    "unshare",
    "-r",
    "sh",
    "-c",
    'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"',
]
NO_NAMESPACES += ["-", "setpriv", "--bounding-set=-all"]


def outcomes(site, *options, script="true"):
    return json.loads(site.run(script, "--json", *options).stderr.splitlines()[-1])


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd")
def test_systemd_tmpfiles_deletes_a_cached_input_only_while_it_is_idle(site):
    def clean_up():
        rule = f"e {site.tier} - - - 0"
        subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)

    put(site.shared, {"in/f": "1"})
    job = site.start("pause; cat in/f", "--in=in").until_paused()
    clean_up()
    assert job.finish().said == "1"
    clean_up()
    assert not texts(site.tier)


@pytest.mark.slow
def test_each_directory_goes_to_the_fastest_tier_with_room(site, small_tier, tmp_path):
    site.tier, disk = small_tier, tmp_path / "disk"
    disk.mkdir()
    put(site.shared, {"small/f": bytes(MB), "large/f": b"x" * 30 * MB})
    found = outcomes(site, f"--tier={disk}", "--in=large", "--in=small")
    assert [one["tier"] for one in found] == [str(disk), str(small_tier)]


@pytest.mark.slow
def test_room_that_another_job_has_claimed_is_not_free(site, small_tier):
    site.tier = small_tier
    first = site.start("pause", "--scratch=a", "--room=12M").until_paused()
    done = site.run("echo 1 >out/f", "--out=out", "--room=12M")
    assert "out is not staged" in done.stderr
    assert "it needs 12 MB, and 7 are free" in done.stderr
    assert texts(site.out) == {"f": "1\n"}
    first.kill_all()
    assert outcomes(site, "--out=out", "--room=12M")[0]["tier"]
    assert not list(small_tier.glob("*/claims/*"))


@pytest.mark.parametrize(
    ("link", "target"), [("slurmfit-1/claims", "thesis/claims"), ("slurmfit-1", "thesis")]
)
def test_a_link_in_another_users_folder_on_the_tier_deletes_nothing(site, link, target):
    put(site.shared, {"thesis/claims/chapter": "years of work"})
    (site.tier / link).parent.mkdir(exist_ok=True)
    (site.tier / link).symlink_to(site.shared / target)
    assert outcomes(site, "--out=out")[0]["tier"]
    assert texts(site.shared / "thesis") == {"claims/chapter": "years of work"}


def test_a_tier_in_ram_counts_against_the_memory_limit(site, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10")
    put(site.shared, {"in/f": b"x" * 8 * MB})
    assert "of RAM, and the job can spare 5" in outcomes(site, "--in=in")[0]["unstaged"]


def test_a_missing_tier_is_named_and_the_other_keeps_the_input(site):
    put(site.shared, {"in/f": bytes(MB)})
    assert "--tier typo is not a folder" in site.run("true", "--tier=typo", "--in=in").stderr
    status = site.stage("status", "--tier", site.tier).stdout
    assert "1.0 MB of earlier jobs' inputs, kept for reuse" in status


def test_a_source_that_is_no_slower_is_left_alone(site):
    command = [SFIT, "stage", "run", "--tier", site.shared, "--out", site.out, "--", "true"]
    assert "no faster" in subprocess.run(command, capture_output=True, text=True).stderr


def test_an_unreadable_file_leaves_its_directory_unstaged(site):
    put(site.out, {"secret": "s"})
    (site.out / "secret").chmod(0)
    assert "secret: Permission denied" in site.run("ls out/secret").stderr
    assert site.journals == []


def test_inputs_are_read_only_and_scratch_is_never_saved_also_inside_an_output(site):
    put(site.out, {"in/f": "i", "tmp/old": "o"})
    script = "cd out; if touch in/f; then exit 1; fi; ls tmp; cp in/f tmp; cp tmp/f result"
    assert site.run(script, "--in=out/in", "--out=out", "--scratch=out/tmp").stdout == ""
    assert texts(site.out) == {"in/f": "i", "tmp/old": "o", "result": "i"}


@pytest.mark.slow
def test_without_namespaces_the_local_path_is_in_a_variable(site):
    done = site.run('echo "$SFIT_OUT"; echo 1 >"$SFIT_OUT/a"; echo 2 >out/b', prefix=NO_NAMESPACES)
    assert done.stdout.startswith(str(site.tier))
    assert "$SFIT_OUT" in done.stderr
    assert texts(site.out) == {"a": "1\n", "b": "2\n"}


@pytest.mark.slow
def test_without_namespaces_an_input_is_still_read_only(site):
    put(site.shared, {"in/f": "1"})
    assert site.run('stat -c %a "$SFIT_IN/f"', "--in=in", prefix=NO_NAMESPACES).stdout == "444\n"
    assert site.run("stat -c %a in/f", "--in=in").stdout == "644\n"


def test_directories_that_change_places_are_not_served_from_the_cache(site):
    for _ in range(100):  # until both files fall in one tick of the clock
        put(site.shared, {"in/a/label": "case", "in/b/label": "ctrl"})
        if len({path.stat().st_ctime_ns for path in site.shared.glob("in/*/label")}) == 1:
            break
    assert site.run("cat in/a/label", "--in=in").stdout == "case"
    subprocess.run("mv a c; mv b a; mv c b", shell=True, cwd=site.shared / "in", check=True)
    assert site.run("cat in/a/label", "--in=in").stdout == "ctrl"


def test_a_folder_above_another_staged_directory_can_be_renamed(site):
    done = site.run("echo 1 >out/tmp/inner/f; mv out/tmp out/final", "--out=out/tmp/inner")
    assert texts(site.out) == {"final/inner/f": "1\n"}, done.stderr


def test_results_that_could_not_follow_a_renamed_folder_fail_the_job(site):
    script = "echo 1 >out/tmp/inner/f; mv out/tmp out/final"
    done = site.run(script, "--out=out", "--out=out/tmp/inner", status=74)
    assert "tmp/inner, which stays at its old path" in done.stderr
    assert texts(site.out) == {"tmp/inner/f": "1\n"}


def test_a_file_that_lustre_has_released_to_tape_counts_in_full():
    size = 5 << 30
    fields = 1, os.geteuid(), 0, 0o100644, 1, size, 1, *[0] * 7
    assert space_for({"released": listing._entry(*fields)}) == size


@pytest.mark.slow
def test_an_unasked_input_that_fitted_no_tier_is_not_listed_again_until_it_may_fit(
    site, monkeypatch
):
    put(site.out, {"f": bytes(2 * MB)})
    monkeypatch.setattr("staging.placement.logout_empties_shm", lambda: False)
    scan = Mock(wraps=listing.scan)
    monkeypatch.setattr("staging.stage_in_input.scan", scan)

    def is_staged(ram_mb):
        inputs = (Directory(Role.IN, site.out, is_asked=False),)
        plan = Plan(inputs, (site.tier,), always=True, ram_mb=ram_mb)
        (stage := Stage(plan, "run", print)).prepare(None)
        stage.discard()
        return bool(stage.outcomes[0].tier), scan.call_count

    assert [is_staged(mb) for mb in (1, 1, 3)] == [(False, 1), (False, 1), (True, 2)]


@pytest.mark.slow
def test_tasks_that_start_together_copy_an_input_once(slow_site):
    put(slow_site.backing, {f"in/{number}": os.urandom(MB // 64) for number in range(64)})
    slowfs.control(slow_site.shared, "bw_mb", 1)
    jobs = [slow_site.start("cat in/* >/dev/null", "--in=in", "--json") for _ in range(4)]
    cached = [json.loads(job.finish().complaints)[0]["cached"] for job in jobs]
    assert sorted(cached) == [False, True, True, True]
    assert slowfs.counts(slow_site.shared)["read"] == MB  # such small files are not read ahead


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "printf 2 >in/f; touch -d @5 in/f",
        "touch in/g",
        "chmod 600 in/f",
        "rm $TIER/*/cache/*/data/f",
    ],
)
def test_a_changed_input_is_copied_again(slow_site, change):
    """Behind the mount's cache, and with the same size and time."""
    put(slow_site.backing, {"in/f": "1"})
    os.utime(slow_site.backing / "in/f", (5, 5))
    assert [outcomes(slow_site, "--in=in")[0]["cached"] for _ in range(2)] == [False, True]
    subprocess.run(
        f"TIER={slow_site.tier}; {change}", shell=True, cwd=slow_site.backing, check=True
    )
    assert not outcomes(slow_site, "--in=in", script=f"diff -r in {slow_site.backing}/in")[0][
        "cached"
    ]
    assert len(list(slow_site.tier.glob("*/cache/*/data"))) == 1


@pytest.mark.slow
def test_the_least_recently_used_idle_input_makes_room(site, small_tier):
    site.tier = small_tier
    put(site.shared, {f"{name}/f": b"x" * (MB - 40_000) for name in "abcd"})
    busy = site.start("pause; cmp d/f a/f", "--in=d").until_paused()
    for name in "abac":
        site.run("true", f"--in={name}")
    assert [outcomes(site, f"--in={name}")[0]["cached"] for name in "dcb"] == [True, True, False]
    assert outcomes(site, "--scratch=s", "--room=18M")[0]["tier"]
    busy.finish()


def test_a_tier_in_which_our_folder_is_not_ours_is_not_used(site):
    uid = subprocess.check_output([*AS_USER, "id", "-u"], text=True).strip()
    (site.tier / f"slurmfit-{uid}").symlink_to(site.shared)
    assert "belongs to someone else" in site.run("true").stderr
    assert os.listdir(site.shared) == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("spares", [False, True])
def test_copying_can_give_its_page_cache_back(tmp_path, spares):
    """The kernel takes that as advice, and may keep a part."""
    size = 6 * SPAN_BYTES
    put(tmp_path, {"source": os.urandom(MB) * (size // MB)})
    with (tmp_path / "source").open() as source, (tmp_path / "copy").open("w") as copy:
        Mover(spares_page_cache=spares).copy(
            source.fileno(), look_at(source.fileno()), copy.fileno()
        )
    cached = int(subprocess.check_output(["fincore", "-bno", "RES", tmp_path / "copy"]))
    assert (cached < size / 2) == spares


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ("run --in nowhere -- true", "--in nowhere: not a directory"),
        ("run --out x --scratch x -- true", "named twice"),
        ("run --out x", "name a command"),
        ("run -- true", "name a directory"),
        ("run --out x --room lots -- true", "not a size"),
        ("walk", "there is no command 'walk'"),
    ],
)
def test_a_mistake_gets_one_line(site, argv, complaint):
    (line,) = site.stage(*argv.split(), status=2).stderr.splitlines()
    assert complaint in line


def test_a_look_at_an_input_that_outlasts_the_job_finds_no_change(site, monkeypatch):
    looking, ended, done = (threading.Event() for _ in range(3))

    def has_changed(_):
        looking.set()
        return ended.wait(PATIENCE_S)

    def look_once(work, *_):
        with suppress(StagingError):
            work()
        done.set()

    monkeypatch.setattr("staging.placement.logout_empties_shm", lambda: False)
    monkeypatch.setattr("staging.staged.Staged.has_changed", has_changed)
    monkeypatch.setattr("staging.background.repeat", look_once)
    inputs = (Directory(Role.IN, site.out, is_asked=False),)
    (stage := Stage(Plan(inputs, (site.tier,), always=True), "run", print)).prepare(None)
    stage._mounter = Mock()
    with stage.working():
        assert looking.wait(PATIENCE_S)
    stage.finish()
    ended.set()
    assert done.wait(PATIENCE_S)
    assert stage.outcomes[0].crossed is None
