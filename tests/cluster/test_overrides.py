"""The admin's overrides and modes, and automatic pauses."""

import json
import re

import pytest

from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = where_jobs_cannot_grow

KILLS = True
MEM = f"--mem={ASKED_MB}"
HOG = "hog ${MB:-20} ${S:-2}"


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    names = ("steady.sh", "managed.sh")
    cluster.teach(*([MEM, cluster.script(name, CONSENT + HOG)] for name in names))


@pytest.fixture
def override(cluster):
    def add(*options):
        added = cluster.root("sfit", "override", "add", "--json", "--reason=a ticket", *options)
        return json.loads(added)["id"]

    yield add
    for one in json.loads(cluster.root("sfit", "override", "list", "--json")):
        cluster.root("sfit", "override", "remove", one["id"])
    cluster.root("scancel", "--user=user1")


def size_of(cluster, *options, user="user1"):
    return cluster.memory(cluster.sbatch("--hold", MEM, *options, "steady.sh", user=user))


def test_each_selector_and_size_takes_effect_for_the_very_next_job(cluster, override):
    assert size_of(cluster) == FLOOR_MB
    override("--partition=big", "--floor=600M")
    assert (size_of(cluster), size_of(cluster, "-pbig")) == (FLOOR_MB, 600)
    override("--user=user2", "--account=LAB", "--ceiling=700")
    assert (size_of(cluster), size_of(cluster, user="user2")) == (FLOOR_MB, 700)
    override("--qos=normal", "--name=large-*", "--pin=2G")
    assert size_of(cluster, "-Jlarge-1", "--qos=normal") == 2048
    override("--script=steady.sh", "--exempt")
    assert size_of(cluster, "-Jrenamed") == ASKED_MB


def test_the_narrower_override_wins_and_explain_says_so(cluster, override):
    narrow, wide = override("--user=user1", "--floor=500"), override("--floor=800")
    job_id = cluster.sbatch("--hold", MEM, "steady.sh")
    assert cluster.memory(job_id) == 500
    said = cluster.run("sfit", "explain", job_id)
    assert f"Override {wide}: --floor=800M; its --floor gives way to {narrow}'s" in said
    assert "a ticket" not in said
    assert "(root: a ticket)" in cluster.root("sfit", "explain", job_id)


def test_pending_jobs_follow_an_override_and_its_expiry(cluster, override):
    job_id = cluster.sbatch("--hold", MEM, "steady.sh")
    lasting = override("--user=user1", "--mode=advise")
    until(lambda: cluster.memory(job_id) == ASKED_MB)
    override("--user=user1", "--mode=advise", "--expires=5s")
    cluster.root("sfit", "override", "remove", lasting)
    until(lambda: cluster.memory(job_id) == FLOOR_MB)
    assert "restored: slurmfit is now in advise mode" in cluster.run("sfit", "explain", job_id)


def test_only_admins_give_orders_and_each_is_logged(cluster, override):
    for order in (
        ["mode", "off"],
        ["override", "list"],
        ["override", "add", "--exempt", "--reason=x"],
    ):
        refused = cluster.call("sfit", *order)
        assert (refused.returncode, refused.stderr) == (
            2,
            "sfit: only root and slurm may do that\n",
        )
    remote = ["env", "SUDO_USER=user2", "sfit", "--state=/nonexistent", "override"]
    added = json.loads(cluster.root(*remote, "add", "--json", "--exempt", "--reason=from afar"))
    cluster.root(*remote, "remove", added["id"], "--reason=done")
    last = json.loads(cluster.root("sfit", "override", "log", "--json", "--last=2"))
    assert [(entry["author"], entry["action"], entry["reason"]) for entry in last] == [
        ("user2 as root", "add", "from afar"),
        ("user2 as root", "remove", "done"),
    ]
    own = {"mode", "started", "paused", "stopped_scripts", "stopped_script_count"}
    assert cluster.status("user1").keys() == own


def test_staging_is_proposed_or_forbidden(cluster, override):
    cluster.run("mkdir", "-p", "data")
    where = "--wrap=findmnt -n -o TARGET -T data"
    override("--name=forced", "--stage-out=data")
    override("--name=forbidden", "--no-staging")
    forced = cluster.sbatch("-Jforced", where)
    forbidden = cluster.sbatch("-Jforbidden", "--stage-in=data", "--stage-scratch=new", where)
    assert cluster.finish(forced) == cluster.finish(forbidden) == "COMPLETED"
    (proposed,) = until(lambda: cluster.explain(forced)["auto_staging"])["directories"]
    assert (proposed["template"], proposed["role"], proposed["obstacle"]) == ("data", "out", "")
    assert "an override of the admin's forbids it" in cluster.output(forbidden)
    assert not cluster.output(forbidden).endswith("/data\n")
    assert (cluster.home / "new").is_dir()


