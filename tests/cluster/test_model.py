"""`sfit train`, and scripts that have never run."""

import json
import time

import pytest

from predictor import History
from slurm_plugins.sandbox.files import ROOT
from slurm_plugins.sandbox.invented_past import TASKS, invented_jobs, script_for
from tests.cluster.harness import until

SMALL, *_, LARGE = TASKS
OPTIONS = ("--hold", "--job-name=job.sh", "--mem=8000")


@pytest.fixture(scope="module", autouse=True)
def past(cluster):
    cluster.configure(encoder="hashed")
    with History(cluster.folder / "slurmfit") as history:
        history.add(invented_jobs(800, ["user1", "user2"], int(time.time())))


def new_script(cluster, task, label):
    (cluster.home / f"{label}.sh").write_text(script_for(task, label))
    return f"{label}.sh"


def train(cluster):
    """Returns once the running service uses the new model."""
    report = json.loads(cluster.root("sfit", "train", "--json"))
    log = cluster.folder / "log/sfit.out"
    until(lambda: f"using model {report['version']}" in log.read_text())
    return report


def test_the_running_service_swaps_a_model_in_and_out(cluster):
    small, large = new_script(cluster, SMALL, "small"), new_script(cluster, LARGE, "large")
    assert cluster.predict(*OPTIONS, small)["action"] == "left"
    train(cluster)
    sizes = [cluster.memory(cluster.sbatch(*OPTIONS, name)) for name in (small, large)]
    assert TASKS[SMALL] < sizes[0] < sizes[1]
    assert TASKS[LARGE] < sizes[1] < 8000
    cluster.root("sfit", "model", "rollback", "0")
    until(lambda: cluster.predict(*OPTIONS, small)["action"] == "left")


def test_a_waiting_job_is_sized_again_when_its_embedding_arrives(cluster):
    hub = pytest.importorskip("huggingface_hub")
    hub.snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2",
        local_dir=cluster.folder / "opt/minilm",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
    )
    cluster.configure(encoder=f"{ROOT}/opt/minilm")
    assert train(cluster)["encoder"] == f"{ROOT}/opt/minilm"
    job_id = cluster.sbatch(*OPTIONS, new_script(cluster, SMALL, "embedded"))
    (change,) = until(lambda: cluster.explain(job_id)["changes"], 120)
    unread = cluster.explain(job_id)["safe_mb"] or 8000
    assert TASKS[SMALL] < change["size_mb"] == cluster.memory(job_id) < unread
