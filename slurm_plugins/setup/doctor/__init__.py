"""`sfit doctor`: checks each thing that slurmfit assumes, and changes nothing."""

from collections.abc import Iterator

from slurm_plugins.errors import SfitError
from slurm_plugins.setup.doctor import cluster, controller, every_host, growth, node
from slurm_plugins.setup.doctor.finding import Finding, Level, problem
from slurm_plugins.setup.doctor.patient import Check, Patient, Unknown
from slurm_plugins.setup.host import Host, Role
from staging.errors import StagingError, cause

__all__ = ["Finding", "Level", "examine"]

EVERY_ROLE, CONTROLLERS = set(Role), {Role.CONTROLLER, Role.BACKUP}
CHECKS: tuple[tuple[set[Role], tuple[Check, ...]], ...] = (
    (EVERY_ROLE, (every_host.config, every_host.slurm, every_host.credentials)),
    (EVERY_ROLE, (every_host.files, every_host.plugin, every_host.service)),
    ({Role.CONTROLLER}, (cluster.accounting, cluster.peaks, cluster.enforcement)),
    ({Role.CONTROLLER}, (cluster.requeue, cluster.output, cluster.billing)),
    (CONTROLLERS, (controller.hook, controller.fallback, controller.sweep)),
    ({Role.CONTROLLER}, (controller.submission, controller.mode, controller.nodes)),
    ({Role.CONTROLLER}, (growth.partition, growth.holders, growth.leftovers, growth.growth)),
    ({Role.CONTROLLER}, (controller.store, controller.upkeep)),
    ({Role.CONTROLLER}, (controller.staging_epilog, controller.backups)),
    ({Role.NODE}, (node.slurmd, node.agent, node.program, node.epilog, node.gpus, node.tiers)),
    ({Role.NODE}, (growth.kernel,)),
)


def examine(host: Host) -> Iterator[tuple[str, Finding]]:
    """Each finding, with its check's name. One check that fails does not stop the others."""
    patient = Patient(host)
    for check in (check for roles, checks in CHECKS if roles & host.roles for check in checks):
        name = check.__name__.replace("_", "-")
        try:
            for finding in check(patient):
                yield name, finding
        except Unknown:
            continue
        except (SfitError, StagingError, OSError) as error:
            is_denied = isinstance(error, PermissionError)
            fix = "Run this as root." if is_denied else "Mend that, and run this again."
            yield name, problem(f"{cause(error)}.", fix)
            if check is every_host.config:  # the others read it too
                return
