"""What a staged job's batch step and its other steps have in common. All of it runs as the user."""

import errno
import json
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slurm_plugins import api, node_config
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say
from slurm_plugins.node.spool import StagedAttempt
from slurm_plugins.node_config import NodeConfig
from slurm_plugins.policy.staging_request import StagingRequest
from staging.contents import Mover
from staging.descriptors import locked
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import Directory, Plan
from staging.stage import Stage
from staging.tiers import Tier
from staging.view import Mount, Mounter

# The job cannot end until its report is sent, so a slow service is given up on soon.
TIMEOUT_S = 2


class Task:
    """One staged task on this node: its link to the mounter, its attempt and its tiers."""

    def __init__(self, link: socket.socket, job_id: int, node: str) -> None:
        self.mounter, self.job_id, self.node = Mounter(link), job_id, node
        self.config = node_config.load(None)

    def begin(self, number: int) -> None:
        self.attempt = StagedAttempt(self.job_id, number, self.node)
        self.tiers = tuple(map(Path, self.mounter.ask("begin", self.attempt.run)["tiers"]))

    def stage(self, directories: list[Directory], request: StagingRequest, **more: Any) -> Stage:
        """`more` holds further fields of `Plan`."""
        plan = Plan(
            tuple(directories),
            self.tiers,
            room_mb=request.room,
            ram_mb=request.ram,
            node_ram_share=self.config.staging.ram_percent / 100,
            writes_in_ram=request.room is not None,
            always=self.config.staging.always,
            **more,
        )
        mover = Mover(spares_page_cache="/step_" in Path("/proc/self/cgroup").read_text())
        return Stage(plan, self.attempt.run, say, kept=True, mover=mover)

    def view_note(self) -> AbstractContextManager["ViewNote"]:
        if not (tiers := Placement(Plan((), self.tiers)).tiers):
            raise SfitError("none of this node's tiers can be used")
        return view_note(tiers, self.attempt)


class ViewNote:
    """The list of an attempt's mounts on this node. Each tier has a copy, as any may be full."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def read(self) -> list[Mount] | None:
        for descriptor in self._descriptors:
            with suppress(ValueError):
                text = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
                return [Mount(*mount) for mount in json.loads(text)]
        return None

    def write(self, mounts: list[Mount]) -> None:
        for descriptor in self._descriptors:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
                os.pwrite(descriptor, json.dumps(mounts).encode(), 0)
        if mounts and self.read() is None:
            raise OSError(errno.ENOSPC, "all of this node's tiers are full")


@contextmanager
def view_note(tiers: list[Tier], attempt: StagedAttempt) -> Iterator[ViewNote]:
    """On a job's other nodes, the first task stages for all. The rest wait, and mount that."""
    with ExitStack() as locks:
        descriptors = []
        for path in dict.fromkeys(view_note_path(tier, attempt) for tier in tiers):
            with suppress(OSError):
                descriptors.append(locks.enter_context(locked(path, os.O_CREAT | os.O_RDWR)))
        yield ViewNote(descriptors)


def view_note_path(tier: Tier, attempt: StagedAttempt) -> Path:
    return tier.cache / f"view.{attempt.run}"


class StagingReporter:
    """Tells the service what was staged, for `sfit explain` and for automatic staging."""

    def __init__(
        self,
        config: NodeConfig,
        job: str,
        attempt: StagedAttempt,
        *,
        key: str = "",
        by: str = "job",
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

    def send(self, outcomes: list[Outcome]) -> None:
        report = self._report | {"directories": [asdict(outcome) for outcome in outcomes]}
        with suppress(SfitError, TypeError, ValueError):
            api.ask(self._service, {"staged": report}, TIMEOUT_S)
