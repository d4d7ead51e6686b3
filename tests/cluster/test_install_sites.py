"""A site with a backup controller, a configless node, billed memory, OverMemoryKill and no hooks.

The tests tell one story, so each starts where the one before it ended.
"""

import os
import re

import pytest

from slurm_plugins.slurm.release import release_in
from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until
from tests.cluster.installing import (
    INSIDE,
    JOB,
    OPT,
    assert_doctor_is_soon_content,
    problems,
    restart,
    sfit,
    start_unit,
    submit,
    teach,
)

pytestmark = pytest.mark.skipif(
    os.environ.get("SFIT_TEST_SITES") != "1", reason="takes minutes; run `make test-install`"
)

SETTINGS = """SlurmctldHost=spare(127.0.0.2)
CommunicationParameters=NoCtldInAddrAny
SlurmctldTimeout=10
SlurmctldParameters=enable_configless
PartitionName=billed Nodes=n1,n2 TRESBillingWeights="CPU=0,Mem=1"
"""
SPARE = INSIDE / "spare"
ON_SPARE = ("-u", "SFIT_CONFIG", f"SLURM_CONF={SPARE}/slurm.conf")
WAITING = ("PENDING", "REQUEUE_HOLD")
CACHE = "spool/n2/conf-cache"
ON_N2 = ("-u", "SFIT_CONFIG", f"SLURM_CONF={INSIDE / CACHE}/slurm.conf")


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster(stock=True, kills=True) as cluster:
        (cluster.folder / "hosts").write_text("127.0.0.1 localhost head\n127.0.0.2 spare\n")
        cluster.root("mount", "--bind", INSIDE / "hosts", "/etc/hosts")
        cluster.root("hostname", "head")  # to each controller, `localhost` would be itself
        conf = cluster.folder / "etc/slurm.conf"
        conf.write_text(conf.read_text().replace("Host=localhost(", "Host=head(") + SETTINGS)
        restart_slurm(cluster)
        cluster.root("mkdir", SPARE)
        copy_to_spare(cluster)
        yield cluster


def start(cluster, name, command):
    script = (
        f"cd /; setsid {command} >>{INSIDE}/log/{name}.out 2>&1 & echo $! >/run/pids/{name}.pid"
    )
    cluster._shell(script)


def restart_slurm(cluster):
    restart(cluster, "slurmctld", "n1")
    cluster.stop("n2")
    start(cluster, "n2", "slurmd -D -N n2 --conf-server 127.0.0.1")
    job_id = cluster.sbatch("--nodelist=n2", "--wrap=:")
    assert cluster.finish(job_id) == "COMPLETED"


def copy_to_spare(cluster):
    cluster.root("sh", "-c", f"cd /etc/slurm; cp slurm.conf gres.conf cgroup.conf {SPARE}")


def starts_on_a_busy_queue(cluster, job_id, other_id):
    """Before Slurm 23.02.4 a backup only backfills, and backfill looks only after a change."""
    cluster.root("scontrol", "update", f"JobId={other_id}", "Comment=changed")
    return cluster.show(job_id, "State") not in WAITING


def test_the_backup_comes_first_and_a_configless_node_gets_its_line_from_the_controller(cluster):
    assert "slurmctld on spare" in sfit(cluster, "install", status=2)
    for role, env in (("backup", ON_SPARE), ("node", ON_N2)):
        where = (f"--root={INSIDE}/{role}", f"--prefix={INSIDE / OPT}")
        changed = [
            one["path"] for one in sfit(cluster, "install", role, *where, env=env)["changes"]
        ]
        assert not [path for path in changed if CACHE in path or path.endswith("/slurm.conf")]
    for is_marked in (False, True):  # only once slurmctld runs lua
        sfit(cluster, "install", "--backup-ready")
        assert ("slurmfit_called" in (cluster.folder / "etc/slurm.conf").read_text()) == is_marked
        copy_to_spare(cluster)
        restart_slurm(cluster)
    assert "slurmfit.so" in (cluster.folder / CACHE / "plugstack.conf").read_text()
    start_unit(cluster, "slurmfit.service")
    start_unit(cluster, "slurmfit-node.service")
    assert_doctor_is_soon_content(cluster)


def test_both_attempts_are_billed_at_the_cut_size(cluster):
    """Slurm works a job's billing out once, and a requeue does not clear it."""
    cluster.root("sfit", "mode", "enforce")
    cluster.root("sfit", "override", "add", "--allow-rerun", "--reason=test")
    teach(cluster)
    job_id = submit(cluster, "--partition=billed", "--nodelist=n2", *JOB, MB=GROWN_MB)
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.attempts(job_id) == ["REQUEUED", "COMPLETED"]
    allocated = cluster.root("sacct", "-nXPD", "-o", "AllocTRES", "-j", job_id)
    assert re.findall(r"mem=(\d+)M", allocated) == [str(FLOOR_MB), str(ASKED_MB)]
    assert re.findall(r"billing=(\d+)", allocated) == [str(FLOOR_MB)] * 2
    findings = cluster.root("sfit", "doctor")
    assert "Memory is billed in billed" in findings
    assert "only jobs with --requeue" in findings


