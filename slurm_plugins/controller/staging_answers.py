"""What the service tells a starting job's node about staging, and a job's owner."""

from dataclasses import asdict
from typing import Any

from pydantic import BaseModel

from slurm_plugins.node.settings import Staging
from slurm_plugins.policy.auto_staging import Verdict, is_one_tasks
from slurm_plugins.policy.path_templates import expanded
from slurm_plugins.slurm.patterns import Ids
from staging.plan import Role

# A copy is given up once it has taken as long as the job would have waited, or this long.
LEAST_COPY_PATIENCE_S = 5


class StartingJob(BaseModel):
    uid: int
    key: str
    ids: Ids
    nodes: int
    workdir: str
    arguments: list[str]


def directories_for(
    job: StartingJob, verdict: Verdict | None, settings: Staging
) -> list[dict[str, Any]]:
    found = []
    for one in verdict.staged if verdict else ():
        is_shared = job.nodes > 1 or (job.ids.is_task and not is_one_tasks(one.template))
        path = expanded(one.template, job.ids, job.workdir, job.arguments)
        if path and (settings.auto or one.is_proposed) and not (one.role is Role.OUT and is_shared):
            patience_s = max(one.waited_s, LEAST_COPY_PATIENCE_S)
            found.append(
                {
                    "path": path,
                    "role": one.role,
                    "saves_early": one.saves_early,
                    "copy_patience_s": patience_s,
                }
            )
    return found


def describe(verdict: Verdict | None) -> dict[str, Any] | None:
    if not verdict:
        return None
    facts = {
        key: getattr(verdict, key) for key in ("state", "why", "gain_s", "unstaged_s", "staged_s")
    }
    return facts | {"directories": [asdict(one) for one in verdict.choices]}
