"""Starts processes with a user's rights and nothing of root's."""

import os
import subprocess
from typing import Any

from staging import linux

_PASSED_ON = ("PATH", "SFIT_CONFIG", "SLURM_CONF")


def own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


def as_user(uid: int, gid: int, groups: list[int]) -> dict[str, Any]:
    """Options that make `subprocess` run a command as this user."""
    options = {"env": own_variables(), "cwd": "/", "stdin": subprocess.DEVNULL}
    identity = {"user": uid, "group": gid, "extra_groups": groups} if uid != os.geteuid() else {}
    return {**options, **identity, "start_new_session": True}


def become(uid: int, gid: int) -> None:
    """Drops root for good, keeping the current groups. The user can kill us, but not trace us."""
    if uid != os.geteuid():
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
