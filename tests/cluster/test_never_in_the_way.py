"""Whatever is wrong with slurmfit or with a submission, the job goes in."""

import sqlite3
import sys
from contextlib import closing

import pytest

from slurm_plugins.slurm.token import Token
from tests.cluster.harness import ASKED_MB, FLOOR_MB, SHIPPED_HOOK_S, until
from tests.cluster.installing import edited

MEM = f"--mem={ASKED_MB}"
STAND_IN = """
import os, socket, sys, time
path = "/run/slurmfit/submit.sock"
os.unlink(path)
listener = socket.socket(socket.AF_UNIX)
listener.bind(path)
listener.listen()
listener.settimeout(20)
print(flush=True)
for _ in range(int(sys.argv[2])):
    link = listener.accept()[0]
    link.recv(1 << 20)
    exec(sys.argv[1])
    link.close()
"""
TOKEN = "sfit1:id=1,state=cut,per=node,asked=1000,given=500"
RUBBISH = [
    b"",
    b"\n",
    b"\xff\x00\xfe" * 1000 + b"\n",
    b"HTTP/1.1 200 OK\r\n\r\n",
    f"{TOKEN} .".encode(),
    f"{TOKEN}\n".encode(),
    *(
        f"{TOKEN.replace(good, bad)} .\n".encode()
        for good, bad in [
            ("given=500", "given=0"),
            ("given=500", "given=5000"),
            ("given=500", "given=lots"),
            ("asked=1000", "asked=2000"),
            ("per=node", "per=cpu"),
            ("state=cut", "state=oom"),
        ]
    ),
]


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    cluster.teach([MEM, cluster.script("known.sh", "hog 20 2")])


@pytest.fixture(autouse=True)
def cutting(cluster, taught):
    """Each test starts, and so the one before it has ended, with jobs being cut."""
    until(lambda: submit(cluster)[0] == f"{FLOOR_MB}M")


def submit(cluster):
    return cluster.show(cluster.sbatch("--hold", MEM, "known.sh"), "MinMemory", "admin_comment")


def assert_unchanged(cluster, jobs=3):
    for _ in range(jobs):
        assert submit(cluster) == [f"{ASKED_MB}M", "(null)"]


def pauses(cluster):
    return (cluster.folder / "log/slurmctld.log").read_text().count("sfit serve is slow")


def stand_in(cluster, code, connections):
    server = cluster.spawn("python3", "-c", STAND_IN, code, connections, user="slurm")
    server.stdout.readline()
    return server


def delay_boot_after_update(cluster, kind):
    first, second = (cluster.sbatch("--hold", "--wrap=:") for _ in range(2))
    cluster.run("scontrol", "update", f"JobId={second}", f"Dependency={kind}:{first}")
    return cluster.show(second, "DelayBoot")


def test_absent_service(cluster):
    with cluster.stopped("sfit", "KILL"):
        assert_unchanged(cluster)
        assert delay_boot_after_update(cluster, "afterok") == "0:00"
        assert delay_boot_after_update(cluster, "afterany") == "0:01"
        with edited(cluster.folder / "etc/slurmfit.toml", "\ntiers =", "\n#tiers ="):
            assert delay_boot_after_update(cluster, "afterany") == "0:00"
        job_id = cluster.sbatch("--hold", MEM, "known.sh")
        failed = cluster.call("sfit", "explain", job_id)
        assert (failed.returncode, failed.stderr.count("\n")) == (2, 1)
        cluster.root("rm", "/run/slurmfit/submit.sock")
        assert_unchanged(cluster)
    assert "slurmfit was off" in until(lambda: cluster.call("sfit", "explain", job_id).stdout)


def test_a_service_that_is_stopped_first_stores_its_last_decision(cluster):
    job = f"setpriv --reuid=user1 --regid=user1 --clear-groups sbatch --parsable --hold {MEM}"
    job_id = cluster.root("sh", "-c", f"{job} known.sh; kill $(cat /run/pids/sfit.pid)")
    with cluster.stopped("sfit", "0"):
        pass
    assert "steady runs" in cluster.explain(job_id)["why"]


