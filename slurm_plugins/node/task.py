"""What a staged job's batch step and its other steps have in common. All of it runs as the user."""

import errno
import json
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_plugins.errors import SfitError
from slurm_plugins.node import settings
from slurm_plugins.node.messages import say
from slurm_plugins.node.spool import Attempt
from slurm_plugins.node.wishes import Wishes
from staging.contents import Mover
from staging.descriptors import locked
from staging.placement import Placement
from staging.plan import Directory, Plan
from staging.stage import Stage
from staging.tiers import Tier
from staging.view import Mount, Mounter


class Task:
    def __init__(self, link: socket.socket, job_id: int, node: str) -> None:
        self.mounter, self.job_id, self.node = Mounter(link), job_id, node
        self.config = settings.load(None)

    def begin(self, number: int) -> None:
        self.attempt = Attempt(self.job_id, number, self.node)
        self.tiers = tuple(map(Path, self.mounter.ask("begin", self.attempt.run)["tiers"]))

    def stage(self, directories: list[Directory], wishes: Wishes, **more: Any) -> Stage:
        """`more` is for the plan."""
        plan = Plan(
            tuple(replace(d, is_sealed=self.config.staging.is_sealed(d.path)) for d in directories),
            self.tiers,
            room_mb=wishes.room,
            ram_mb=wishes.ram,
            writes_in_ram=wishes.room is not None,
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
    """It is kept on every tier, since any of them may be full."""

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
def view_note(tiers: list[Tier], attempt: Attempt) -> Iterator[ViewNote]:
    """On a job's other nodes, the first task stages for all. The rest wait, and mount that."""
    with ExitStack() as locks:
        descriptors = []
        for path in dict.fromkeys(view_note_path(tier, attempt) for tier in tiers):
            with suppress(OSError):
                descriptors.append(locks.enter_context(locked(path, os.O_CREAT | os.O_RDWR)))
        yield ViewNote(descriptors)


def view_note_path(tier: Tier, attempt: Attempt) -> Path:
    return tier.cache / f"view.{attempt.run}"
