"""A controller with release 0.1.0's records, and jobs that it cut, gets this release.

The store, the manifest and the tokens are that release's own. Its programs are not at hand, so
the jobs are submitted at their cut size, and an admin gives them their tokens.
"""

import json
import shutil

import pytest

from slurm_plugins.setup import marks
from tests.cluster.harness import ASKED_MB, CGROUPS, FLOOR_MB, GROWN_MB, until
from tests.cluster.installing import restart, sfit, start_unit
from tests.released.archive import unpack

BODY = f"""echo start >>$1; echo "attempt ${{SLURM_RESTART_COUNT:-0}}"
while [ -e gate ]; do sleep 0.2; done; hog {GROWN_MB} 2 && echo end >>$1"""


def lay_out_the_last_release(cluster, released):
    etc, state = cluster.folder / "etc", cluster.folder / "system/var/lib/slurmfit"
    lines = marks.our_lines((released / "controller/slurm.conf").read_text())
    with (etc / "slurm.conf").open("a") as conf:
        conf.write("FirstJobId=100\n")  # the store has jobs of its own
        conf.writelines(f"{line}{marks.OURS}\n" for line in lines if "Append" in line)
    shutil.copy(released / "controller/installed.json", etc)
    shutil.copytree(released / "state", state)
    cluster.root("chown", "-R", "slurm:", state)
    state.chmod(0o700)
    restart(cluster, "slurmctld")


def cut_as_the_last_release_did(cluster, name, option, token):
    job_id = cluster.sbatch("--hold", f"{option}={FLOOR_MB}", cluster.script("job.sh", BODY), name)
    cluster.root("scontrol", "update", f"JobId={job_id}", f"AdminComment={token}")
    return job_id


@pytest.mark.parametrize("kills", [False, True], ids=["nothing is enforced", "OverMemoryKill"])
def test_jobs_that_were_cut_before_an_upgrade_end_safely(new_cluster, tmp_path, kills):
    tokens = json.loads((unpack(tmp_path) / "tokens.json").read_text())
    with new_cluster(stock=True, kills=kills) as cluster:
        lay_out_the_last_release(cluster, tmp_path)
        (cluster.home / "gate").touch()
        running = cut_as_the_last_release_did(cluster, "running", "--mem", tokens["cut"])
        waiting = cut_as_the_last_release_did(
            cluster, "waiting", "--mem-per-cpu", tokens["per_cpu"]
        )

        steps = " ".join(sfit(cluster, "install")["next"])
        assert f"before the upgrade may be rerun ({running}, {waiting})" in steps
        restart(cluster, "slurmctld", "n1", "n2")
        start_unit(cluster, "slurmfit-node.service")
        cluster.run("scontrol", "release", running)
        until((cluster.home / "running").exists)
        cluster.root("sfit", "mode", "enforce")
        start_unit(cluster, "slurmfit.service")
        until(lambda: cluster.memory(waiting) == ASKED_MB)
        cluster.run("scontrol", "release", waiting)
        (cluster.home / "gate").unlink()

        assert cluster.attempts(waiting) == ["COMPLETED"]
        assert (cluster.home / "waiting").read_text() == "start\nend\n"
        assert cluster.finish(running) == "COMPLETED"
        if kills and not CGROUPS:  # nothing can raise a running job's limit there
            assert cluster.attempts(running) == ["REQUEUED", "COMPLETED"]
            assert {"attempt 0", "attempt 1"} <= {*cluster.output(running).splitlines()}
        else:
            assert cluster.attempts(running) == ["COMPLETED"]
            assert (cluster.home / "running").read_text() == "start\nend\n"
        explained = cluster.explain(running)
        assert (explained["asked_mb"], explained["given_mb"]) == (ASKED_MB, FLOOR_MB)
        assert "steady runs of this script" in explained["why"]

        assert "JobFileAppend=1 is gone" in " ".join(sfit(cluster, "install")["next"])
        restart(cluster, "slurmctld", "n1", "n2")  # a reconfigure does not wait for slurmd
        for _ in range(2):
            cluster.finish(cluster.sbatch("--output=out", "--wrap=echo x", SFIT="off"))
        assert (cluster.home / "out").read_text() == "x\n"