def test_ctrl_c_first_stores_the_last_decision(cluster):
    """The thread that stores decisions is slowed, so only the exit can have stored it."""
    slowed = "from slurm_plugins.store import decisions; decisions.LINGER_S = 600"
    serve = f"{slowed}; from slurm_plugins.cli.main import main; raise SystemExit(main())"
    as_typed = 'echo $$; exec env --default-signal=INT "$@" serve 2>&1'
    with cluster.stopped("sfit"):
        argv = ("sh", "-c", as_typed, "-", sys.executable, "-c", serve)
        service = cluster.spawn(*argv, user="slurm")
        pid = service.stdout.readline().strip()
        try:
            assert any("serving in" in line for line in service.stdout)
            job_id = cluster.sbatch("--hold", MEM, "known.sh")
        finally:
            cluster.root("kill", "-INT", pid)
        assert "Traceback" not in service.communicate()[0]
        assert service.returncode == 130
    assert "steady runs" in cluster.explain(job_id)["why"]


def test_a_stop_does_not_wait_for_the_next_submission(cluster):
    """Given a thread's id, `kill` signals that thread, and leaves the main one asleep."""
    threads = cluster.root("sh", "-c", "ls -v /proc/$(cat /run/pids/sfit.pid)/task").split()
    cluster.root("kill", threads[1])
    with cluster.stopped("sfit", "0"):
        assert_unchanged(cluster, 1)


def test_a_waiting_job_whose_decision_was_lost_gets_its_request_back(cluster):
    job_id = cluster.sbatch("--hold", MEM, "known.sh")
    lost = Token.find(cluster.show(job_id, "admin_comment")).decision_id
    with (
        cluster.stopped("sfit"),
        closing(sqlite3.connect(cluster.state_dir / "decisions.db")) as db,
    ):
        db.execute("DELETE FROM decisions WHERE id = ?", [lost])
        db.commit()
        assert cluster.memory(job_id) == FLOOR_MB
    until(lambda: cluster.memory(job_id) == ASKED_MB)


def test_hung_service_is_soon_left_out(cluster):
    before = pauses(cluster)
    cluster.root("sh", "-c", "kill -STOP $(cat /run/pids/sfit.pid)")
    try:
        burst = f"for _ in $(seq 50); do sbatch --parsable --hold {MEM} known.sh & done; wait"
        with cluster.hook_deadline(SHIPPED_HOOK_S):
            ids = cluster.run("bash", "-c", burst).split()
        assert [cluster.memory(job_id) for job_id in ids] == [ASKED_MB] * 50
        assert 1 <= pauses(cluster) - before <= 4
    finally:
        cluster.root("sh", "-c", "kill -CONT $(cat /run/pids/sfit.pid)")


def test_service_that_is_slow_but_in_time_is_left_out_too(cluster):
    before = pauses(cluster)
    with cluster.stopped("sfit"), cluster.hook_deadline(SHIPPED_HOOK_S):
        server = stand_in(cluster, "time.sleep(0.04); link.send(b'-\\n')", 5)
        assert_unchanged(cluster, 5)
        server.communicate()
    assert pauses(cluster) > before


def test_service_killed_in_the_middle_of_its_answer(cluster):
    with cluster.stopped("sfit"):
        server = stand_in(cluster, f"link.send(b'{TOKEN[:-1]}'); os.kill(os.getpid(), 9)", 1)
        assert_unchanged(cluster)
        server.communicate()
        assert server.returncode == -9


def test_service_that_answers_rubbish(cluster):
    with cluster.stopped("sfit"):
        server = stand_in(cluster, f"link.sendall(b'{TOKEN} .\\n')", 1)
        assert submit(cluster) == ["500M", TOKEN]  # so what follows fails for being rubbish
        server.communicate()
        for answer in RUBBISH:
            server = stand_in(cluster, f"link.sendall({answer!r})", 1)
            until(lambda server=server: assert_unchanged(cluster, 1) or server.poll() is not None)
            assert server.communicate()[1] == ""


