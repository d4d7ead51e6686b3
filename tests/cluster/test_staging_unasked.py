"""Staging that finds its own work, and the admin's rules, which pass the same test."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster.shared_export import NFS, WHERE
from tests.staging.trees import put, texts

# With this delay, staging a few dozen files gains twice the least that slurmfit asks for.
LATENCY_US = 40_000
FILES = {f"{number % 4}/{number}": "x" for number in range(48)}
WRITE = "mkdir {0}/{{0..4}}; for n in $(seq 40); do echo $n >{0}/$((n % 5))/$n; done"
RULE = '[[staging.rules]]\nname = "ruled"\nstage_out = ["out"]\n'
REPLACE = f"{sys.executable} -c 'import os, sys; os.replace(*sys.argv[1:])'"


@pytest.fixture(scope="module", autouse=True)
def rule(cluster):
    cluster.configure(RULE)


@pytest.fixture
def slow(work):
    work.control(latency_us=LATENCY_US)
    return work


def verdict(cluster, job_id):
    return cluster.explain(job_id)["auto_staging"]


def test_an_array_gets_each_tasks_own_input_and_output_staged_until_a_staged_run_fails(
    cluster, slow
):
    put(
        slow.backing,
        {f"in/{task}/{name}": text for task in range(7, 11) for name, text in FILES.items()},
    )
    slow.give_to_user()
    body = f"""own=out/task$SLURM_ARRAY_TASK_ID; mkdir $own; cat in/$SLURM_ARRAY_TASK_ID/*/* | wc -c
{WRITE.format("$own")}; {WHERE} $own; [ ! -e fail ]"""
    array = slow.sbatch(body, "--array=7-8", "--output=/dev/null")
    for task in (7, 8):
        assert cluster.finish(f"{array}_{task}") == "COMPLETED"
        slow.watched(f"{array}_{task}")
    third = slow.run(body, "--array=9", "-oslurm-%A.out")
    assert slow.output(third) == "48\nlocal\n", verdict(cluster, third)
    assert slow.staged(third) == {"in/9": "in", "out/task9": "out"}
    assert texts(slow.backing / "out/task9") == texts(slow.backing / "out/task7")
    assert "output out/task%a: 40 files" in cluster.run("sfit", "explain", third)
    assert "you have no job" in cluster.call("sfit", "explain", third, user="user2").stderr
    cluster.learned(f"{third}_9")
    assert json.loads(cluster.run("sfit", "report", "--json"))["total"]["staging_saved_hours"] > 0

    (slow.backing / "fail").touch()
    failed = slow.sbatch(body, "--array=10")
    assert cluster.finish(failed) == "FAILED"
    slow.watched(failed)
    assert verdict(cluster, failed)["why"] == "a staged run failed, and unstaged ones had not"


def test_observe_mode_only_says_what_it_would_stage(cluster, slow):
    put(slow.backing / "in", FILES)
    cluster.root("sfit", "override", "add", "--name=observed", "--mode=observe", "--reason=t")
    runs = [slow.run(f"sleep 0.3; cat in/*/*; {WHERE} in", "-Jobserved") for _ in range(3)]
    assert slow.output(runs[-1]).endswith("shared\n")
    said = cluster.run("sfit", "explain", runs[-1])
    assert "staging is off in observe mode, but would save" in said
    assert "input in: 48 files" in said
    cluster.learned(runs[-1])
    assert "Runs it would stage" in cluster.run("sfit", "report")


def test_a_folder_whose_name_is_not_utf_8_is_staged_like_any_other(cluster, slow):
    put(slow.backing / "M\udce4rz", FILES)
    slow.give_to_user()
    *_, third = (slow.run(f"cat M*rz/*/* | wc -c; {WHERE} M*rz") for _ in range(3))
    assert slow.output(third) == "48\nlocal\n"
    assert "input M\\udce4rz: 48 files" in cluster.run("sfit", "explain", third)


def test_a_data_set_is_staged_after_watched_runs_and_gives_way_to_a_job_that_changes_it(
    cluster, work
):
    put(work.backing, {"set/a": "1"})
    work.give_to_user()
    cluster.configure(data_sets=[f"{work.path}/set"])
    body = f'{WHERE} "$1"; [ ! -e link ] || {{ ln "$1/a" linked; echo 2 >"$1/b"; {WHERE} "$1"; }}'
    outputs = []
    for number in range(3):
        if number == 2:
            (work.backing / "link").touch()
        outputs.append(work.output(job_id := work.run(body, arguments=[f"{work.path}/set"])))
    assert [output.split()[:2] for output in outputs] == [
        ["shared"],
        ["shared"],
        ["local", "shared"],
    ]
    assert (work.backing / "linked").samefile(work.backing / "set/a")
    assert verdict(cluster, job_id)["state"] == "stopped"