def test_under_the_backup_jobs_go_in_as_written_and_cut_ones_are_rescued(cluster):
    (cluster.home / "gate").touch()
    job_id = submit(cluster, JOB[0], "second.sh", MB=GROWN_MB)
    until(lambda: cluster.show(job_id, "State") == "RUNNING")
    assert cluster.memory(job_id) == FLOOR_MB
    as_spare = "mount -t tmpfs none /run/pids; hostname spare; "
    as_spare += f"SLURM_CONF={SPARE}/slurm.conf exec slurmctld -D"
    start(cluster, "spare", f"unshare --uts --mount sh -c '{as_spare}'")
    cluster.stop("slurmfit.service")
    with cluster.stopped("slurmctld"):
        until(lambda: cluster.call("squeue").returncode == 0, 120)
        new_id = cluster.sbatch("--hold", JOB[0], "second.sh")
        assert cluster.memory(new_id) == ASKED_MB
        (cluster.home / "gate").unlink()
        until(lambda: cluster.show(job_id, "State") in WAITING)
        crontab = (cluster.folder / "backup/etc/cron.d/slurmfit").read_text()
        ((user, command),) = re.findall(r"(?m)^(?:[\d*]+ +){5}(\w+) +(.*)", crontab)
        cluster.run(
            "env", "-i", *re.findall(r"(?m)^\w+=.*", crontab), "sh", "-c", command, user=user
        )
        until(lambda: starts_on_a_busy_queue(cluster, job_id, new_id))
        assert cluster.finish(job_id) == "COMPLETED"
        assert cluster.memory(job_id) == ASKED_MB
        cluster.stop("spare")


def test_uninstall_takes_the_line_off_the_configless_node_and_the_script_off_the_backup(cluster):
    cluster.stop("slurmfit-node.service")
    backup, node = (
        ("uninstall", "--purge", f"--root={INSIDE}/{role}") for role in ("backup", "node")
    )
    assert "on the controller first" in sfit(cluster, *backup, env=ON_SPARE, status=2)
    sfit(cluster, "uninstall", "--reconfigure", "--purge")
    copy_to_spare(cluster)
    sfit(cluster, *node, env=ON_N2)
    sfit(cluster, *backup, env=ON_SPARE)
    until(lambda: not (cluster.folder / CACHE / "plugstack.conf").exists())
    left = {path.name for path in (cluster.folder / "spare").iterdir()}
    assert left == {"slurm.conf", "gres.conf", "cgroup.conf"}
    restart_slurm(cluster)


def test_a_node_keeps_its_epilog_for_unsaved_files_and_for_a_slurmd_that_may_call_it(cluster):
    root = cluster.folder / "alone"
    (root / "usr/local/bin").mkdir(parents=True)
    (root / "usr/local/bin/sfit").write_text("another program")
    (root / "slurm.conf").write_text((cluster.folder / "etc/slurm.conf").read_text())
    env, where = ("-u", "SFIT_CONFIG", f"SLURM_CONF={root}/slurm.conf"), f"--root={root}"
    sfit(cluster, "install", "node", where, env=env)
    (unit := root / "etc/systemd/system/slurmfit-node.service").write_text("# tuned")
    assert sfit(cluster, "install", where, env=env)["changes"] == []
    assert unit.read_text() == "# tuned"

    (note := root / "var/spool/slurmfit/ended/7.0.n1").parent.mkdir()
    note.touch()
    waits = sfit(cluster, "uninstall", where, "--wait=0", env=env, status=1)["next"]
    assert "start the agent (7)" in waits[0]
    note.unlink()
    assert "Restart slurmd" in sfit(cluster, "uninstall", where, env=env, status=1)["next"][0]
    assert (root / "opt/slurmfit/libexec/epilog").exists()
    sfit(cluster, "uninstall", where, "--reconfigure", "--purge", env=env)
    left = {path.name for path in root.rglob("*") if not path.is_dir()}
    assert left == {"slurm.conf", "sfit"}
    assert (root / "usr/local/bin/sfit").read_text() == "another program"


def test_doctor_knows_when_a_first_fallback_needs_a_restart(cluster):
    no_sockets = ("LUA_PATH=/nowhere/?.lua", "LUA_CPATH=/nowhere/?.so")
    assert "lua-socket" in sfit(cluster, "install", "--backup-ready", env=no_sockets, status=2)
    sfit(cluster, "install", "--backup-ready")
    cluster.root("scontrol", "reconfigure")
    is_old = release_in(cluster.root("scontrol", "--version")) < (23, 11)
    assert ("after a restart" in problems(cluster).get("fallback", "")) == is_old
