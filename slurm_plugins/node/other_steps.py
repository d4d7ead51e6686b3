"""Gives a task of an srun step the same view as its job's batch script."""

import os

from slurm_plugins.errors import SfitError
from slurm_plugins.node import wishes
from slurm_plugins.node.messages import say
from slurm_plugins.node.reporting import Reporter
from slurm_plugins.node.spool import Attempt, Spool
from slurm_plugins.node.task import Task
from slurm_plugins.node.wishes import Wishes
from staging.errors import StagingError


def enter() -> int:
    """It fails only if it could not show this task files that the job has staged on this node."""
    staged = Wishes.parse(os.environ[wishes.STAGED])
    run, _, job_name = staged.key.partition("/")
    batch, task = Attempt.of(run), Task()
    if task.job_id != batch.job_id:  # srun made a job of its own, which no supervisor would save
        return 0
    try:
        task.begin(batch.number)
        with task.view_note() as note:
            if (mounts := note.read()) is not None:
                task.mounter.mount(mounts)
                return 0
            if task.node == batch.node:
                raise SfitError("the batch step has left no note of its mounts")
            if Spool(task.config.staging.spool_dir).witness(task.attempt).exists():
                raise SfitError(f"something deleted the job's local copies on {task.node}")
            stage = task.stage(staged.directories("/"), staged)
            stage.prepare(task.mounter)
            note.write(stage.mounts())
            stage.leave()
    except (SfitError, StagingError, OSError):
        if staged.outputs or staged.scratch:
            raise
        say("this step reads its inputs from the shared file system")
        return 0
    Reporter(task.config, job_name, task.attempt).send(stage.outcomes)
    return 0