OWNERS = {
    "the admin's": ("chown -R 0:0 .", True),
    "of a group that the user is not in": ("chgrp -hR 4321 .", True),
    "several users'": ("chown -R 0:0 .; chown 4321 d/b", False),
    "shared by an ACL": ("chown -R 0:0 .; setfacl -m u:4321:r d/b", False),
}


@pytest.mark.parametrize("whose", OWNERS)
def test_a_data_set_keeps_its_owners_or_is_not_staged(cluster, work, whose):
    change, is_staged = OWNERS[whose]
    put(top := work.backing / "set", {"a": "1", "d/b": "2"})
    (top / "link").symlink_to("a")
    work.give_to_user()
    subprocess.run(["sh", "-ec", change], cwd=top, check=True)
    cluster.configure(data_sets=[f"{work.path}/set"])
    attempts = 'chmod 600 "$1/a" 2>&1; rm -f "$1/a" 2>&1' if "admin" in whose else ":"
    body = f'set +e; {attempts}; {WHERE} "$1" >where; tar -cC "$1" . | tar -tv # {whose}'
    runs = [work.run(body, arguments=[f"{work.path}/set"]) for _ in range(3)]
    assert work.output(runs[-1]) == work.output(runs[0])
    assert (texts(work.backing)["where"] == "local\n") == is_staged
    assert is_staged or ("NFS 4 ACL" if NFS and "ACL" in whose else "another owner") in cluster.run(
        "sfit", "explain", runs[-1]
    )


def test_a_jobs_other_nodes_read_a_data_set_from_the_shared_file_system(cluster, work):
    """Their copies would not be checked, so each task could list the files in another order."""
    put(work.backing, {"roots/a": "1"})
    cluster.configure(data_sets=[f"{work.path}/roots"])
    body, arguments = f'srun -l {WHERE} "$1" | sort; echo 1 >out/$$', [f"{work.path}/roots"]
    *_, third = (work.run(body, "-N2", "-Jruled", arguments=arguments) for _ in range(3))
    assert work.output(third) == "0: local\n1: shared\n"
    assert "not staged: the job's nodes would not see" in cluster.run("sfit", "explain", third)


def test_a_timer_fails_no_call_in_a_script_or_in_its_step(cluster, work):
    timer = "use Time::HiRes 'ualarm'; $SIG{ALRM} = sub {}; ualarm 2000, 2000"
    calls = 'mkdir "out/$$" and rmdir "out/$$" or die $! for 1 .. 300'
    put(work.backing, {"timed.pl": f"{timer}; {calls}; ualarm 0"})
    body = f"perl timed.pl && srun perl timed.pl && {WHERE} out"
    assert work.output(work.run(body, "--stage-out=out")) == "local\n"


