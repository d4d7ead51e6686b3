"""Which release of Slurm is installed here."""

import re

from slurm_plugins.slurm import commands


def installed_release() -> tuple[int, ...]:
    """Asked each time, since the service outlives an upgrade."""
    return release_in(commands.run("sacct", "--version"))


def release_in(version: str) -> tuple[int, ...]:
    """`slurm-wlm 24.05.8` and `24.5.1` are both (24, 5)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
