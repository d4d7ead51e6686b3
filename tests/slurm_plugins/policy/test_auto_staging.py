import json
from dataclasses import asdict, replace

import pytest

from predictor import History
from slurm_plugins.config import Config
from slurm_plugins.node_config import Staging
from slurm_plugins.policy.auto_staging import (
    AutoStagingState,
    StagedRun,
    StartingJob,
    directories_for,
    judge,
)
from slurm_plugins.policy.path_templates import expanded
from slurm_plugins.policy.watched_run import DirectoryUsage, WatchedRun
from slurm_plugins.slurm.patterns import Ids
from slurm_plugins.store.staging_reports import StagingReports
from slurm_plugins.upkeep import prune
from staging.outcome import OUT_OF_ORDER

SMALL_FILES = {"waited_s": 30, "files": 5000, "bytes": 20e6, "look_s": 0.3}


def run(number, path="/w/in", seconds=40, usage=(), **facts):
    facts = {"job_id": 100 + number, "array_id": 100 + number, "task": -1, "status": 0} | facts
    return WatchedRun(
        kind="watched",
        key="k",
        uid=0,
        began=1000 * number,
        ended=1000 * number + seconds,
        directories=(DirectoryUsage(path=path, **SMALL_FILES | dict(usage)),),
        **{"workdir": "/w"} | facts,
    )


def output(number, path="/w/out", **facts):
    return run(number, path, usage={"is_written": True}, **facts)


@pytest.mark.parametrize(
    ("runs", "next_path"),
    [
        ([run(1, "/data/v1"), run(2, "/data/v1")], "/data/v1"),
        ([run(1, "/a/in", workdir="/a"), run(2, "/b/in", workdir="/b")], "/new/in"),
        ([run(1, "/w/1/s001", task=1), run(2, "/w/1/s002", task=2)], "/new/1/s007"),
        ([run(1, "/w/9", task=9), run(2, "/w/10", task=10)], "/new/7"),
        ([output(1, "/w/run-101"), output(2, "/w/run-102")], "/new/run-555"),
        (
            [run(n, f"/d/{s}/raw", arguments=("-v", s)) for n, s in enumerate(["ab-1", "cd"])],
            "/d/z%j/raw",
        ),
        ([run(1, "/w/env/lib/scipy"), run(2, "/w/env/lib")], "/new/env/lib"),
        ([run(1, "/w/in/1", task=1), run(2, "/w/in/2/raw", task=2)], "/new/in/7/raw"),
        ([run(n, "/u9/in", task=n, array_id=9, workdir="/u9/w") for n in (1, 2)], "/u9/in"),
        ([run(n, "/t_1/in", workdir="/t_1", arguments=("-v", "1")) for n in (1, 2)], "/new/in"),
        ([run(1, "/d/5%a"), run(2, "/d/5%a")], "/d/5%a"),
        ([output(1, "/w/tmp.x8Ab"), output(2, "/w/tmp.QQ3z")], "/new/tmp.*"),
        ([output(1, "/w/tmp.x8Ab/liver"), output(2, "/w/tmp.QQ3z/lung")], "/new/tmp.*"),
        (
            [
                output(n, f"/w/ab/90_{n}", task=n, array_id=90, arguments=("-v", "ab"))
                for n in (1, 2)
            ],
            "/new/z%j/550_7",
        ),
    ],
)
def test_a_path_follows_the_next_job(runs, next_path):
    (choice,) = judge(runs, [], runs).staged
    assert expanded(choice.template, Ids(555, 550, 7), "/new", ["-v", "z%j"]) == next_path


@pytest.mark.parametrize(
    ("runs", "why"),
    [
        ([run(1, usage={"changed_at": 5}), run(2, usage={"changed_at": 1500})], "between runs"),
        ([run(1, "/w/in/a"), run(2, usage={"changed_at": 1500})], "between runs"),
        ([output(1, "/w/in/a"), run(2)], "between runs"),
        ([run(1, usage={"obstacle": "a lock"}), run(2), run(3)], "a lock"),
        ([output(1), output(1.01, job_id=7)], "at the same time"),
        ([output(1, task=1), output(2, task=2)], "tasks share it"),
        ([run(n, usage={"is_own": False}, has_setuid=n == 1) for n in (1, 2)], "setuid"),
        ([run(n, usage={"bytes": 12e9}) for n in (1, 2)], "as long as the job waits"),
        ([run(n, seconds=3600) for n in (1, 2)], "too little"),
    ],
)
def test_what_is_not_safe_or_gains_little_is_left_shared(runs, why):
    verdict = judge(runs, [], runs)
    assert (verdict.staged, verdict.gain_s) == ([], 0)
    assert why in verdict.choices[0].obstacle


@pytest.mark.parametrize(
    ("other_is_written", "usage", "is_staged"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"files": 5}, False),
        (True, {"crowd_s": 0.4}, False),
        (True, {"obstacle": "a lock"}, False),
    ],
)
def test_a_few_large_results_are_staged_only_beside_another_output(
    other_is_written, usage, is_staged
):
    sizes = {"files": 4, "written_files": 4, "bytes": 64e6, "written_bytes": 64e6} | usage
    results = DirectoryUsage(
        path="/w/results", is_written=True, waited_s=0.45, look_s=0.005, **sizes
    )
    runs = [run(number, "/w/work", usage={"is_written": other_is_written}) for number in (1, 2)]
    runs = [replace(one, directories=(*one.directories, results)) for one in runs]
    job = StartingJob(uid=0, key="k", ids=Ids(9, 9, -1), nodes=1, workdir="/w", arguments=[])
    found = directories_for(job, judge(runs, [], runs), Staging())
    patience_s = {one["path"]: one["copy_patience_s"] for one in found}
    assert patience_s == {"/w/work": 30} | ({"/w/results": 0.2} if is_staged else {})


