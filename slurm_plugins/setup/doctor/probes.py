"""What each check is given, and what it returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.setup.host import Host
from slurm_plugins.slurm import commands, local
from slurm_plugins.slurm.conf_files import SlurmConf
from slurm_plugins.slurm.site import Site, read_site

INSTALL = "Run `sfit install` here."
RECONFIGURE = "run `scontrol reconfigure`"


class Level(StrEnum):
    """How serious a finding is."""

    OK = "ok"
    NOTE = "note"  # slurmfit works, and there is something to know
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    """One line of `sfit doctor`: what a check found, and what the admin can do about it."""

    level: Level
    says: str
    fix: str = ""


ok = partial(Finding, Level.OK)
note = partial(Finding, Level.NOTE)
problem = partial(Finding, Level.PROBLEM)


class Unknown(Exception):
    """A check cannot be made, for a reason that another check reports."""


@dataclass
class HostProbes:
    """A host, with the answers from Slurm and the service that checks share. Each is asked once."""

    host: Host

    @cached_property
    def slurmctld(self) -> SlurmConf | SfitError:
        try:
            return local.running_conf()
        except SfitError as error:
            return error

    @cached_property
    def service(self) -> api.Message | SfitError:
        try:
            return api.ask(self.host.endpoint, {"status": True}, timeout_s=10)
        except SfitError as error:
            return error

    @property
    def running(self) -> SlurmConf:
        if isinstance(self.slurmctld, SfitError):
            raise Unknown
        return self.slurmctld

    @property
    def status(self) -> api.Message:
        if isinstance(self.service, SfitError):
            raise Unknown
        return self.service

    @cached_property
    def site(self) -> Site:
        if isinstance(self.slurmctld, SfitError):
            raise Unknown
        return read_site()

    @cached_property
    def partitions(self) -> dict[str, dict[str, str]]:
        found = commands.show_all("partitions")
        return {one["PartitionName"]: one for one in found if "PartitionName" in one}


Check = Callable[[HostProbes], Iterator[Finding]]
