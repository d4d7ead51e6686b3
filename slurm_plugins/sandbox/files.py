"""Lays out the sandbox's folder: Slurm's configuration, and slurmfit wired in from etc/."""

import json
import os
import pwd
import re
import secrets
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from string import Template

from slurm_plugins import shims
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.release import release_in

# The folder is also mounted here, so that no socket path is too long and no setting has a space.
ROOT = Path("/run/sandbox")
PATH = f"{ROOT}/opt/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TEMPLATES = Path(__file__).parent
SITE_FILES = TEMPLATES.parent / "etc"
SITE_PATHS = {
    "/opt/slurmfit": ROOT / "opt",
    "/etc/slurmfit": ROOT / "etc",
    "/var/spool/slurmfit": ROOT / "spool/slurmfit",
}
RAM_TIER = "/run/ram"
NODE_MB = 16000
# As with a node's /dev/shm. Only what it holds takes memory.
RAM_TIER_MB = NODE_MB // 2

POLLING = """\
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
"""
CGROUPS = """\
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup
"""
GPUS = """
[[gpus.types]]
name = "a100_80gb"
memory_mb = 81920
group = "a100"

[[gpus.types]]
name = "a100_40gb"
memory_mb = 40960
group = "a100"
slowdown = 1.25
shards = 40
"""
CGROUP_LIMITS = "IgnoreSystemd=yes\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"


class Enforcement(Enum):
    """How Slurm holds a job to its memory, as lines for slurm.conf."""

    NONE = POLLING
    OVER_MEMORY_KILL = POLLING + "JobAcctGatherParams=OverMemoryKill\n"
    CGROUPS = CGROUPS
    """The machine's own, so it is for a virtual machine only."""


@dataclass(frozen=True)
class Accounts:
    """Under root they exist inside the sandbox alone. Without root, all are the caller."""

    admin: str
    slurm_user: str
    users: tuple[str, ...]
    uids: dict[str, int]

    @classmethod
    def of_caller(cls) -> "Accounts":
        if os.geteuid() == 0:
            uids = {"root": 0, "slurm": 64030, "user1": 64101, "user2": 64102}
            return cls("root", "slurm", ("user1", "user2"), uids)
        name = pwd.getpwuid(os.geteuid()).pw_name
        return cls(name, name, (name,), {name: os.geteuid()})


