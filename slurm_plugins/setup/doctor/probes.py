"""A host, with what several checks need to ask about it, each asked once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.setup.doctor.finding import Finding
from slurm_plugins.setup.host import Host
from slurm_plugins.slurm import local
from slurm_plugins.slurm.conf_files import SlurmConf
from slurm_plugins.slurm.holders import PARTITION
from slurm_plugins.slurm.site import Site, read_site

INSTALL = "Run `sfit install` here."
RECONFIGURE = "run `scontrol reconfigure`"


class Unknown(Exception):
    """A check cannot be made, for a reason that another check reports."""


@dataclass
class HostProbes:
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
    def holders_partition(self) -> dict[str, str]:
        return local.partition_settings(PARTITION)


Check = Callable[[HostProbes], Iterator[Finding]]