def test_full_disk(cluster):
    state = "/run/sandbox/slurmfit"
    with cluster.stopped("sfit"):
        cluster.root("cp", "-a", state, "/run/saved")
        cluster.root("mount", "-t", "tmpfs", "-o", "size=64M,mode=700", "none", state)
        cluster.root("cp", "-a", "/run/saved/.", state)
    assert submit(cluster)[0] == f"{FLOOR_MB}M"
    cluster.call("dd", "if=/dev/zero", f"of={state}/filler", "bs=1M", user="root")
    assert_unchanged(cluster)
    assert "the disk is full" in (cluster.folder / "log/sfit.out").read_text()
    cluster.root("rm", f"{state}/filler")
    until(lambda: submit(cluster)[0] == f"{FLOOR_MB}M")
    with cluster.stopped("sfit"):
        cluster.root("umount", "--lazy", state)


def test_mistake_in_the_configuration_leaves_the_last_good_one(cluster):
    path = cluster.folder / "etc/slurmfit.toml"
    good = path.read_text()
    draft = path.with_suffix(".new")  # or the service may read an empty file, which is a good one
    draft.write_text(f"flor_mb = 1\n{good}")
    draft.replace(path)
    until(lambda: "did you mean floor_mb?" in (cluster.folder / "log/sfit.out").read_text())
    assert submit(cluster)[0] == f"{FLOOR_MB}M"
    draft.write_text(good)
    draft.replace(path)


def test_script_of_four_megabytes(cluster):
    name = cluster.script("huge.sh", "echo ran\n" + f"# {'x' * 997}\n" * 4190)
    job_id = cluster.sbatch(MEM, name)
    assert cluster.finish(job_id) == "COMPLETED"
    assert (cluster.output(job_id), cluster.memory(job_id)) == ("ran\n", ASKED_MB)
    assert cluster.explain(job_id)["reason"] == "oversized"


def test_quotes_newlines_and_invalid_utf8_are_only_text(cluster):
    odd = b"a\"b'c\nd|e\xff\xfe $(touch pwned) %s%n sfit1:id=1,state=oom \\"
    (cluster.home / "odd.sh").write_bytes(b'#!/bin/sh\n# \xc3\x28\nhog 20 2; printf %s "$1"\n')
    argv = [MEM, b"--job-name=" + odd, b"--comment=" + odd, "odd.sh", odd]
    cluster.teach(argv)
    job_id = cluster.sbatch(*argv)
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.memory(job_id) == FLOOR_MB
    assert (cluster.home / f"slurm-{job_id}.out").read_bytes() == odd
    assert cluster.explain(job_id)["action"] == "cut"
    assert not (cluster.home / "pwned").exists()


NO_HOOKS = "slurm_job_submit, slurm_job_modify = nil, nil"
SITE_SCRIPT = """
function slurm_job_submit(job, partitions, uid)
    if job.name == "forbidden" then
        slurm.log_user("not here")
        return slurm.ESLURM_INVALID_ACCOUNT
    end
    job.admin_comment = "site saw " .. job.min_mem_per_node
    if job.name == "whole" then job.shared = 0 end
    job.min_mem_per_node = 2 * job.min_mem_per_node
    return slurm.SUCCESS
end

function slurm_job_modify(update, job, partitions, uid)
    return update.comment == "forbidden" and slurm.ERROR or slurm.SUCCESS
end
"""


