"""Tells the service what was staged, for `sfit explain` and for what it learns of memory."""

import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.node.settings import NodeConfig
from slurm_plugins.node.spool import Attempt
from staging.outcome import Outcome

# The job's end waits for this, and the report is worth less than that.
TIMEOUT_S = 2


class Reporter:
    def __init__(
        self, config: NodeConfig, job: str, attempt: Attempt, *, key: str = "", by: str = "job"
    ) -> None:
        self._service = api.Endpoint(**config.api)
        self._report: api.Message = {
            "job_id": job,
            "attempt": attempt.number,
            "node": attempt.node,
            "by": by,
            "key": key,
            "raw_id": attempt.job_id,
        }

    def count_in(self, status: str) -> None:
        """Slurm counts the script's parent in the job's peak. This is its /proc/PID/status."""
        sizes_kb = dict(re.findall(r"(\w+):\s+(\d+) kB", status))
        self._report["resident_mb"] = int(sizes_kb["VmRSS"]) / 1024
        self._report["anonymous_mb"] = int(sizes_kb["RssAnon"]) / 1024
        self._report["cgroup_v2"] = Path("/sys/fs/cgroup/cgroup.controllers").exists()

    def send(self, outcomes: list[Outcome]) -> None:
        report = self._report | {"directories": [asdict(outcome) for outcome in outcomes]}
        with suppress(SfitError, TypeError, ValueError):
            api.ask(self._service, {"staged": report}, TIMEOUT_S)
