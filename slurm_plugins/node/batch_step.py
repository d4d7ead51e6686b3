"""Supervises a staged job's script, so that the job ends only once its files are saved."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from slurm_plugins.errors import SfitError
from slurm_plugins.node import wishes
from slurm_plugins.node.messages import say
from slurm_plugins.node.reporting import Reporter
from slurm_plugins.node.task import Task
from slurm_plugins.node.users import own_variables
from slurm_plugins.node.wishes import Wishes
from slurm_plugins.slurm import standing
from staging.errors import StagingError, cause
from staging.journal import RUN_VARIABLE
from staging.outcome import Outcome
from staging.plan import Directory, Role
from staging.supervisor import UNSAVED_STATUS, Supervisor

GATE = 5
# Slurm would kill them at once. This lets a `tee` write its last lines.
STRAGGLER_PATIENCE_S = 1
# How long the tasks of a step whose srun we ended may take to go.
STEP_PATIENCE_S = 40
# slurmctld looks at time limits every 30 s.
EXTEND_BEFORE_S = 60


def run(script_pid: str) -> int:
    supervisor = Supervisor(int(script_pid), GATE, ignores_own_user=True)
    try:
        batch = BatchStep(Task())
    except Exception as error:  # whatever it is, the job runs as written
        say(f"nothing is staged: {cause(error)}")
        supervisor.start({})
        return _as_the_script_ended(supervisor.wait())
    return _as_the_script_ended(batch.supervise(supervisor))


class BatchStep:
    def __init__(self, task: Task) -> None:
        if not (job := standing.of(task.job_id)):
            raise SfitError("slurmctld does not know this job")
        task.begin(job.restarts)
        self._task, self._job = task, job
        self._nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        asked, added = (Wishes.parse(os.environ.get(v, "")) for v in (wishes.ASKED, wishes.ADDED))
        self._wishes = replace(asked, ram=self._spare_ram(asked, added))
        self._reporter = Reporter(task.config, job.name, task.attempt, key=added.key)
        self._refused: list[Outcome] = []
        self._directories = list(filter(self._admits, wishes.merged(asked, added, os.getcwd())))
        self._stage = task.stage(self._directories, self._wishes)
        self._until_ready = ExitStack()
        self._note = self._until_ready.enter_context(task.view_note())
        try:
            self._stage.prepare(task.mounter)
        except BaseException:
            self._stage.discard()
            raise
        self._saves = any(one.tier and one.role is Role.OUT for one in self._stage.outcomes)

    def supervise(self, supervisor: Supervisor) -> int:
        supervisor.start(
            {RUN_VARIABLE: self._task.attempt.run, wishes.STAGED: str(self._for_steps())}
        )
        self._reporter.measure_ourselves()
        with self._stage.working(self._when_ready):
            status = supervisor.wait()
            if supervisor.was_told_to_end and self._is_ending():
                return self._hand_over(status)
            supervisor.stop_stragglers(STRAGGLER_PATIENCE_S)
            self._extend_in_time()
        is_sound = self._finish_other_nodes()
        is_sound &= self._stage.finish(keep=not self._steps_have_gone())
        self._reporter.send(self._refused + self._stage.outcomes)
        return status if is_sound else UNSAVED_STATUS

    def _spare_ram(self, asked: Wishes, added: Wishes) -> int | None:
        """A rerun gets all that its user asked for. So does a job that never asked to be staged."""
        if self._job.was_rescued(self._job.restarts - 1):
            return 0
        return 0 if added.ram is None and asked.is_empty else added.ram

    def _admits(self, directory: Directory) -> bool:
        if not self._task.config.staging.allows(directory.path):
            why = "it is not below a root that the admin lists"
        elif "SLURM_HET_SIZE" in os.environ and directory.role is not Role.IN:
            why = "the components of a heterogeneous job would not see each other's files"
        elif self._nodes > 1 and directory.role is not Role.IN and not self._wishes.per_node:
            why = "nodes would not see each other's files; if they need not, add --stage-per-node"
        else:
            return True
        say(f"{directory.path} is not staged: {why}")
        self._refused.append(Outcome(role=directory.role, path=str(directory.path), unstaged=why))
        return False

    def _for_steps(self) -> Wishes:
        """A step that cannot see a written directory stops, so they hear only of staged ones."""

        def paths(role: Role) -> tuple[str, ...]:
            is_open = self._nodes > 1 or role is Role.IN
            outcomes = self._stage.outcomes
            return tuple(one.path for one in outcomes if one.role is role and (one.tier or is_open))

        return replace(
            self._wishes,
            inputs=paths(Role.IN),
            outputs=paths(Role.OUT),
            scratch=paths(Role.SCRATCH),
            prefetch=False,
            key=f"{self._task.attempt.run}/{self._job.name}",
        )

    def _when_ready(self) -> None:
        with self._until_ready, suppress(OSError):
            self._note.write(self._stage.mounts())
        self._reporter.send(self._refused + self._stage.outcomes)

    def _is_ending(self) -> bool:
        """SIGTERM may also be a warning that the user asked for, after which the job completes."""
        with suppress(SfitError):
            job = standing.of(self._task.job_id)
            return not job or not job.is_running(self._task.attempt.number)
        return False

    def _hand_over(self, status: int) -> int:
        self._stage.stop_saving()  # the node takes no job until we have gone
        if self._saves:
            say(f"the job is being stopped; the agent on {self._task.node} takes over its files")
        return status or UNSAVED_STATUS * self._saves

    def _extend_in_time(self) -> None:
        def extend() -> None:
            with suppress(OSError, StagingError):
                self._task.mounter.ask("extend")

        if self._job.deadline and any(one.role is Role.OUT for one in self._directories):
            # A short flush is over within the first second, and costs slurmctld nothing.
            left_s = self._job.deadline - time.time()
            timer = threading.Timer(max(left_s - EXTEND_BEFORE_S, 1 if left_s > 3 else 0), extend)
            timer.daemon = True
            timer.start()

    def _steps_have_gone(self) -> bool:
        deadline = time.monotonic() + STEP_PATIENCE_S
        while self._stage.is_in_use(besides=[self._task.mounter_pid]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def _finish_other_nodes(self) -> bool:
        if self._nodes == 1 or not self._for_steps().outputs:
            return True
        finish = sys.argv[0], "finish", self._for_steps().key
        command = standing.run_on_each_node(self._task.job_id, self._nodes, *finish)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        with suppress(OSError):
            if (
                subprocess.call(command, env=own_variables(), stdin=subprocess.DEVNULL, cwd="/")
                == 0
            ):
                return True
        say("not all of the other nodes saved their files; their agents will keep trying")
        return False


def _as_the_script_ended(status: int) -> int:
    """Slurm tells a signal from an exit status, so we die as the script did."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
