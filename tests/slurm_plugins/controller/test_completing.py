"""EpilogSlurmctld, the service and a node's spool, for a job whose files are not saved."""

import json
import os
import signal
import subprocess
import time

import pytest

from slurm_plugins.controller.completing import SLOTS, Completing
from slurm_plugins.node.spool import Spool, StagedAttempt
from slurm_plugins.setup.host import SOCKET
from slurm_plugins.setup.templates import SITE_FILES
from slurm_plugins.slurm.dependency import jobs_that_may_fail
from slurm_plugins.store.unsaved_jobs import Unsaved
from tests.cluster.harness import until

WHOSE = {"uid": 1, "job_id": "7", "job_name": ""}
ON_TWO_NODES = {node: [Unsaved(run=f"job7.0.{node}", **WHOSE)] for node in ("n1", "n.2")}


@pytest.fixture
def completing(tmp_path):
    (completing := Completing(tmp_path / "socket")).start()
    completing.take(ON_TWO_NODES, 1000)
    return completing


@pytest.fixture
def epilog(tmp_path):
    script = (SITE_FILES / "epilog-slurmctld").read_text().replace(SOCKET, f"{tmp_path}/socket")
    return lambda job_id: subprocess.Popen(
        ["sh", "-c", script], env={"SLURM_JOB_ID": job_id}, process_group=0
    )


def test_a_job_is_held_until_each_node_has_saved_or_given_up(completing, epilog, tmp_path):
    assert epilog("70").wait(60) == 0
    script = epilog("7")
    until(lambda: len(completing.take(ON_TWO_NODES, 1000)) == 2)
    completing.take({"n.2": []}, 1000)
    assert [one.name for one in tmp_path.glob("socket.unsaved/7.*")] == ["7.0.n1"]
    (spool := Spool(tmp_path / "spool")).take()
    spool.unsaved_marker(attempt := StagedAttempt(7, 0, "n1")).write_text(json.dumps(WHOSE))
    spool.give_up(attempt)
    assert completing.take({"n1": [Unsaved(**one) for one in spool.unsaved()]}, 1000) == []
    assert (script.wait(60), list(tmp_path.glob("socket.unsaved/7*"))) == (0, [])


def test_a_job_is_no_longer_held_once_slurm_has_killed_the_script(completing, epilog):
    """slurmctld kills the process group when it stops, and newer releases when they reconfigure."""
    script = epilog("7")
    until(lambda: completing.take(ON_TWO_NODES, 1000))
    time.sleep(0.1)  # so that it has started its children
    os.killpg(script.pid, signal.SIGKILL)
    script.wait()
    until(lambda: not completing.take(ON_TWO_NODES, 1000), 5)


def test_a_job_whose_slot_is_taken_is_left_to_its_node(completing, epilog):
    both = {"n1": [Unsaved(run=f"job{job_id}.0.n1", **WHOSE) for job_id in (7, 7 + SLOTS)]}
    completing.take(both | {"n.2": []}, 1000)
    first = epilog("7")
    until(lambda: completing.take(both, 1000))
    assert epilog(f"{7 + SLOTS}").wait(5) == 0
    assert completing.take(both, 1000) == ["job7.0.n1"]
    completing.take({"n1": []}, 1000)
    assert first.wait(60) == 0


def test_a_job_is_held_no_longer_than_the_limit(completing, epilog):
    completing.take(ON_TWO_NODES, 1)
    assert epilog("7").wait(60) == 0


def test_a_node_that_is_down_holds_no_job(completing, epilog, tmp_path):
    completing.note_saved("job7.0.n.2")
    os.utime(tmp_path / "socket.unsaved/7.0.n1", (time.time() - 400,) * 2)
    assert epilog("7").wait(60) == 0


def test_a_service_that_is_down_holds_no_job(epilog, tmp_path):
    (tmp_path / "socket.unsaved").mkdir()
    Completing(tmp_path / "socket").take(ON_TWO_NODES, 1000)
    assert epilog("7").wait(60) == 0


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("afterok:1,afterany:2", ["2"]),
        ("after:1+10?afternotok:2_3", ["2_3"]),
        ("afterany:1:2,singleton", ["1", "2"]),
        ("afterany:1_*:2_[1,3-5]:4_6", ["1", "2", "4_6"]),
        ("0", []),
    ],
)
def test_dependencies_as_users_write_them(text, ids):
    assert jobs_that_may_fail(text) == ids
