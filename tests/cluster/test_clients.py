"""Real workflow tools, unchanged and with no retries of their own, finish while their jobs grow."""

import json
import sys
from dataclasses import replace

import pytest

from predictor import History
from predictor.past.called_files import names_in
from tests.cluster.harness import ASKED_MB, GROWN_MB, until

SNAKEFILE = """
rule all:
    input: expand("out/{sample}.txt", sample=config["samples"].split(","))

rule hold:
    input: "in/{sample}.mb"
    output: "out/{sample}.txt"
    resources: mem_mb=4000, runtime=10, slurm_account="lab", slurm_partition="main"
    shell: "mkdir {output}.tmp; ulimit -m >> {output}; hog $(cat {input}) 3; echo done >> {output}"
"""
SUBMITIT = f"""
import json, os, subprocess, sys, submitit

def hold(mb):
    subprocess.run(["hog", mb, "3"], check=True)
    return int(os.environ["SLURM_MEM_PER_NODE"])

executor = submitit.SlurmExecutor("submitit-logs")
executor.update_parameters(mem={ASKED_MB}, time=10)
jobs = executor.map_array(hold, sys.argv[1:])
print(json.dumps({{job.job_id: job.result() for job in jobs}}))
"""


def learned(cluster, user, count):
    """The user's completed jobs, once the history has so many."""

    def completed():
        jobs = [job for job in cluster.history() if job["user"] == user]
        return sum(job["state"] == "COMPLETED" for job in jobs) >= count

    until(completed)
    with History(cluster.folder / "slurmfit") as history:
        return [job for job in history.jobs() if (job.user, job.state) == (user, "COMPLETED")]


def test_a_submitit_array_finishes_with_a_task_that_outgrows_its_cut(cluster):
    pytest.importorskip("submitit")

    def array(*sizes_mb):
        """Each task's result, which is the memory that it saw."""
        return json.loads(cluster.run(sys.executable, "-c", SUBMITIT, *sizes_mb, user="user2"))

    assert set(array(20, 20, 20).values()) == {ASKED_MB}
    (script,) = {job.script for job in learned(cluster, "user2", 3)}
    (cluster.home / "array.sh").write_text(script)
    until(lambda: cluster.predict("array.sh", user="user2")["safe_mb"])
    results = array(20, GROWN_MB, 20)
    assert set(results.values()) == {ASKED_MB}
    for task in results:
        assert cluster.memory(task) < GROWN_MB
        assert cluster.attempts(task) == ["COMPLETED"]


def test_a_snakemake_workflow_finishes_with_a_job_that_outgrows_its_cut(cluster):
    pytest.importorskip("snakemake_executor_plugin_slurm")
    (cluster.home / "Snakefile").write_text(SNAKEFILE)
    (cluster.home / "in").mkdir()

    def workflow(**sizes_mb):
        """Each output's lines."""
        for sample, size_mb in sizes_mb.items():
            (cluster.home / f"in/{sample}.mb").write_text(str(size_mb))
        cluster.run(
            *(sys.executable, "-m", "snakemake", "--executor=slurm", "--jobs=2"),
            *("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"),
            *("--config", f"samples={','.join(sizes_mb)}"),
        )
        return [(cluster.home / f"out/{sample}.txt").read_text().split() for sample in sizes_mb]

    uncut = workflow(s0=20)
    assert uncut == [[str(4000 * 1024), "done"]]
    # No two of its scripts are the same, so it takes a model. The one real job stands for many.
    (real,) = learned(cluster, "user1", 1)
    assert (real.task, names_in(real.called)) == ("hold (s0)", ["Snakefile"])
    with History(cluster.folder / "slurmfit") as history:
        history.add(earlier(real, number) for number in range(3, 43))
    cluster.root("sfit", "train")
    until(lambda: "using model 1" in (cluster.folder / "log/sfit.out").read_text())
    assert workflow(s1=20, s2=1500) == 2 * uncut
    for job in learned(cluster, "user1", 43)[-2:]:
        assert job.given_mem_mb < 1500
        assert cluster.attempts(job.job_id) == ["COMPLETED"]


def earlier(job, number):
    times = {key: getattr(job, key) - 100 * number for key in ("submit", "start", "end")}
    return replace(job, job_id=f"past{number}", decision_id=None, task=f"hold (s{number})", **times)