def test_the_sites_own_script_runs_first_and_its_verdict_stands(cluster):
    path = cluster.folder / "etc/job_submit.site.lua"
    path.write_text(SITE_SCRIPT)
    for edit in ("", "this is not Lua"):  # a broken edit leaves the last good script in force
        path.write_text(SITE_SCRIPT + edit)
        refused = cluster.call("sbatch", "--job-name=forbidden", MEM, "known.sh")
        assert "not here" in refused.stderr
        assert "Invalid account" in refused.stderr

    job_id = cluster.sbatch("--hold", MEM, "known.sh")
    memory, comment = cluster.show(job_id, "MinMemory", "admin_comment")
    assert memory == f"{FLOOR_MB}M"
    assert comment.startswith(f"site saw {ASKED_MB} sfit1:")
    assert f"asked={2 * ASKED_MB}" in comment
    assert cluster.call("scontrol", "update", f"JobId={job_id}", "Comment=forbidden").returncode
    whole = cluster.sbatch("--hold", "--job-name=whole", MEM, "known.sh")
    assert cluster.memory(whole) == 2 * ASKED_MB
    path.write_text(NO_HOOKS)


REFUSES_ALL = """
function slurm_job_submit() return slurm.ERROR end
function slurm_job_modify() return slurm.ERROR end
"""


def test_the_sites_script_is_not_asked_about_holders_repaid_time_or_a_job_given_back(cluster):
    """Root does here what a node does."""
    cluster.root("sfit", "override", "add", "--name=given-back", "--pin=300M", "--reason=a test")
    options = "-Jgiven-back", "--no-requeue", "--time=10", MEM
    job_id = cluster.sbatch(*options, "--wrap=echo began; sleep 100")
    until(lambda: cluster.output(job_id))
    (environment,) = cluster.folder.glob(f"state/hash.*/job.{job_id}/environment")
    assert b"SLURM_SFIT_SIZED=" in environment.read_bytes()
    path, update = cluster.folder / "etc/job_submit.site.lua", ("scontrol", "update")
    path.write_text(REFUSES_ALL)
    try:
        holder = cluster.sbatch("--hold", "--partition=slurmfit", "--wrap=:", user="root")
        cluster.root(*update, f"JobId={holder}", "Comment=ours")
        assert cluster.show(holder, "admin_comment") == "(null)"
        cluster.root("scancel", holder)

        cluster.root(*update, f"JobId={job_id}", "TimeLimit=+1")
        assert cluster.call(*update, f"JobId={job_id}", "TimeLimit=5").returncode
        assert cluster.call(*update, f"JobId={job_id}", "Comment=other", user="root").returncode

        mark = cluster.show(job_id, "admin_comment").replace("=cut", "=oom,cause=node,once=1")
        cluster.root(*update, f"JobId={job_id}", "Requeue=1", f"AdminComment={mark}")
        cluster.root("scontrol", "requeuehold", job_id)
        restored = ["RUNNING", "1", f"{ASKED_MB}M", "0"]
        until(
            lambda: cluster.show(job_id, "State", "RestartCnt", "MinMemory", "Requeue") == restored
        )
    finally:
        path.write_text(NO_HOOKS)
        cluster.root("scancel", job_id)


SITE_RULES = """
function slurm_job_submit(job, partitions, uid)
    return job.name == FORBIDDEN.name and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify(update, job, partitions, uid)
    return slurm_job_submit(update, partitions, uid)
end
"""


def test_the_sites_script_may_be_spread_over_several_files(cluster):
    path = cluster.folder / "etc/job_submit.site.lua"
    path.with_name("rules.lua").write_text(SITE_RULES)
    path.write_text('FORBIDDEN = {name = "forbidden"}\ndofile("/etc/slurm/rules.lua")')
    try:
        job_id = cluster.sbatch("--hold", MEM, "known.sh")
        assert cluster.memory(job_id) == FLOOR_MB
        assert cluster.call("sbatch", "--job-name=forbidden", MEM, "known.sh").returncode
        assert cluster.call("scontrol", "update", f"JobId={job_id}", "Name=forbidden").returncode
        cluster.run("scontrol", "update", f"JobId={job_id}", "Name=allowed")
        assert cluster.show(job_id, "admin_comment").count("sfit1:") == 1
    finally:
        path.write_text("")
