"""Checks that hold on any host: Slurm, MUNGE, the plugin, the service and our own files."""

import os
from collections.abc import Iterator

from slurm_plugins import __version__
from slurm_plugins.errors import SfitError
from slurm_plugins.setup import systemd, templates
from slurm_plugins.setup.doctor.probes import INSTALL, Finding, HostProbes, note, ok, problem
from slurm_plugins.setup.host import HostRole, our_spank_lines
from slurm_plugins.setup.install_plan import some_of
from slurm_plugins.setup.installing import Install, InstallOptions, plugin_stamp
from slurm_plugins.slurm import local, munge

OLDEST_SLURM = (22, 5)


def slurm(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    if isinstance(probes.slurmctld, SfitError):
        says = f"{probes.slurmctld}. The checks that need slurmctld were left out."
        yield problem(says, "Start slurmctld, and run this again.")
    elif host.slurm_release < OLDEST_SLURM:
        yield problem(f"Slurm {host.slurm_version} is too old.", "Upgrade to 22.05 or later.")
    else:
        yield ok(f"Slurm {host.slurm_version} is installed, and slurmctld answers.")


def config(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    if host.config.exists():
        host.check_config()
        yield ok(f"{host.config} is sound.")
    else:
        yield problem(f"{host.config} is missing.", INSTALL)


def credentials(probes: HostProbes) -> Iterator[Finding]:
    socket = probes.host.endpoint.munge_socket
    try:
        munge.unseal(munge.seal(b"", os.geteuid(), socket), socket)
    except SfitError as error:
        fix = "Start munged, which slurmfit needs even under auth/slurm, or set munge_socket."
        yield problem(f"{error}.", fix)
    else:
        yield ok("MUNGE works.")


def files(probes: HostProbes) -> Iterator[Finding]:
    """Compares with what an install would write now, so it also finds a changed site Epilog."""
    host = probes.host
    if not host.manifest.roles:
        yield note("`sfit install` has not been run here.", "Run `sfit install --dry-run`.")
        return
    install = Install(host, InstallOptions())
    stale = [str(one.path) for one in (*install.files(), *install.wiring()) if one.is_needed]
    if stale:
        fix = "`sfit install --dry-run` shows how, and `sfit install` mends them."
        yield problem(f"These are not as they should be: {some_of(stale)}.", fix)
    elif host.manifest.release != __version__:
        yield problem(f"The install of slurmfit {__version__} was not finished.", INSTALL)
    else:
        yield ok(f"The files of slurmfit {__version__} are in place.")


def plugin(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    rebuild = f"{INSTALL[:-1]}, and restart slurmd." if HostRole.NODE in host.roles else INSTALL
    if not (lines := our_spank_lines(host.conf)):
        if host.conf.path.exists():
            where = "on the controller" if host.conf.is_cached else "here"
            says = f"{host.conf.plugstack} does not name our plugin."
            yield problem(says, f"Run `sfit install` {where}.")
            return
    elif lines[0].text.split()[0] != "optional":
        says = "Our plugin is `required`, so after a Slurm upgrade every job here would fail."
        yield problem(says, f"Make it `optional` in {lines[0].file}.")
    elif lines[0].text.split() != (wanted := templates.plugstack_line(host)).split():
        yield problem(f"Our line in {lines[0].file} names other paths.", f"Make it `{wanted}`.")
    if not local.sbatch_loads_our_plugin():
        why = "it is missing"
        if host.plugin.exists():
            why = local.why_not_loaded(host.plugin.read_bytes(), host.conf) or "see its line"
        yield problem(f"Slurm {host.slurm_version} does not load {host.plugin}: {why}.", rebuild)
    elif host.manifest.plugin not in ("", plugin_stamp(host)):
        yield note(f"The plugin loads, but was built for {host.manifest.plugin}.", rebuild)
    else:
        yield ok(f"Slurm {host.slurm_version} loads the plugin.")


def service(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    if isinstance(error := probes.service, SfitError):
        if HostRole.CONTROLLER in host.roles:
            fix = f"Run `systemctl start {systemd.SERVICE}`, and see its journal."
        else:
            fix = (
                f"Run `sfit doctor` on the controller, and open its port {host.endpoint.api_port}."
            )
        yield problem(f"{error}.", fix)
    else:
        yield ok(f"sfit serve answers at {host.endpoint.api_host}:{host.endpoint.api_port}.")
