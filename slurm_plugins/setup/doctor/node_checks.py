"""Checks of a compute node: its slurmd, the agent, and what staging needs."""

import os
import stat
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import slurm_plugins
from slurm_plugins.node import volumes
from slurm_plugins.node.agent import plugin_check
from slurm_plugins.node.spool import Spool
from slurm_plugins.setup import rights, systemd, wiring
from slurm_plugins.setup.doctor.probes import INSTALL, Finding, HostProbes, note, ok, problem
from slurm_plugins.setup.host import Host, our_spank_lines
from staging.calls import seccomp
from staging.tiers import Speed, Tier

NEVER_ROOTS = ("/", "/bin", "/etc", "/lib", "/opt", "/sbin", "/usr", "/var")


def slurmd(probes: HostProbes) -> Iterator[Finding]:
    for node, trouble in plugin_check.troubles(probes.host.spool).items():
        if trouble:
            fix = "Restart slurmd. If the check `plugin` failed too, run `sfit install` first."
            yield problem(f"No job is cut on {node}: {trouble}.", fix)
        else:
            yield ok(f"The slurmd of {node} has loaded the plugin.")


def agent(probes: HostProbes) -> Iterator[Finding]:
    if os.geteuid() and probes.host.root == Path("/"):
        return
    if Spool(str(probes.host.spool)).tiers_shared_with_agent() is None:
        says = "The agent is not running, so jobs are neither measured nor staged here."
        yield problem(says, f"Run `systemctl start {systemd.AGENT}`, and see its journal.")
    else:
        yield ok("The agent is running.")


def program(probes: HostProbes) -> Iterator[Finding]:
    """The plugin runs sfit-node as root to mount, and then as the user to copy."""
    host = probes.host
    path = _named_to_plugin(host).get("node", host.prefix / "bin/sfit-node")
    config = ["--config", str(host.config)] if host.config.exists() else []
    code = (Path(sys.executable), Path(slurm_plugins.__file__), host.plugin, host.config)
    if not os.path.exists(path):
        yield problem(f"{path} is missing, so no job is staged.", INSTALL)
    elif config and rights.why_not_run("test", "-r", host.config):
        fix = f"Run `chmod a+rX {host.config.parent} {host.config}`."
        yield problem(f"Users cannot read {host.config}, which fails staged jobs.", fix)
    elif why := rights.why_not_run(path, *config, "stage", "status"):
        says = f"Root can run {path} but users cannot ({why}), which fails staged jobs."
        yield problem(says, f"{rights.OPEN_IT.capitalize()}.")
    elif weak := next(filter(None, map(rights.open_to_others, (Path(path), *code))), None):
        says = f"Root runs slurmfit's code, and someone else can change {weak}."
        yield (problem if host.root == Path("/") else note)(
            says, f"Run `chown root: {weak}; chmod go-w {weak}`."
        )
    else:
        yield ok(f"Users can run {path}, and only root can change it.")


def epilog(probes: HostProbes) -> Iterator[Finding]:
    host, script = probes.host, probes.host.libexec / wiring.EPILOGS["Epilog"]
    if not wiring.names_ours(host.conf, "Epilog", host):
        return
    if os.access(script, os.X_OK):
        yield ok(f"{script} is in place.")
    else:
        yield problem(f"{script} cannot be run, so Slurm drains this node after a job.", INSTALL)


def gpus(probes: HostProbes) -> Iterator[Finding]:
    if not Path("/dev/nvidiactl").exists():
        return
    if find_spec("pynvml"):
        yield ok("GPU memory can be measured.")
    else:
        fix = f"Run `{sys.executable} -m pip install nvidia-ml-py`, and restart the agent."
        yield note("This node has NVIDIA GPUs, and their memory is not measured.", fix)


def tiers(probes: HostProbes) -> Iterator[Finding]:
    staging = probes.host.staging
    if not staging.roots and not staging.tiers:
        yield ok("Staging is off.")
        return
    if not staging.is_on:
        yield problem("Staging needs both roots and tiers.", f"Set both in {probes.host.config}.")
    for root in staging.roots:
        if os.path.realpath(root) in map(os.path.realpath, NEVER_ROOTS):
            says = f"With {root} among the roots, users can mount over the system's own folders."
            yield problem(says, "List only shared file systems in roots.")
        elif not os.path.isdir(root):
            yield note(f"The root {root} is missing here.", "Mount it, or take it out of roots.")
    yield from map(_tier, map(Path, staging.tiers))
    if not (seccomp.HOLDS_ALL and seccomp.usable_flags()):
        says = "On this kernel, only inputs that a job cannot write to are staged automatically."
        yield note(says, "To stage more, use Linux 5.9 or later, on x86-64.")


def _tier(path: Path) -> Finding:
    if not path.is_dir():
        return problem(f"The tier {path} is missing.", f"Mount it, or run `mkdir -m 1777 {path}`.")
    if stat.S_IMODE(path.stat().st_mode) & 0o1777 != 0o1777:
        return problem(
            f"Users cannot safely write in the tier {path}.", f"Run `chmod 1777 {path}`."
        )
    tier = Tier(path)
    if tier.speed is Speed.NETWORK:
        return problem(f"The tier {path} is not local storage.", "Take it out of tiers.")
    if tier.is_full():
        return problem(f"The tier {path} is full.", "Free some of it.")
    if tier.speed is Speed.DISK and not volumes.can_hold_images(path):
        says = f"A program that fills the tier {path} can fail staged jobs, as they get no volume."
        return note(says, "They need xfsprogs, loop devices, and ext4 or XFS with no quotas.")
    kind = "RAM" if tier.speed is Speed.RAM else "a local disk"
    return ok(f"The tier {path} is {kind}, with {tier.free / 2**30:,.1f} GB free.")


def _named_to_plugin(host: Host) -> dict[str, str]:
    words = [word for line in our_spank_lines(host.conf) for word in line.text.split()]
    return dict(word.split("=", 1) for word in words if "=" in word)
