"""`sfit doctor`: checks each thing that slurmfit assumes, and changes nothing."""

from collections.abc import Iterator

from slurm_plugins.errors import SfitError
from slurm_plugins.setup.doctor import (
    cluster_checks,
    controller_checks,
    growth_checks,
    host_checks,
    node_checks,
)
from slurm_plugins.setup.doctor.probes import Check, Finding, HostProbes, Level, Unknown, problem
from slurm_plugins.setup.host import Host, HostRole
from staging.errors import StagingError, cause

__all__ = ["Level", "examine"]

EVERY_ROLE, PRIMARY, NODES = set(HostRole), {HostRole.CONTROLLER}, {HostRole.NODE}
CONTROLLERS = {HostRole.CONTROLLER, HostRole.BACKUP}
CHECKS: tuple[tuple[set[HostRole], tuple[Check, ...]], ...] = (
    (EVERY_ROLE, (host_checks.config, host_checks.slurm, host_checks.credentials)),
    (EVERY_ROLE, (host_checks.files, host_checks.plugin, host_checks.service)),
    (PRIMARY, (cluster_checks.accounting, cluster_checks.peaks, cluster_checks.enforcement)),
    (PRIMARY, (cluster_checks.requeue, cluster_checks.output, cluster_checks.billing)),
    (CONTROLLERS, (controller_checks.hook, controller_checks.fallback, controller_checks.sweep)),
    (CONTROLLERS, (controller_checks.called,)),
    (PRIMARY, (controller_checks.submission, controller_checks.mode, controller_checks.nodes)),
    (PRIMARY, (growth_checks.partition, growth_checks.holders)),
    (PRIMARY, (growth_checks.leftovers, growth_checks.growth)),
    (PRIMARY, (controller_checks.store, controller_checks.upkeep)),
    (PRIMARY, (controller_checks.staging_epilog, controller_checks.backups)),
    (NODES, (node_checks.slurmd, node_checks.agent, node_checks.program, node_checks.epilog)),
    (NODES, (node_checks.gpus, node_checks.tiers, growth_checks.kernel)),
)


def examine(host: Host) -> Iterator[tuple[str, Finding]]:
    """Each finding, with its check's name. One check that fails does not stop the others."""
    probes = HostProbes(host)
    for check in (check for roles, checks in CHECKS if roles & host.roles for check in checks):
        name = check.__name__.replace("_", "-")
        try:
            for finding in check(probes):
                yield name, finding
        except Unknown:
            continue
        except (SfitError, StagingError, OSError) as error:
            is_denied = isinstance(error, PermissionError)
            fix = "Run this as root." if is_denied else "Mend that, and run this again."
            yield name, problem(f"{cause(error)}.", fix)
            if check is host_checks.config:  # the others read it too
                return
