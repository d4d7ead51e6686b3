"""The Slurm that is installed on this host, and the settings that its daemons now run with."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.conf_files import CONFIGLESS_FOLDER, SlurmConf

USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", CONFIGLESS_FOLDER)
# A command retries for a minute if slurmctld is down, or if a file is missing.
TIMEOUT_S = 20
# An option that only our plugin gives sbatch.
OUR_OPTION = "--stage-in"


@dataclass(frozen=True)
class Daemon:
    """A running daemon's pid and start time."""

    pid: int
    started: float


def commands_folder() -> Path:
    if not (scontrol := shutil.which("scontrol")):
        raise SfitError("scontrol is not on the PATH; add the folder of Slurm's commands to it")
    return Path(scontrol).parent


def installation() -> Path:
    """What Slurm was given as its prefix, as /usr or /opt/slurm."""
    return (commands_folder() / "scontrol").resolve().parents[1]


def version() -> str:
    return commands.run("scontrol", "--version", timeout_s=TIMEOUT_S).split()[-1]


def running_conf() -> SlurmConf:
    """What slurmctld has loaded, defaults included, which may differ from what is in the files."""
    output = commands.run("scontrol", "show", "config", timeout_s=TIMEOUT_S)
    settings = dict(re.findall(r"^([\w\[\]]+) *= (.*)$", output, re.MULTILINE))
    settings["SlurmUser"] = settings.get("SlurmUser", "").partition("(")[0]
    path = CONFIGLESS_FOLDER / "slurm.conf"
    lines = (f'{key.partition("[")[0]}="{value}"' for key, value in settings.items())
    return SlurmConf(path, {path: "\n".join(line for line in lines if '"(null)"' not in line)})


def is_federated() -> bool:
    return "Federation:" in commands.run("scontrol", "show", "federation", timeout_s=TIMEOUT_S)


def find_conf() -> SlurmConf:
    """This host's files. A configless host may have none, and then slurmctld is asked."""
    if named := os.environ.get("SLURM_CONF"):
        return SlurmConf.read(Path(named).absolute())
    folders = (installation() / "etc", *USUAL_FOLDERS)
    found = [path for folder in folders if (path := Path(folder, "slurm.conf")).exists()]
    if len({path.resolve() for path in found}) == 1:
        return SlurmConf.read(found[0])
    try:
        running = running_conf()
    except SlurmError as error:
        raise SfitError(f"cannot tell where slurm.conf is ({error}); set SLURM_CONF") from None
    path = Path(running.value("SLURM_CONF"))
    return (
        SlurmConf.read(path) if path.is_file() else SlurmConf.read(found[-1]) if found else running
    )


def check_parses(conf: Path) -> None:
    """Raises if Slurm cannot parse the file. This command reads slurm.conf and does little else."""
    commands.run("env", f"SLURM_CONF={conf}", "scontrol", "show", "hostnames", "a")


def reconfigure() -> None:
    commands.run("scontrol", "reconfigure")


def node_names() -> list[str]:
    """This host's node names. There are several only if it runs several slurmd."""
    with suppress(SlurmError):
        return commands.run("scontrol", "show", "aliases", timeout_s=TIMEOUT_S).split()
    return []


def nodes_started_before(moment: int) -> list[str]:
    """Those of this host's nodes whose slurmd has not registered a start since then."""
    names, nodes = node_names(), commands.show_all("nodes")
    starts = {one["NodeName"]: one["SlurmdStartTime"] for one in nodes if one["NodeName"] in names}
    return [name for name, start in starts.items() if not start.isdecimal() or int(start) < moment]


def daemons(*names: str, uid: int = 0) -> list[Daemon]:
    """The processes with these names, except any in a sandbox's own pid namespace.

    Only those of `uid` or of the current user count, since anyone can give a process such a name.
    """
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            head, _, tail = (process / "stat").read_text(errors="replace").rpartition(")")
            name = head.partition("(")[2].removesuffix("-wlm")  # Debian's, once it has re-executed
            if name not in names or process.stat().st_uid not in (uid, os.geteuid()):
                continue
            if not re.search(r"(?m)^NSpid:\t\d+\t", (process / "status").read_text()):
                started = booted + int(tail.split()[19]) / os.sysconf("SC_CLK_TCK")
                found.append(Daemon(int(process.name), started))
    return found


def plugin_file(conf: SlurmConf, name: str) -> Path | None:
    """One of Slurm's own plugins, if it was built and is installed."""
    folders = [Path(folder) for folder in conf.value("PluginDir").split(":") if folder]
    patterns = ("lib*/slurm", "lib*/*/slurm", "lib*/*/slurm-wlm")
    folders = folders or [one for pattern in patterns for one in installation().glob(pattern)]
    return next((path for folder in folders if (path := folder / name).exists()), None)


def sbatch_loads_our_plugin() -> bool:
    return OUR_OPTION in commands.run("sbatch", "--help", timeout_s=TIMEOUT_S)


def why_not_loaded(plugin: bytes, conf: SlurmConf) -> str | None:
    """Has sbatch load a SPANK plugin from a configuration that nothing else reads."""
    settings = ["ClusterName=trial", "SlurmctldHost=localhost"]
    settings += [
        f"{key}={value}" for key in ("PluginDir", "AuthType") for value in conf.values(key)
    ]
    folders = (tempfile.gettempdir(), "/var/tmp", "/run", "/var/lib")  # some are mounted noexec
    folder = next((one for one in folders if not os.statvfs(one).f_flag & os.ST_NOEXEC), None)
    with tempfile.TemporaryDirectory(prefix=".slurmfit-", dir=folder) as trial:
        Path(trial, "slurmfit.so").write_bytes(plugin)
        Path(trial, "plugstack.conf").write_text(f"required {trial}/slurmfit.so\n")
        Path(trial, "slurm.conf").write_text("\n".join([*settings, ""]))
        done = subprocess.run(
            ["sbatch", "--help"],
            env=os.environ | {"SLURM_CONF": f"{trial}/slurm.conf"},
            capture_output=True,
            errors="replace",
        )
    complaint = done.stderr.replace(f"{trial}/", "").strip().partition("\n")[0]
    return None if OUR_OPTION in done.stdout else complaint or "it is not slurmfit's plugin"


def running_on(nodes: list[str]) -> dict[str, str]:
    """The jobs that hold any of these nodes, or with none named any node, and their users."""
    options = ["--all", "--noheader", commands.ON_NODES, "--format=%i %u"]
    if nodes:
        options.append(f"--nodelist={','.join(nodes)}")
    return dict(line.partition(" ")[::2] for line in commands.run("squeue", *options).splitlines())
