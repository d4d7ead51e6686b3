"""Nobody sees another user's jobs through us, and nobody but Slurm can ask for a size."""

import json
import sys

import pytest

CONNECT = """
import socket
link = socket.socket(socket.AF_UNIX)
link.connect("/run/slurmfit/submit.sock")
body = b"event\\0submit\\0user_id\\0000\\0"
link.sendall(b"sfit1 %09d\\n%s" % (len(body), body))
print(link.recv(100).decode())
"""
ASK = """
import json, os, pathlib, sys
from slurm_plugins.config import load_config
from slurm_plugins.api import ask
config = load_config(pathlib.Path(os.environ["SFIT_CONFIG"]))
print(json.dumps(ask(config.endpoint, json.loads(sys.argv[1]))))
"""
UNSEALED = """
import socket
link = socket.create_connection(("127.0.0.1", 6840))
link.recv(100)
link.sendall(b'{"explain": "1"}\\n')
print(link.recv(100))
"""


@pytest.fixture(scope="module")
def job_id(cluster):
    return cluster.sbatch(
        "--mem=1000", cluster.script("mine.sh", "API_TOKEN=hunter2hunter2 hog 20 1")
    )


@pytest.mark.parametrize("user", ["root", "slurm"])
def test_slurm_user_and_root_can_use_the_socket_and_the_store(cluster, job_id, user):
    assert cluster.run("python3", "-c", CONNECT, user=user).startswith("sfit1:")
    assert cluster.call("sfit", "history", user=user).returncode == 0
    assert cluster.explain(job_id, user)["asked_mb"] == 1000


def test_a_user_cannot_use_the_socket_even_if_its_permissions_are_opened(cluster):
    assert "PermissionError" in cluster.call("python3", "-c", CONNECT).stderr
    cluster.root("chmod", "777", "/run/slurmfit", "/run/slurmfit/submit.sock")
    assert "sfit1:" not in cluster.call("python3", "-c", CONNECT).stdout


def test_a_user_cannot_read_the_store(cluster, job_id):
    for name in ("history.db", "decisions.db"):
        assert (cluster.folder / "slurmfit" / name).stat().st_mode & 0o077 == 0
        assert "Permission denied" in cluster.call("cat", f"../slurmfit/{name}").stderr
    for command in ("history", "sync", "train"):
        done = cluster.call("sfit", command)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_secrets_never_reach_the_store(cluster, job_id):
    cluster.finish(job_id)
    cluster.root("sfit", "sync")
    stored = b"".join(path.read_bytes() for path in (cluster.folder / "slurmfit").glob("*.db*"))
    assert b"hog 20 1" in stored
    assert b"hunter2" not in stored


def test_anothers_job_looks_like_no_job(cluster, job_id):
    assert cluster.explain(job_id)["asked_mb"] == 1000
    theirs = cluster.call("sfit", "explain", job_id, user="user2")
    absent = cluster.call("sfit", "explain", "9999", user="user2")
    assert (theirs.returncode, theirs.stdout) == (2, "")
    assert theirs.stderr == absent.stderr.replace("9999", job_id)


def test_a_prediction_can_be_collected_by_its_own_user_only(cluster, job_id):
    cluster.run("env", "SLURM_SFIT_PREDICT=ticket", "sbatch", "--test-only", "mine.sh")

    def collect(user):
        question = json.dumps({"predict": "ticket", "uid": 64101, "user": "user1"})
        return json.loads(cluster.run(sys.executable, "-c", ASK, question, user=user))["decision"]

    assert collect("user2") is None
    assert collect("user1")["asked_mb"] == 1000


def test_a_question_without_a_credential_gets_no_answer(cluster, job_id):
    assert cluster.run("python3", "-c", UNSEALED) == "b''"
    assert cluster.explain(job_id)["asked_mb"] == 1000


def test_a_user_cannot_write_the_token(cluster, job_id):
    held = cluster.sbatch("--hold", "--mem=100", "mine.sh")
    forged = "AdminComment=sfit1:id=1,state=oom,per=node,asked=16000,given=100"
    assert cluster.call("scontrol", "update", f"JobId={held}", forged).returncode
    cluster.root("sfit", "sweep")
    assert cluster.memory(held) == 100