def test_a_job_that_cannot_grow_is_cut_only_while_an_admin_allows_a_rerun(cluster, override):
    override("--name=plain", "--pin=300M")
    options = "--hold", "-Jplain", MEM, "--wrap=:"
    advised = cluster.explain(cluster.sbatch(*options))
    assert (advised["action"], advised["reason"], advised["safe_mb"]) == (
        "left",
        "cannot_grow",
        300,
    )
    assert "--requeue" in advised["why"]
    consent = override("--user=user1", "--allow-rerun")
    job_id = cluster.sbatch(*options)
    assert cluster.memory(job_id) == 300
    assert "grow=1" not in cluster.show(job_id, "admin_comment")
    cluster.root("sfit", "override", "remove", consent)
    until(lambda: cluster.memory(job_id) == ASKED_MB)


def test_a_no_requeue_job_is_cut_if_allowed_but_its_retry_is_not(cluster, override):
    options = MEM, "--no-requeue", "managed.sh"
    assert cluster.predict(*options)["reason"] == "no_requeue"
    override("--user=user1", "--allow-no-requeue")
    fits = cluster.sbatch(*options)
    assert cluster.learned(fits)[0]["given_mem_mb"] == FLOOR_MB
    killed = cluster.sbatch(*options, MB=GROWN_MB, S=100)
    assert cluster.finish(killed) != "COMPLETED"
    retry = cluster.sbatch(*options, MB=GROWN_MB)
    assert (cluster.memory(killed), cluster.memory(retry)) == (FLOOR_MB, ASKED_MB)
    assert cluster.finish(retry) == "COMPLETED"


def test_off_restores_pending_jobs_with_no_service_and_running_ones_are_still_rescued(
    cluster, override
):
    gate = cluster.home / "gate"
    gate.touch()
    override("--name=gated", "--pin=300")
    wait = f"--wrap=while [ -e gate ]; do sleep 0.2; done; hog {GROWN_MB} 2"
    running = cluster.sbatch(MEM, "--requeue", "-Jgated", wait)
    waiting = cluster.sbatch("--hold", MEM, "steady.sh")
    array = cluster.sbatch("--hold", f"--mem-per-cpu={ASKED_MB}", "--array=1-3", "steady.sh")
    until(lambda: cluster.show(running, "State") == "RUNNING")
    assert [cluster.memory(job) for job in (running, waiting, array)] == [300, FLOOR_MB, FLOOR_MB]
    assert "steady runs" in cluster.explain(waiting)["why"]  # so it is stored before the kill
    with cluster.stopped("sfit", "KILL"):
        assert "rescued: 1." in cluster.root("sfit", "mode", "off")
        assert cluster.memory(waiting) == cluster.memory(array) == ASKED_MB
    assert cluster.predict(MEM, "steady.sh")["reason"] == "off"
    gate.unlink()
    assert cluster.finish(running) == "COMPLETED"
    assert cluster.root("sfit", "mode", "default") == "The mode is enforce."
    until(lambda: cluster.memory(waiting) == FLOOR_MB)


def test_too_many_rescues_pause_their_user_until_an_admin_lifts_that(cluster, override):
    cluster.configure(pause_after_rescues=3, metrics_port=9341)
    with cluster.stopped("sfit"):
        pass
    override("--user=user2", "--pin=256", "--allow-rerun")
    array = cluster.sbatch(MEM, "--array=1-3", f"--wrap=hog {GROWN_MB} 2", user="user2")
    until(lambda: cluster.status()["paused"] == ["user2"])
    assert (size_of(cluster), size_of(cluster, user="user2")) == (FLOOR_MB, ASKED_MB)
    assert cluster.status("user1")["paused"] == []
    assert "Paused:    cutting, for user2" in cluster.run("sfit", "status", user="user2")

    get = r"exec 3<>/dev/tcp/127.0.0.1/9341; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    metrics = cluster.run("bash", "-c", get)
    (rescues,) = re.findall(r'slurmfit_rescues_total{cause="memory"} (\d+)', metrics)
    assert int(rescues) >= 3  # the restarted service may also have learned of an earlier test's
    assert "slurmfit_paused_users 1.0" in metrics
    assert "user2" not in metrics

    pause = json.loads(cluster.root("sfit", "override", "list", "--json"))[-1]
    cluster.root("sfit", "override", "remove", pause["id"])
    until(lambda: size_of(cluster, user="user2") == 256)
    assert {cluster.finish(f"{array}_{task}") for task in (1, 2, 3)} == {"COMPLETED"}
