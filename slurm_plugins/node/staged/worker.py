"""Copies a staged job's files. It runs as the job's user, but outside the job's memory limit."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.node.staged import task_link
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.node.staged.task import StagingReporter, Task
from slurm_plugins.node.staged.time_limit import TimeLimit
from slurm_plugins.node.users import become, own_variables
from slurm_plugins.policy import staging_request
from slurm_plugins.policy.staging_request import StagingRequest
from slurm_plugins.slurm import job_state, local, patterns
from staging import background, linux
from staging.calls.seccomp import HOLDS_ALL
from staging.errors import StagingError, cause
from staging.outcome import Outcome
from staging.plan import Directory, Role
from staging.stage import Stage
from staging.supervisor import UNSAVED_STATUS

# How long a step's tasks may take to exit after we have ended their srun.
STEP_TIMEOUT_S = 40
# How long the calls of a job that is being stopped may wait for saves, in all.
SHARE_OF_KILL_WAIT, UNNOTICED_S, LOOK_EVERY_S = 0.25, 0.2, 0.05


def run(
    parent: socket.socket,
    mounter: socket.socket,
    listener: socket.socket,
    job: JobStart,
    directories: list[Directory],
    holds_calls: bool,
    refusal: str | None,
) -> None:
    become(job.uid, job.gid)
    linux.set_command_line("sfit-node worker")
    task_link.take_streams(parent)
    if refusal and not job.asked.is_empty:
        say(f"nothing is staged: {refusal}")
    worker = Worker(Task(mounter, job.job_id, job.node), job, directories, listener, holds_calls)
    threading.Thread(target=worker.stop_when_closed, args=[parent], daemon=True).start()
    services = worker.start, worker.terminated, worker.stop, worker.finish
    task_link.serve(parent, {one.__name__: one for one in services})
    worker.stop_answering()


class Worker:
    """Answers the script's parent: stages in at `start`, and saves at `finish`."""

    def __init__(
        self,
        task: Task,
        job: JobStart,
        directories: list[Directory],
        listener: socket.socket,
        holds_calls: bool,
    ) -> None:
        self._task, self._job, self._directories = task, job, directories
        self._calls = listener if holds_calls else None
        self._refused: list[Outcome] = []
        self._stage: Stage | None = None
        self._working, self._is_closed = ExitStack(), threading.Event()

    def start(self, parent: int, umask: int) -> dict[str, str] | None:
        """Stages in, and returns variables for the script. None if the script must not start."""
        os.umask(umask)
        self._parent = parent
        try:
            if not (found := job_state.of(self._job.job_id)):
                raise SfitError("slurmctld does not know this job")
            flush_minutes = self._task.config.staging.flush_minutes
            self._job_state = found
            self._limit = TimeLimit(self._task.mounter, found.deadline, flush_minutes)
            with self._limit.repaying():
                if not self._wait_for_dependencies():
                    return None
                if not self._directories:
                    return {}
                stage = self._stage_in()
        except Exception as error:  # whatever it is, the job runs as written
            if not self._job.asked.is_empty:
                say(f"nothing is staged: {cause(error)}")
            return {}
        self._working.enter_context(stage.working(lambda: self._report(stage)))
        return stage.common_variables() | {staging_request.STAGED: str(self._for_steps(stage))}

    def terminated(self) -> None:
        """At a SIGTERM. The script may now have only Slurm's KillWait to write a checkpoint."""
        if self._stage and self._calls:
            background.start(partial(self._exit_if_in_the_way, self._stage, self._calls))

    def stop(self, status: int) -> int | None:
        """After a SIGTERM: the job's exit status, or None if it was the user's own --signal."""
        with suppress(SfitError):
            if self._stage and self._is_being_stopped():
                self._stage.stop_saving()  # the node takes no job until we have answered
                if self._stage.has_unsaved():
                    say("the job is being stopped; slurmfit will still save its files")
                self._report(self._stage)
                return status or UNSAVED_STATUS * self._stage.has_unsaved()
        return None

    def finish(self, status: int) -> int:
        """Saves the outputs. Returns the job's exit status, a failure if they are not saved."""
        if not (stage := self._stage):
            return status
        if any(one.role is Role.OUT for one in self._directories):
            self._limit.extend_when_near()
        self._working.close()
        is_saved = self._finish_other_nodes(stage)
        is_saved &= stage.finish(keep=not self._steps_have_gone(stage))
        if is_saved:
            self._task.mounter.ask("saved")
        self._report(stage)
        return status if is_saved else UNSAVED_STATUS

    def stop_when_closed(self, parent: socket.socket) -> None:
        """Stops copying when Slurm kills the script's parent. The agent then saves the rest."""
        (poll := select.poll()).register(parent, select.POLLRDHUP)
        poll.poll()
        self._is_closed.set()
        if self._stage:
            self._stage.stop_staging_in()
            self._stage.stop_saving()

    def stop_answering(self) -> None:
        if self._stage:
            self._stage.answering.stop()

    def _is_being_stopped(self) -> bool:
        job = job_state.of(self._job.job_id)
        return not (job and job.is_running(self._task.attempt.number))

    def _exit_if_in_the_way(self, stage: Stage, calls: socket.socket) -> None:
        """Once we have gone, no call waits for a save, and the agent saves the files."""

        def kept_job_waiting(seconds: float) -> bool:
            while seconds > 0 and not self._is_closed.wait(LOOK_EVERY_S):
                seconds -= LOOK_EVERY_S * stage.answering.waits_for_a_save
            return seconds <= 0

        with suppress(SfitError, OSError):
            if kept_job_waiting(UNNOTICED_S) and self._is_being_stopped():
                kill_wait_s = int(local.running_conf().value("KillWait").split()[0])
                if kept_job_waiting(SHARE_OF_KILL_WAIT * kill_wait_s - UNNOTICED_S):
                    stage.answering.stop()
                    calls.shutdown(socket.SHUT_RDWR)  # our exit may wait for the file server
                    os._exit(0)

    def _wait_for_dependencies(self) -> bool:
        if self._task.mounter.ask("must wait"):
            say("waiting for the files of an earlier job, which its node is still saving")
        while self._task.mounter.ask("must wait"):
            if self._is_closed.wait(1) or self._limit.patience_s <= 0:
                if not (self._is_closed.is_set() or self._task.mounter.ask("surely needed")):
                    say("no longer waiting, since this job may not need those files")
                    return True
                say("those files are still not saved, so this job does not begin")
                return False
        return True

    def _stage_in(self) -> Stage:
        task, job = self._task, self._job
        task.begin(self._job_state.restarts)
        is_rerun = self._job_state.was_rescued(self._job_state.restarts - 1)
        self._request = replace(job.asked, ram=0 if is_rerun else job.added.ram)
        self._reporter = StagingReporter(
            task.config, self._job_state.name, task.attempt, key=job.added.key
        )
        allowed = filter(self._may_stage, self._directories)
        stage = self._stage = task.stage(
            [self._as_it_is_here(one) for one in allowed],
            self._request,
            makes_outputs=job.nodes > 1,
            has_volumes=True,
            patience_s=self._limit.patience_s / 2,
        )
        timer = threading.Timer(self._limit.patience_s, stage.stop_staging_in)
        timer.daemon = True
        timer.start()
        try:
            stage.prepare(task.mounter, self._calls)
            if self._is_closed.is_set():
                raise StagingError("the job was stopped")
        except BaseException:
            stage.discard()
            self._stage = None
            raise
        finally:
            timer.cancel()
        return stage

    def _may_stage(self, directory: Directory) -> bool:
        job, is_written = self._job, directory.role is not Role.IN
        if not self._task.config.staging.allows(directory.path):
            roots = ", ".join(map(str, self._task.config.staging.roots))
            why = f"only directories below these may be staged: {roots}"
        elif "SLURM_HET_SIZE" in job.variables and is_written:
            why = "the components of a heterogeneous job would not see each other's files"
        elif job.nodes > 1 and is_written and not self._request.per_node:
            why = "nodes would not see each other's files; if they need not, add --stage-per-node"
        elif (
            directory.is_asked
            and directory.role is Role.OUT
            and self._is_shared_by_tasks(directory)
        ):
            why = (
                "the array's tasks would not see each other's files; name each one's own "
                "directory with %a, or add --stage-separate if they write separate files"
            )
        else:
            return True
        if directory.is_asked:
            say(f"{directory.path} is not staged: {why}")
        role, path = directory.role, str(directory.path)
        self._refused.append(
            Outcome(role=role, path=path, unstaged=why, is_asked=directory.is_asked)
        )
        return False

    def _as_it_is_here(self, directory: Directory) -> Directory:
        """Only here: on other nodes nothing runs beside the job to check a sealed input in full."""
        works_in_it = Path(self._job.workdir).resolve().is_relative_to(directory.path)
        has_other_nodes = self._job.nodes > 1 or "SLURM_HET_SIZE" in self._job.variables
        is_unseen = works_in_it or has_other_nodes or not (self._calls and HOLDS_ALL)
        sees_writes = directory.is_asked or directory.role is not Role.IN or not is_unseen
        is_sealed = self._task.config.staging.is_sealed(directory.path)
        return replace(directory, is_sealed=is_sealed, sees_writes=sees_writes)

    def _is_shared_by_tasks(self, directory: Directory) -> bool:
        """Whether all the tasks of an array name this same directory."""
        job = self._job
        own = StagingRequest(outputs=tuple(filter(patterns.differs_by_task, job.asked.outputs)))
        own_paths = {one.path for one in own.directories(job.workdir, job.ids.expand)}
        return job.ids.is_task and not directory.is_separate and directory.path not in own_paths

    def _for_steps(self, stage: Stage) -> StagingRequest:
        """The request that later steps find in their environment.

        Tasks on other nodes stage by it. A task on this node stops if it cannot see a written
        directory. Inputs that the job did not ask for are left out, since on other nodes nothing
        would check the order of their files, or follow other people's changes.
        """

        def paths(role: Role) -> tuple[str, ...]:
            outcomes = [one for one in stage.outcomes if one.role is role]
            outcomes = [one for one in outcomes if one.is_asked or role is not Role.IN]
            return tuple(one.path for one in outcomes if self._job.nodes > 1 or not one.unstaged)

        return replace(
            self._request,
            inputs=paths(Role.IN),
            outputs=paths(Role.OUT),
            scratch=paths(Role.SCRATCH),
            prefetch=False,
            ram=self._request.ram if self._request.room is not None else 0,
            key=f"{self._task.attempt.run}/{self._job_state.name}",
        )

    def _report(self, stage: Stage) -> None:
        self._reporter.send(self._refused + stage.outcomes)

    def _steps_have_gone(self, stage: Stage) -> bool:
        deadline = time.monotonic() + STEP_TIMEOUT_S
        while stage.is_in_use(besides=[self._parent]):
            if self._is_closed.wait(0.2) or time.monotonic() > deadline:
                return False
        return True

    def _finish_other_nodes(self, stage: Stage) -> bool:
        steps = self._for_steps(stage)
        if self._job.nodes == 1 or not (steps.outputs or steps.scratch):
            return True
        finish = sys.argv[0], "finish", steps.key
        command = job_state.run_on_each_node(self._job.job_id, self._job.nodes, *finish)
        with suppress(OSError):
            if not subprocess.call(command, env=own_variables(), stdin=subprocess.DEVNULL, cwd="/"):
                return True
        say("not all of the other nodes saved their files; their agents will keep trying")
        return False