def lay_out(
    folder: Path,
    accounts: Accounts,
    *,
    stock: bool,
    enforcement: Enforcement,
    node_mb: int = NODE_MB,
) -> None:
    """`extra.conf` in the folder is added to slurm.conf. An edited slurmfit.toml is kept."""
    for name in ("etc", "log", "state", "spool/n1", "spool/n2", "db", "dev", "home", "opt/bin"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    _write_slurm(folder, accounts, enforcement, node_mb)
    _write_accounts(folder, accounts)
    for name in ("sfit", "sfit-node"):
        _link(folder / "opt/bin" / name, _own_command().with_name(name))
    for name in ("job_submit.lua", "plugstack.conf"):
        (folder / "etc" / name).unlink(missing_ok=True)
    if not stock:
        _wire_in(folder, accounts)
    if (folder / "extra.conf").exists():
        _append(folder / "etc/slurm.conf", (folder / "extra.conf").read_text())
    _set_owners(folder, accounts)


def _write_slurm(folder: Path, accounts: Accounts, enforcement: Enforcement, node_mb: int) -> None:
    etc, cgroups = folder / "etc", enforcement is Enforcement.CGROUPS
    values = {"root": ROOT, "admin": accounts.admin, "slurm_user": accounts.slurm_user}
    for template in TEMPLATES.glob("*.conf"):
        (etc / template.name).write_text(
            Template(template.read_text()).substitute(values, node_mb=node_mb)
        )
    _append(etc / "slurm.conf", enforcement.value)
    (etc / "cgroup.conf").write_text(CGROUP_LIMITS if cgroups else _inert_cgroup_plugin())
    for number, device in enumerate(("null", "zero", "full", "urandom")):
        _link(folder / f"dev/gpu{number}", Path("/dev", device))
    (etc / "munge.key").touch(0o600)
    (etc / "munge.key").write_bytes(secrets.token_bytes(128))
    (etc / "slurmdbd.conf").chmod(0o600)


def _inert_cgroup_plugin() -> str:
    """slurmd always loads one, and v2 makes cgroups as it loads. v1 does nothing until used."""
    banner = commands.run(shutil.which("slurmd", path=PATH) or "slurmd", "-V")
    return f"CgroupPlugin={'disabled' if release_in(banner) >= (24, 5) else 'cgroup/v1'}\n"


def _write_accounts(folder: Path, accounts: Accounts) -> None:
    added = {name: uid for name, uid in accounts.uids.items() if uid}
    # With `x` and no shadow entry, PAM refuses the su that slurmd runs for --export=NONE.
    entries = {"passwd": f"{{0}}:*:{{1}}:{{1}}::{ROOT}/home:/bin/bash\n", "group": "{0}:x:{1}:\n"}
    for table, entry in entries.items():
        lines = Path("/etc", table).read_text().splitlines(keepends=True)
        kept = [line for line in lines if line.partition(":")[0] not in added]
        own = [entry.format(name, uid) for name, uid in added.items()]
        (folder / "etc" / table).write_text("".join(own + kept))


def _own_command() -> Path:
    beside_python = Path(sys.executable).with_name("sfit")
    return beside_python if beside_python.exists() else Path(shutil.which("sfit") or sys.argv[0])


def _wire_in(folder: Path, accounts: Accounts) -> None:
    def site_file(name: str | Path) -> str:
        text = (SITE_FILES / name).read_text()
        return re.sub("|".join(SITE_PATHS), lambda found: str(SITE_PATHS[found[0]]), text)

    etc, libexec = folder / "etc", folder / "opt/libexec"
    libexec.mkdir(exist_ok=True)
    shims.build_spank_plugin(libexec / "slurmfit.so")
    (etc / "job_submit.lua").write_text(site_file(shims.JOB_SUBMIT))
    _append(etc / "slurm.conf", site_file("slurm.conf"))
    (etc / "plugstack.conf").write_text(site_file("plugstack.conf"))
    for name in ("epilog", "epilog-slurmctld"):
        (libexec / name).write_text(site_file(name))
        (libexec / name).chmod(0o755)
    (folder / "local").mkdir(exist_ok=True)
    (folder / "local").chmod(0o1777)
    (folder / "slurmfit").mkdir(mode=0o700, exist_ok=True)
    if not (etc / "slurmfit.toml").exists():
        config = site_file("slurmfit.toml").replace('mode = "observe"', 'mode = "enforce"')
        settings = {
            "state_dir": f"{ROOT}/slurmfit",
            "slurm_user": accounts.slurm_user,
            "roots": [str(folder), str(ROOT)],
            "tiers": [RAM_TIER, f"{ROOT}/local"],
            "pause_after_rescues": 50,  # here people provoke them
            "always": True,  # here the home folder is a local disk too
            "spool_dir": f"{ROOT}/spool/slurmfit",
        }
        config = config.replace("#[staging]", "[staging]").replace("#[gpus]", "[gpus]")
        (etc / "slurmfit.toml").write_text(with_settings(config, settings) + GPUS)


def with_settings(config: str, settings: Mapping[str, object]) -> str:
    """Each key takes the place of its line in slurmfit.toml, commented out or not."""
    for key, value in settings.items():
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        config = re.sub(f"(?m)^#?{key} = .*", line.replace("\\", "\\\\"), config, count=1)
    return config


def _set_owners(folder: Path, accounts: Accounts) -> None:
    folder.chmod(0o755)
    (folder / "home").chmod(0o1777)  # both test users work here
    owners = dict.fromkeys(("state", "log", "slurmfit", "etc/slurmdbd.conf"), accounts.slurm_user)
    for name, owner in (owners | {"home": accounts.users[0]}).items():
        if os.geteuid() == 0 and (folder / name).exists():
            os.chown(folder / name, accounts.uids[owner], accounts.uids[owner])


def _append(path: Path, text: str) -> None:
    path.write_text(f"{path.read_text()}{text}\n")


def _link(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target.absolute())
