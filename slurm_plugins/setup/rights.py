"""What accounts other than root can do with our files."""

import os
import pwd
import stat
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from slurm_plugins.node.users import own_variables
from slurm_plugins.slurm import local

NOBODY = 65534
OPEN_IT = "make its environment and its Python readable by all (chmod -R a+rX), outside /root"


def why_not_run(*argv: str | Path, account: pwd.struct_passwd | None = None) -> str | None:
    """Why the command fails for `account`, or by default for `nobody`. None if it works.

    Without root, it is run as the current user.
    """
    uid, gid = (account.pw_uid, account.pw_gid) if account else (NOBODY, NOBODY)
    groups = os.getgrouplist(account.pw_name, gid) if account else []
    options: dict[str, Any] = {"env": own_variables(), "cwd": "/", "stdin": subprocess.DEVNULL}
    if way_in := _way_into_slurms_mounts():
        group_list = ",".join(map(str, groups or [gid]))
        identity = [f"--reuid={uid}", f"--regid={gid}", f"--groups={group_list}"]
        argv = (*way_in, "setpriv", *identity, *argv)
    elif os.geteuid() == 0:
        options |= {"user": uid, "group": gid, "extra_groups": groups}
    try:
        done = subprocess.run(argv, capture_output=True, errors="replace", timeout=60, **options)
    except OSError as error:
        return error.strerror
    except subprocess.TimeoutExpired:
        return "it hangs"
    if not done.returncode:
        return None
    return str(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")


def _way_into_slurms_mounts() -> list[str]:
    """An nsenter command for slurmd's mount namespace, if that is not ours, as in a sandbox."""
    for slurmd in local.daemons("slurmd") if os.geteuid() == 0 else []:
        with suppress(OSError):
            if os.readlink(f"/proc/{slurmd.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
                return ["nsenter", f"--target={slurmd.pid}", "--mount"]
    return []


def open_to_others(path: Path) -> Path | None:
    """The file, or a folder above it, through which someone but root could replace it."""
    if not (real := path.resolve()).exists():
        return None
    for one in (path.parent, real, *real.parents):
        found = one.stat()
        is_shared = found.st_mode & stat.S_IWOTH or (found.st_mode & stat.S_IWGRP and found.st_gid)
        if found.st_uid or (is_shared and not found.st_mode & stat.S_ISVTX):
            return one
    return None
