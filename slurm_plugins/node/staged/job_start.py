"""What the SPANK plugin says of a job that is starting. Only its ids and its node are trusted."""

import re
from dataclasses import dataclass

from slurm_plugins.policy.staging_request import StagingRequest
from slurm_plugins.slurm.patterns import Ids


@dataclass(frozen=True)
class JobStart:
    """A job that is starting. `asked` is its user's staging, and `added` the service's."""

    node: str
    job_id: int
    uid: int
    gid: int
    groups: list[int]
    workdir: str
    asked: StagingRequest
    added: StagingRequest
    variables: dict[str, str]

    @property
    def ids(self) -> Ids:
        task = self.number("SLURM_ARRAY_TASK_ID", -1)
        return Ids(self.job_id, self.number("SLURM_ARRAY_JOB_ID", self.job_id), task)

    @property
    def name(self) -> str:
        """`12`, or `12_3`."""
        return f"{self.ids.array}_{self.ids.task}" if self.ids.is_task else str(self.job_id)

    @property
    def job_name(self) -> str:
        return shortened(self.variables.get("SLURM_JOB_NAME", ""))

    @property
    def ticket(self) -> str:
        """By which `sbatch --wait` knows its job. See shims/waiting.c."""
        found = self.variables.get("SLURM_SFIT_WAIT", "")
        return found if re.fullmatch("[0-9a-f]{12}", found) else ""

    @property
    def nodes(self) -> int:
        return self.number("SLURM_JOB_NUM_NODES", 1)

    def number(self, variable: str, default: int) -> int:
        text = self.variables.get(variable, "")
        return int(text) if text.isdecimal() and len(text) <= 10 else default


def shortened(job_name: str) -> str:
    """A job's name as the service knows it."""
    return ascii(job_name)[:60]
