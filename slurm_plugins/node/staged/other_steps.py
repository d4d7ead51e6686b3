"""Gives a task on another node the same directories as its job's batch script."""

import socket

from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.node.spool import Spool, StagedAttempt
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.node.staged.task import StagingReporter, Task
from staging import linux
from staging.errors import StagingError


def enter(job: JobStart, mounter: socket.socket) -> int:
    """`sfit-node step`. It fails only if the task would miss files that the job writes here."""
    staged = job.asked
    run, _, job_name = staged.key.partition("/")
    linux.prctl(linux.PR_SET_DUMPABLE, 0)  # so the job cannot borrow the link to the mounter
    batch, task = StagedAttempt.of(run), Task(mounter, job.job_id, job.node)
    if task.job_id != batch.job_id:  # srun made a job of its own, which no supervisor would save
        return 0
    try:
        if task.node == batch.node:
            raise SfitError("the job's staged directories are no longer mounted on this node")
        task.begin(batch.number)
        with task.view_note() as note:
            if (mounts := note.read()) is None:
                if Spool(task.config.staging.spool_dir).unsaved_marker(task.attempt).exists():
                    raise SfitError(f"something deleted the job's local copies on {task.node}")
                stage = task.stage(staged.directories("/"), staged, makes_outputs=True)
                stage.prepare(task.mounter)
                note.write(stage.mounts())
                stage.leave()
        if mounts is not None:  # an input of many files takes a while, so the tasks do it at once
            task.mounter.mount(mounts)
            return 0
    except (SfitError, StagingError, OSError):
        if staged.outputs or staged.scratch:
            raise
        say("this step reads its inputs from the shared file system")
        return 0
    StagingReporter(task.config, job_name, task.attempt).send(stage.outcomes)
    return 0
