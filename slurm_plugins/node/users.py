"""Starts processes with a user's rights and nothing of root's."""

import os
import subprocess
from typing import Any

_PASSED_ON = ("PATH", "SFIT_CONFIG", "SLURM_CONF")


def own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


def as_user(uid: int, gid: int, groups: list[int]) -> dict[str, Any]:
    """Options for `subprocess`."""
    options = {"env": own_variables(), "cwd": "/", "stdin": subprocess.DEVNULL}
    identity = {"user": uid, "group": gid, "extra_groups": groups} if uid != os.geteuid() else {}
    return {**options, **identity, "start_new_session": True}
