"""`sfit-node wait`: ends once the files of a stopped job are saved. See shims/waiting.c."""

import os
import time
from contextlib import suppress

from slurm_plugins import node_config
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.node.staged.dependencies import SHORTEST_PAUSE_S, Dependencies, Dependent
from slurm_plugins.slurm import job_state
from slurm_plugins.slurm.dependency import UPDATED

OWN_JOB_ENDED = 3
# Once we are waiting, the service may be silent for this long, as when it restarts.
LONGEST_SILENCE_S = 30


def run(caller: str, job: str, dependency: str, name: str) -> int:
    """`job` is a ticket for sbatch, and an id for srun and salloc. `name` is `name=NAME`."""
    with suppress(SfitError):
        config, uid = node_config.load(None), os.getuid()
        if caller == "sbatch":
            dependent = Dependent(uid, ticket=job)
        else:
            must_look = config.staging.is_on if caller == "salloc" else UPDATED in dependency
            jobs = _own_jobs(job) if must_look else []
            dependency = ",".join([dependency, *(one.sites_dependency for one in jobs)])
            updated = tuple(one.name for one in jobs if one.is_updated)
            dependent = Dependent(uid, dependency, name.removeprefix("name="), updated=updated)
        has_waited = _wait(Dependencies(config, dependent))
        # Slurm does not stop salloc's command when its job is cancelled.
        if has_waited and caller == "salloc" and job and not _is_running(int(job)):
            say(f"job {job} has ended meanwhile, so its command is not run")
            return OWN_JOB_ENDED
    return 0


def _own_jobs(job_id: str) -> list[job_state.JobState]:
    """With `salloc --no-shell`, we know only the job's session."""
    with suppress(SfitError):
        if job_id:
            return [job] if (job := job_state.of(int(job_id))) else []
        jobs, session = job_state.of_user(os.getuid(), "RUNNING").values(), str(os.getsid(0))
        return [job for job in jobs if job.session == session]
    return []


def _is_running(job_id: int) -> bool:
    return bool((job := job_state.of(job_id)) and job.is_running(job.restarts))


def _wait(awaited: Dependencies) -> bool:
    """Returns whether there was anything to wait for."""
    began = time.monotonic()
    if not awaited.are_being_saved() or not awaited.are_unsaved_after_a_moment():
        return False
    say("waiting for the files of a stopped job, which its node is still saving")
    while awaited.are_being_saved():
        if time.monotonic() > min(began + awaited.limit_s, awaited.heard + LONGEST_SILENCE_S):
            break
        time.sleep(SHORTEST_PAUSE_S)
    if awaited.states():
        say("no longer waiting, although those files may not be saved yet")
    return True
