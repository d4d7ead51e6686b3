"""Recognises the jobs of workflow managers, whose names and scripts are made up for each run."""

import re
from dataclasses import replace

from predictor import Job

# Snakemake's command has `--target-jobs RULE:NAME=VALUE,...`. Its comment has the values alone.
SNAKEMAKE_TARGET = re.compile(r"""--target-jobs[ =]["']?(\w{1,100}):([^\s"']{0,200})""")
SNAKEMAKE_COMMENT = re.compile(r"rule_(\w+?)(?:_wildcards_(.*))?", re.DOTALL)
SNAKEMAKE_RUN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# What dask-jobqueue runs. In accounting that has no scripts, its default name is the only sign.
DASK_COMMAND, DASK_NAME = " -m distributed.cli.dask_worker ", "dask-worker"


def with_task(job: Job, submit_line: str = "", comment: str = "") -> Job:
    """The job with its `task` and `is_worker`, if a workflow manager submitted it."""
    name, text = job.name or "", job.script or submit_line
    if name == DASK_NAME or DASK_COMMAND in text:
        # Its memory depends on its client's program, of which only the folder is known.
        return replace(job, task=f"{name} ({job.workdir or ''})", is_worker=True)
    if "nxf_main" in text or submit_line.endswith(".command.run"):
        return replace(job, task=job.name)  # Nextflow names it `nf-PROCESS_(TAG)`
    task = _snakemake_task(name, text, comment)
    return replace(job, task=task) if task else job


def _snakemake_task(name: str, text: str, comment: str) -> str | None:
    if "snakemake" in text and (target := SNAKEMAKE_TARGET.search(text)):
        values = (pair.partition("=")[2] for pair in target[2].split(","))
        return f"{target[1]} ({'_'.join(values)})"
    if comment and SNAKEMAKE_RUN.search(name) and (rule := SNAKEMAKE_COMMENT.fullmatch(comment)):
        return f"{rule[1]} ({rule[2] or ''})"
    return None
