"""Jobs of one rule, process or client are alike, whatever their manager has named them."""

from dataclasses import replace

import pytest

from predictor import History, Job, Predictor, Settings
from predictor.past.similarity import profile
from slurm_plugins.slurm.accounting.live import attempts_in
from slurm_plugins.slurm.workflows import with_task

RUN = "9a1b2c3d-1111-4222-8333-444455556660"
WRAP = "sbatch --wrap=python -m snakemake --target-jobs 'step2:sample=a,lane=1' --cores 1"
WORKER = (
    "python -m distributed.cli.dask_worker tcp://10.0.0.1:{} --memory-limit 1.86GiB --nworkers 2"
)


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"JobName": RUN, "SubmitLine": WRAP}, "step2 (a_1)"),
        ({"JobName": RUN, "Comment": "rule_step2_wildcards_a_1"}, "step2 (a_1)"),
        ({"JobName": f"mine_{RUN}", "SubmitLine": "sbatch --comment rule_a_b -"}, "a_b ()"),
        ({"JobName": "mine", "Comment": "rule_of_thumb"}, None),
        ({"JobName": "nf-STEP2_(a)", "SubmitLine": "sbatch .command.run"}, "nf-STEP2_(a)"),
        ({"JobName": "nf-core-rnaseq", "SubmitLine": "sbatch head.sh"}, None),
        ({"JobName": "dask-worker", "WorkDir": "/p"}, "dask-worker (/p)"),
    ],
)
def test_accounting_shows_a_workflows_task(row, task):
    (attempt,) = attempts_in([{"JobID": "1", **row}])
    assert attempt.job.task == task


def test_a_rule_is_a_family_across_runs_and_samples_and_its_digits_count():
    def keys(name, task):
        return profile(Job(user="ann", name=name, task=task, script=f"run {name}")).keys

    assert keys("x", "step1 (a)") == keys("y", "step1 (a)")
    assert keys("x", "step1 (a)").family == keys("y", "step1 (b)").family
    assert keys("x", "step1 (a)").family != keys("x", "step2 (a)").family


def test_a_dask_worker_is_sized_from_its_cancelled_runs(tmp_path):
    def worker(port):
        return with_task(Job(user="ann", name="w", script=WORKER.format(port), req_mem_mb=4000))

    ran = {"start": 1, "end": 9, "state": "CANCELLED", "peak_mem_mb": 1000}
    ended = [replace(worker(port), job_id=str(port), **ran) for port in range(3)]
    assert not replace(ended[0], is_worker=False).is_complete
    assert profile(ended[0]).heap_mb == pytest.approx(2 * 1.86 * 1024)
    with History(tmp_path) as history:
        history.add(ended)
    assert 1000 < Predictor(tmp_path, Settings()).size(worker(40000), 10).size_mb < 1500