HARMS = {
    "it holds a lock": "flock out/lock true",
    "links files into it": "touch $$; ln $$ out/$$",
    "would take as long": "true",
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_rule_is_not_applied_where_watched_runs_speak_against_it(cluster, work, harm):
    for number in range(8 * (harm == "would take as long")):
        with (work.backing / f"out/old{number}").open("w") as old:
            old.truncate(60 << 20)
    runs = [work.run(f"{HARMS[harm]}; {WHERE} out", "-Jruled") for _ in range(2)]
    (choice,) = verdict(cluster, runs[-1])["directories"]
    assert harm in choice["obstacle"]


def test_a_rule_is_not_applied_to_a_directory_that_an_arrays_tasks_share(cluster, work):
    array = work.sbatch(f"{WHERE} out >>out/log", "-Jruled", "--array=0-3%1")
    for task in range(4):
        assert cluster.finish(f"{array}_{task}") == "COMPLETED"
        work.watched(f"{array}_{task}")
    assert texts(work.backing / "out") == {"log": "shared\n" * 4}
    assert verdict(cluster, array)["directories"][0]["obstacle"] == "an array's tasks share it"


@pytest.mark.parametrize(
    "surprise",
    [
        f"echo 2 >t; {REPLACE} t out/f",
        "echo 2 >t; rm out/f; ln t out/f",
        "echo 2 >>out/f",
        "echo 1 >t; cd out; rm f; ln ../t f; echo 2 >../t; grep -q 2 f",
        "cd out; exec 3>log; mv log ../log; echo 2 >&3; cp ../log f",
    ],
)
def test_a_job_that_does_what_its_watched_runs_did_not_still_completes(cluster, work, surprise):
    body = f"{WHERE} out; if [ -e surprise ]; then {surprise}; else : >out/f; fi"
    for _ in range(2):
        work.run(body, "-Jruled")
    (work.backing / "surprise").touch()
    job_id = work.run(body, "-Jruled")
    assert (work.output(job_id).split()[0], texts(work.backing / "out")) == ("local", {"f": "2\n"})
    assert f"job {job_id} needed the shared directory" in verdict(cluster, job_id)["why"]


def test_an_output_with_old_files_goes_to_disk_and_lists_as_the_shared_one(cluster, work):
    put(work.backing / "out", FILES)
    work.give_to_user()
    body = f"{WHERE} out; mkdir out/$$; touch out/$$/{{c,a,d,b,e}}; find out; srun find out"
    job_id = [work.run(body, "-Jruled") for _ in range(3)][-1]
    listed = subprocess.check_output(["find", "out"], cwd=work.backing, text=True)
    assert work.output(job_id) == f"local\n{listed}{listed}"
    assert "ram" not in cluster.explain(job_id)["staged"][0]["tier"]


def test_a_job_that_waits_for_someone_to_add_to_its_input_sees_that(cluster, work):
    work.mkdir("set")
    cluster.configure(data_sets=[f"{work.path}/set"])
    body = (
        f'{WHERE} "$1"; [ ! -e waits ] || {{ pause; until [ -e "$1/new" ]; do sleep 0.2; done; }}'
    )
    for _ in range(2):
        work.run(body, arguments=[f"{work.path}/set"])
    (work.backing / "waits").touch()
    job_id = work.sbatch(body, arguments=[f"{work.path}/set"])
    with work.paused():
        (work.backing / "set/new").touch()
    assert (cluster.finish(job_id), work.output(job_id).split()[0]) == ("COMPLETED", "local")


def test_a_job_that_works_in_its_input_sees_what_a_job_that_it_waited_for_added(cluster, work):
    work.mkdir("set")
    (work.backing / "set").chmod(0o555)
    cluster.configure(data_sets=[f"{work.path}/set"])
    child = "sbatch -QW -o /dev/null --wrap='chmod u+w .; echo new >f'"
    body = f'cd "$1"; {WHERE} .; [ ! -e ../waits ] || {{ {child}; cat f; }}'
    for _ in range(2):
        work.run(body, arguments=[f"{work.path}/set"])
    (work.backing / "waits").touch()
    assert work.output(work.run(body, arguments=[f"{work.path}/set"])).startswith("local\nnew\n")


def test_a_job_that_changes_its_input_through_an_open_directory_or_a_link_completes(cluster, work):
    surprises = "cp $0 $1", "rm -r $1/d", "echo 2 >link", "cd $1; echo 2 >d/e/f"
    names = [f"set{number}" for number in range(len(surprises))]
    cluster.configure(data_sets=[f"{work.path}/{name}" for name in names])
    for name, surprise in zip(names, surprises, strict=True):
        put(work.backing / name, {"d/e/f": "1\n", "d/g": ""})
        work.give_to_user()
        body = f"{WHERE} $1; ln -sf $1/d/e/f link; [ ! -e $1.go ] || {{ {surprise}; }}"
        for _ in range(2):
            work.run(body, arguments=[f"{work.path}/{name}"])
        (work.backing / f"{name}.go").touch()
        assert work.output(work.run(body, arguments=[f"{work.path}/{name}"])).startswith("local")
    left = [texts(work.backing / name) for name in names]
    assert "slurm_script" in left[0]
    assert left[1:] == [{}, *[{"d/e/f": "2\n", "d/g": ""}] * 2]


def test_a_temporary_folder_is_staged_when_the_job_makes_it(cluster, slow):
    body = f"""t=$(mktemp -d -p $PWD); trap 'rm -r $t' EXIT; cd $t; {WRITE.format(".")}
mkdir ../kept$$; {WHERE} . ../kept$$"""
    runs = [slow.run(body, "--output=slurm-%j.out") for _ in range(3)]
    assert [slow.output(job_id) for job_id in runs[1:]] == ["shared\nshared\n", "local\nshared\n"]
    assert not list(slow.backing.glob("tmp.*"))


def test_with_auto_off_only_rules_are_watched(cluster, work):
    cluster.configure(auto=False)
    plain, ruled = work.sbatch("true"), work.run("true", "-Jruled")
    assert (verdict(cluster, plain), verdict(cluster, ruled)["state"]) == (None, "promising")


def staged_and_paused(cluster, work, body, **settings):
    """Submits the third run of a script whose data set has an old file."""
    put(work.backing, {"set/d/old": "1\n"})
    os.utime(work.backing / "set/d/old", (1e9, 1e9))
    work.give_to_user()
    cluster.configure(data_sets=[f"{work.path}/set"], **settings)
    body = f'{WHERE} "$1"; wait_() {{ [ ! -e {work.path}/waits ] || pause; }}\n{body}'
    for _ in range(2):
        work.run(body, arguments=[f"{work.path}/set"])
    (work.backing / "waits").touch()
    return work.sbatch(body, arguments=[f"{work.path}/set"])


USERS_COPIES = "/run/ram/slurmfit-[0-9]* /run/sandbox/local/slurmfit-[0-9]*"
CLEAN_UPS = {
    "by age": f"find {USERS_COPIES} -type f -mtime +7 -delete",
    "of all": f"rm -rf {USERS_COPIES}",
}


@pytest.mark.parametrize("kind", CLEAN_UPS)
def test_a_job_leaves_its_input_before_a_clean_up_reaches_the_copy(cluster, work, kind):
    body = f'exec <"$1/d/old"; wait_; cat "$1/d/old" -; {WHERE} "$1" # {kind}'
    job_id = staged_and_paused(cluster, work, body)
    with work.paused():
        cluster.call("sh", "-c", CLEAN_UPS[kind], user="root")
        assert not cluster.call("sh", "-c", f"find {USERS_COPIES} -name old", user="root").stdout
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert work.output(job_id).startswith("local\n1\n1\nshared\n")
    work.watched(job_id)
    assert verdict(cluster, job_id)["state"] == "chosen"


@pytest.mark.parametrize(
    ("then", "said"),
    [('echo 2 >>"$f"; cat <&9', "1\n2\n"), ('flock 9; flock -n "$f" ls || echo held', "held\n")],
)
def test_a_file_that_was_open_during_a_clean_up_is_the_shared_one(cluster, work, then, said):
    body = f'f=$1/d/old; exec 9<"$f"; wait_; [ -e waits ] || exit 0; {then}'
    job_id = staged_and_paused(cluster, work, body)
    with work.paused():
        cluster.call("sh", "-c", CLEAN_UPS["by age"], user="root")
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert work.output(job_id).startswith(f"local\n{said}")


def test_a_file_that_stayed_open_at_an_earlier_switch_is_moved_before_a_clean_up(cluster, work):
    body = 'exec <"$1/d/old"; [ -e waits ] || exit 0; touch "$1/new"; pause; cat'
    job_id = staged_and_paused(cluster, work, body)
    with work.paused():
        cluster.call("sh", "-c", CLEAN_UPS["by age"], user="root")
        cluster.call("sh", "-c", f"echo 2 >>{work.path}/set/d/old")
    assert cluster.finish(job_id) == "COMPLETED", work.output(job_id)
    assert work.output(job_id).startswith("local\n1\n2\n")


def test_a_program_that_only_measures_the_tier_leaves_the_job_on_its_copy(cluster, work):
    job_id = staged_and_paused(cluster, work, f'wait_; {WHERE} "$1"')
    with work.paused():
        assert "/old" in cluster.call("sh", "-c", f"du -a {USERS_COPIES}", user="root").stdout
    assert (cluster.finish(job_id), work.output(job_id)) == ("COMPLETED", "local\nlocal\n")


def test_a_job_that_cannot_leave_its_input_does_not_stop_a_clean_up_and_fails(cluster, work):
    job_id = staged_and_paused(cluster, work, 'exec <"$1/d"; wait_')
    with work.paused():
        cluster.call("sh", "-c", CLEAN_UPS["by age"], user="root")
    assert cluster.finish(job_id) == "FAILED"
    assert "something deleted files from its copy" in work.output(job_id)
