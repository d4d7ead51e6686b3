"""slurmfit's own units. Slurm's are never touched."""

import subprocess
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.setup.host import Host, HostRole

FOLDER = "/etc/systemd/system"
SERVICE, AGENT, TIMER = "slurmfit.service", "slurmfit-node.service", "slurmfit-upkeep.timer"
UNITS = {HostRole.CONTROLLER: (SERVICE, "slurmfit-upkeep.service", TIMER), HostRole.NODE: (AGENT,)}
WANTED_BY = {SERVICE: "multi-user.target", AGENT: "multi-user.target", TIMER: "timers.target"}


def units(host: Host) -> list[str]:
    return [name for role, names in UNITS.items() if role in host.roles for name in names]


def enabled_units(host: Host) -> list[str]:
    return [name for name in units(host) if name in WANTED_BY]


def rules(host: Host) -> bool:
    """Whether systemd runs here, and reads the folder that the units are in."""
    return host.root == Path("/") and Path("/run/systemd/system").is_dir()


def run(*arguments: str) -> None:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise SfitError(f"systemctl {' '.join(arguments)} failed: {cause}")


def daemons_by_hand(host: Host) -> list[str]:
    """What an admin has to start and stop where systemd does not."""
    daemons = {
        HostRole.CONTROLLER: f"`{host.prefix}/bin/sfit serve` as {host.conf.slurm_user}",
        HostRole.NODE: f"`{host.prefix}/bin/sfit-node agent` as root",
    }
    return [daemon for role, daemon in daemons.items() if role in host.roles]