@pytest.mark.parametrize(
    ("usage", "is_staged"),
    [({"is_written": True}, False), ({"is_writable": True}, False), ({"is_own": False}, True)],
)
def test_no_gain_is_promised_for_what_a_job_on_two_nodes_will_not_get(usage, is_staged):
    runs = [run(number, usage=usage) for number in (1, 2)]
    verdict = judge(runs, [], runs)
    assert verdict.for_job(1, False, True) == verdict
    on_two = verdict.for_job(2, False, True)
    job = StartingJob(uid=0, key="k", ids=Ids(9, 9, -1), nodes=2, workdir="/w", arguments=[])
    assert bool(directories_for(job, verdict, Staging())) == is_staged
    assert (on_two.state is AutoStagingState.CHOSEN, on_two.gain_s > 0) == (is_staged, is_staged)
    assert ("nodes" in on_two.choices[0].obstacle) != is_staged


def test_inputs_that_follow_nothing_are_not_guessed():
    assert judge([run(1, "/w/apple"), run(2, "/w/pear")], [], []).staged == []


def test_one_run_is_not_enough_and_a_failed_one_does_not_count():
    assert judge([run(1), run(2, status=256)], [], []).state is AutoStagingState.PROMISING


@pytest.mark.parametrize(
    ("staged", "state"),
    [
        ([run(3, seconds=5), run(4, seconds=5)], AutoStagingState.CHOSEN),
        ([run(3, seconds=45)], AutoStagingState.CHOSEN),
        ([run(3, seconds=45), run(4, seconds=41)], AutoStagingState.STOPPED),
        ([run(3, seconds=5, status=256)], AutoStagingState.STOPPED),
        ([run(3, seconds=5, status=15)], AutoStagingState.CHOSEN),
        ([run(3, seconds=600, status=15)], AutoStagingState.STOPPED),
    ],
)
def test_staging_stops_where_it_gains_nothing_or_a_run_fails(staged, state):
    assert judge([run(1), run(2)], [StagedRun(one, "") for one in staged], []).state is state


@pytest.fixture
def store(tmp_path):
    History(tmp_path).close()
    watched = StagingReports(tmp_path, create=True).watched
    runs = [replace(run(n, "/w/secret"), key=key) for key in ("kept", "ended") for n in (1, 2)]
    reports = json.loads(json.dumps([*map(asdict, runs), {"kind": "watched"}, "junk"]))
    assert watched.take(reports, 2000) == ["kept", "ended"]
    watched.note_staged("root", "ended", 103, "it crossed an edge", 3000)
    return watched


@pytest.mark.parametrize(("workdir", "chosen"), [("", []), ("/w/\udce4", ["odd"])])
def test_an_odd_path_holds_up_no_other_report(store, workdir, chosen):
    runs = [replace(run(n, workdir=workdir), key="odd") for n in (1, 2)]
    runs += [replace(run(n), key="next") for n in (1, 2)]
    assert store.take(json.loads(json.dumps([*map(asdict, runs)])), 2000) == [*chosen, "next"]


def test_a_copy_that_was_made_in_vain_is_not_made_again(store, tmp_path):
    dropped = {"role": "in", "path": "/w/secret", "is_asked": False, "unstaged": OUT_OF_ORDER}
    report = {"job_id": "103", "attempt": 0, "node": "n1", "by": "job", "key": "abc"}
    runs = json.loads(json.dumps([asdict(replace(run(n), key="abc")) for n in (1, 2)]))
    assert store.take(runs, 2000) == ["abc"]
    StagingReports(tmp_path).add(0, report | {"directories": [dropped]}, 3000)
    verdict = store.verdict("root", "abc")
    assert (verdict.state, verdict.why) == (AutoStagingState.STOPPED, OUT_OF_ORDER)


def test_paths_are_pruned_with_scripts_but_a_stop_lasts(store, tmp_path):
    prune.prune(tmp_path, Config(keep_scripts_days=1), 2 * 86_400)
    store.reload(2 * 86_400)
    assert store.states == {("root", "ended"): AutoStagingState.STOPPED}
    assert b"secret" not in b"".join(path.read_bytes() for path in tmp_path.glob("staging.db*"))


def test_a_user_is_forgotten_whole(store, tmp_path):
    prune.forget(tmp_path, "root", 4000)
    assert [store.verdict("root", key) for key in ("kept", "ended")] == [None, None]


def test_a_folder_with_a_new_name_is_followed_beside_directories_that_keep_theirs():
    def with_others(number, name):
        others = output(0, f"/w/tmp.{name}"), output(0, f"/w/day2027{number}"), run(0), output(0)
        return replace(run(number), directories=sum((one.directories for one in others), ()))

    runs = [with_others(1, "x8Ab"), with_others(2, "QQ3z")]
    templates = {one.template for one in judge(runs, [], runs).staged}
    assert templates == {"./tmp.*", "./day*", "in", "out"}


@pytest.mark.parametrize(("code", "state"), [(143, "chosen"), (137, "stopped"), (1, "stopped")])
def test_a_trap_that_ends_a_cancelled_job_does_not_stop_staging(code, state):
    runs = [run(1), run(2)]
    assert judge(runs, [StagedRun(run(3, seconds=5, status=code << 8), "")], runs).state == state
