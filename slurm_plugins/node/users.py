"""Starts processes with a user's rights and nothing of root's.

They run outside every job's limits. So their user may kill them, but must not trace them.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from staging import linux

_PASSED_ON = ("PATH", "SFIT_CONFIG", "SLURM_CONF")


def own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


def as_user(uid: int, gid: int, groups: Sequence[int], *command: str) -> dict[str, Any]:
    """Arguments for `subprocess` to run this command of sfit-node's as a user."""
    argv = [sys.argv[0], "--as", ",".join(map(str, (uid, gid, *groups))), *command]
    options = {"env": own_variables(), "cwd": "/", "stdin": subprocess.DEVNULL}
    return {"args": argv, "start_new_session": True, **options}


def become(uid: int, gid: int, groups: Sequence[int] | None = None) -> None:
    """Drops root for good. Without `groups`, it keeps the current ones.

    A program that we run, such as squeue, would be traceable again. It is not if it inherits a
    capability that the user lacks. This one only lets a timer wake a sleeping machine.
    """
    if uid != os.geteuid():
        if groups is not None:
            os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        linux.prctl(linux.PR_SET_KEEPCAPS, 1)
        os.setresuid(uid, uid, uid)
        linux.keep_only(linux.CAP_WAKE_ALARM)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
