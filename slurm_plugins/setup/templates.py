"""The files in etc/ and job_submit.lua, with this host's paths and SlurmUser in them."""

import os
import re
import shlex
import sys
from pathlib import Path

from slurm_plugins import shims
from slurm_plugins.node_config import DEFAULT_PATH, Staging
from slurm_plugins.sandbox.files import SITE_FILES
from slurm_plugins.setup.host import PREFIX, SOCKET, STATE, Host, HostRole
from slurm_plugins.slurm import local

USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
USUAL_CONF = Path("/etc/slurm/slurm.conf")

# Runs the site's Epilog as Slurm would: it may be a glob, the last match goes first, and the first
# failure stops the rest.
THEN_THE_SITES = """
# The site's own, which slurm.conf named before. Its exit status is ours.
set --
for script in {pattern}; do set -- "$script" "$@"; done
for script; do "$script" || exit; done
"""


def job_submit(host: Host) -> str:
    return _localised(shims.JOB_SUBMIT.read_text(), host)


def plugstack_line(host: Host) -> str:
    return _read("plugstack.conf", host).splitlines()[-1]


def partition_line() -> str:
    lines = (SITE_FILES / "slurm.conf").read_text().splitlines()
    return next(line for line in lines if line.startswith("PartitionName="))


def tmpfiles(host: Host) -> str:
    return _read("slurmfit.tmpfiles", host).replace(" slurm ", f" {host.conf.slurm_user} ")


def epilog(name: str, host: Host, sites_own: str | None) -> str:
    exports = "".join(f"export {pair}\n" for pair in _variables(host))
    text = _read(name, host).replace("export PATH=", f"{exports}export PATH=")
    if not sites_own:
        return text
    shebang, _, ours = text.partition("\n")
    parts = re.split(r"([*?]|\[[\w!^.-]+\])", sites_own)
    pattern = "".join(
        part if at % 2 else part and shlex.quote(part) for at, part in enumerate(parts)
    )
    return f"{shebang}\n(\n{ours})\n{THEN_THE_SITES.format(pattern=pattern)}"


def cron(host: Host) -> str:
    """A backup controller has no store, so it only sweeps."""
    text = _read("slurmfit.cron", host)
    if HostRole.BACKUP in host.roles:
        text = re.sub(r"(?m)(?:^#.*\n)*^[\d*@](?!.*sfit sweep).*\n", "", text)
    text = re.sub(r"(?m)^((?:[\d*,/-]+ +){5})slurm ", rf"\g<1>{host.conf.slurm_user} ", text)
    return text.replace("\nPATH=", "\n".join(["", *_variables(host), "PATH="]))


def unit(name: str, host: Host) -> str:
    text = _read(name, host).replace("\nUser=slurm\n", f"\nUser={host.conf.slurm_user}\n")
    if host.state_dir != Path(STATE):
        text = re.sub(r"(StateDirectory.*\n)+", f"ReadWritePaths={host.state_dir}\n", text)
    if (folder := host.submit_socket.parent) != Path(SOCKET).parent:
        text = re.sub(r"(RuntimeDirectory.*\n)+", f"ReadWritePaths={folder}\n", text)
    homes = ("home", "root")
    if any(path.resolve().parts[1] in homes for path in _paths_in_use(host)):
        text = text.replace("ProtectHome=yes", "ProtectHome=read-only")
    variables = _variables(host) + [f"PATH={_path()}"] * (_path() != USUAL_PATH)
    lines = "".join(f"Environment={pair}\n" for pair in variables)
    return text.replace("[Service]\n", f"[Service]\n{lines}")


def _read(name: str, host: Host) -> str:
    return _localised((SITE_FILES / name).read_text(), host)


def _localised(text: str, host: Host) -> str:
    here = {
        PREFIX: host.prefix,
        str(DEFAULT_PATH): host.config,
        Staging.spool_dir: host.spool,
        SOCKET: host.submit_socket,
        os.path.dirname(SOCKET): host.submit_socket.parent,
        USUAL_PATH: _path(),
        f"HF_HOME={STATE}": f"HF_HOME={host.state_dir}",
    }
    return re.sub("|".join(map(re.escape, here)), lambda found: str(here[found[0]]), text)


def _path() -> str:
    folder = str(local.commands_folder())
    return USUAL_PATH if folder in USUAL_PATH.split(":") else f"{folder}:{USUAL_PATH}"


def _variables(host: Host) -> list[str]:
    """systemd, cron and Slurm's epilogs start with none of the admin's environment."""
    variables = [f"SFIT_CONFIG={host.config}"] if host.config != DEFAULT_PATH else []
    if host.conf.path != USUAL_CONF and not host.conf.is_cached:
        variables.append(f"SLURM_CONF={host.conf.path}")
    return variables


def _paths_in_use(host: Host) -> list[Path]:
    code = [Path(__file__), Path(sys.executable), local.commands_folder()]
    return [host.prefix, host.config, host.conf.path, host.state_dir, *code]
