"""`sfit-node wait`: ends once the files of the user's stopped job are saved. See shims/waiting.c.

It asks the service, so it does not wait for a job that is COMPLETING for any other reason.
"""

import os
import time
from contextlib import suppress

from slurm_plugins import api, node_config
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.node.spool import StagedAttempt
from slurm_plugins.node.staged.job_start import shortened
from slurm_plugins.slurm import job_state
from slurm_plugins.slurm.dependency import jobs_that_may_fail

ASK_TIMEOUT_S = 2
OWN_JOB_ENDED = 3
# Once we are waiting, the service may be silent for this long, as when it restarts.
LONGEST_SILENCE_S = 30
# We ask again after this share of the time so far, so that many long waits cost the service little.
PAUSE_SHARE, SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 0.5, 20


def run(ticket: str, dependency: str, name: str, own_job: str) -> int:
    """sbatch gives a `ticket`. srun and salloc give their `dependency`, and `name=NAME`.

    `own_job` is given by salloc, whose command Slurm does not stop when its job is cancelled.
    """
    job_name = shortened(name.removeprefix("name=")) if "singleton" in dependency.lower() else None
    if not (ids := jobs_that_may_fail(dependency)) and not ticket and not job_name:
        return 0
    question = {"saving": {"ids": ids, "job_name": job_name, "ticket": ticket or None}}
    with suppress(SfitError):
        service = api.Endpoint(**node_config.load(None).api)
        answer = api.ask(service, question, ASK_TIMEOUT_S)
        running = job_state.running_of(os.getuid()) if answer["runs"] and not ticket else ()
        if runs := {one for one in answer["runs"] if StagedAttempt.of(one).job_id not in running}:
            say("waiting for the files of a stopped job, which its node is still saving")
            if not _are_saved_within(answer["limit_s"], runs, service, question):
                say("no longer waiting, although those files may not be saved yet")
            if own_job and int(own_job) not in job_state.running_of(os.getuid()):
                say(f"job {own_job} has ended meanwhile, so its command is not run")
                return OWN_JOB_ENDED
    return 0


def _are_saved_within(
    limit_s: float, runs: set[str], service: api.Endpoint, question: api.Message
) -> bool:
    began = heard = time.monotonic()
    while (now := time.monotonic()) < min(began + limit_s, heard + LONGEST_SILENCE_S):
        time.sleep(min(max(SHORTEST_PAUSE_S, PAUSE_SHARE * (now - began)), LONGEST_PAUSE_S))
        with suppress(SfitError):
            answer, heard = api.ask(service, question, ASK_TIMEOUT_S), time.monotonic()
            if runs.isdisjoint(answer["runs"]):
                return runs.isdisjoint(answer["given_up"])
    return False
