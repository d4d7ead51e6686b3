"""This host: its roles in the cluster, and where slurmfit's files go on it."""

import os
import pwd
import re
import socket
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slurm_plugins import node_config as node_settings
from slurm_plugins.api import Endpoint
from slurm_plugins.errors import SfitError
from slurm_plugins.node_config import DEFAULT_PATH, Staging, read_table, staging_from
from slurm_plugins.sandbox import files as sandbox
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.slurm import local
from slurm_plugins.slurm.conf_files import ConfLine, SlurmConf, spank_lines
from slurm_plugins.slurm.release import release_in

# The paths that the files in etc/ name.
PREFIX, STATE, SOCKET = "/opt/slurmfit", "/var/lib/slurmfit", "/run/slurmfit/submit.sock"
# A path that needs no quoting in slurm.conf, a crontab, a systemd unit or sh.
PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+@-]+")


class HostRole(StrEnum):
    """What a host does in the cluster. It decides which files the host gets."""

    CONTROLLER = "controller"
    BACKUP = "backup"
    NODE = "node"
    LOGIN = "login"


@dataclass(frozen=True)
class Host:
    """This host's roles, its paths, its slurm.conf, and the record of its last install."""

    roles: frozenset[HostRole]
    root: Path
    prefix: Path
    config: Path
    conf: SlurmConf
    manifest: Manifest

    @classmethod
    def survey(
        cls, roles: Sequence[str], config: Path | None, root: Path | None, prefix: Path | None
    ) -> "Host":
        """Takes the admin's options. Those left out are as at the last install, or are detected."""
        config = config_path(config, root)
        manifest = Manifest.read(config.parent)
        root = _plain(root or manifest.root or _default_root())
        is_known = os.path.isfile(manifest.slurm_conf) and "SLURM_CONF" not in os.environ
        conf = SlurmConf.read(Path(manifest.slurm_conf)) if is_known else local.find_conf()
        prefix = _plain(prefix or manifest.prefix or _prefix_in(conf) or root / PREFIX[1:])
        if manifest.roles and (str(root), str(prefix)) != (manifest.root, manifest.prefix):
            raise SfitError(f"slurmfit is installed in {manifest.prefix}; uninstall it to move it")
        all_roles = frozenset(map(HostRole, [*roles, *manifest.roles] or _roles_by(conf)))
        if {HostRole.CONTROLLER, HostRole.BACKUP} <= all_roles:
            raise SfitError(
                "a host is the controller or a backup, not both; uninstall to change it"
            )
        return cls(all_roles, root, prefix, _plain(config), conf, manifest)

    def reread(self) -> "Host":
        return (
            replace(self, conf=SlurmConf.read(self.conf.path)) if self.conf.path.exists() else self
        )

    @property
    def runs_slurmctld(self) -> bool:
        return not self.roles.isdisjoint({HostRole.CONTROLLER, HostRole.BACKUP})

    @property
    def libexec(self) -> Path:
        return self.prefix / "libexec"

    @property
    def plugin(self) -> Path:
        return self.libexec / "slurmfit.so"

    def system(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    @cached_property
    def slurm_version(self) -> str:
        return local.version()

    @property
    def slurm_release(self) -> tuple[int, ...]:
        return release_in(self.slurm_version)

    @property
    def reconfigure_restarts(self) -> bool:
        """Whether `scontrol reconfigure` restarts the daemons in place."""
        return self.slurm_release >= (23, 11)

    @property
    def slurm_account(self) -> pwd.struct_passwd:
        try:
            return pwd.getpwnam(self.conf.slurm_user)
        except KeyError:
            raise SfitError(f"SlurmUser {self.conf.slurm_user} has no account here") from None

    @cached_property
    def first_config(self) -> str:
        """slurmfit.toml for a host that has none. It comes out the same on every host."""
        if not self.conf.controllers:
            raise SfitError(f"{self.conf.path} has no SlurmctldHost; is it slurm.conf?")
        text = (sandbox.SITE_FILES / "slurmfit.toml").read_text()
        settings = {
            "api_host": self.conf.controllers[0].address,
            "slurm_user": self.conf.slurm_user,
        }
        if self.conf.munge_socket:
            settings["munge_socket"] = self.conf.munge_socket
        if self.root != Path("/"):
            text = text.replace("#[staging]", "[staging]")
            settings["state_dir"] = str(self.system(STATE))
            settings["spool_dir"] = str(self.system(Staging.spool_dir))
        return sandbox.with_settings(text, settings)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_table(self.config) if self.config.exists() else tomllib.loads(self.first_config)

    @property
    def staging(self) -> Staging:
        return staging_from(self.settings.get("staging", {}))

    @property
    def spool(self) -> Path:
        return _plain(self.staging.spool_dir)

    @property
    def state_dir(self) -> Path:
        return _plain(str(self.settings.get("state_dir", STATE)))

    @property
    def submit_socket(self) -> Path:
        return _plain(str(self.settings.get("submit_socket", SOCKET)))

    @property
    def endpoint(self) -> Endpoint:
        keys = Endpoint.__dataclass_fields__
        return Endpoint(**{key: value for key, value in self.settings.items() if key in keys})

    def check_config(self) -> None:
        """On a node without pydantic, only the settings that a node reads are checked."""
        if self.config.exists() and find_spec("pydantic"):
            from slurm_plugins.config import load_config

            load_config(self.config)
        elif self.config.exists():
            node_settings.load(self.config)
        if (named := self.endpoint.slurm_user) != (wanted := self.conf.slurm_user):
            way_out = f'set slurm_user = "{wanted}"'
            raise SfitError(f"{self.config}: slurm_user is {named}, not SlurmUser; {way_out}")


def config_path(named: Path | None, root: Path | None) -> Path:
    if named:
        return Path(os.path.abspath(named))
    if not root and sandbox.ROOT.is_dir():
        return sandbox.ROOT / "etc" / DEFAULT_PATH.name
    return Path(os.path.abspath(root or "/"), DEFAULT_PATH.relative_to("/"))


def own_program(name: str) -> Path:
    """`sfit` or `sfit-node`, in the environment that this runs from."""
    for path in (Path(sys.executable).with_name(name), Path(sys.argv[0]).resolve().with_name(name)):
        if path.exists():
            return path
    raise SfitError(f"there is no {name} beside {sys.executable}; install slurmfit with pip")


def our_spank_lines(conf: SlurmConf) -> list[ConfLine]:
    return [line for line in spank_lines(conf.plugstack) if "slurmfit.so" in line.text]


def _prefix_in(conf: SlurmConf) -> str | None:
    """The prefix that plugstack.conf already names, as set by another host or by hand."""
    lines = " ".join(line.text for line in our_spank_lines(conf))
    found = re.search(r"(/\S+)/libexec/slurmfit\.so", lines)
    return found[1] if found else None


def _default_root() -> Path:
    """A sandbox shares /etc and /opt with its machine, so there we keep to its folder."""
    return sandbox.ROOT / "system" if sandbox.ROOT.is_dir() else Path("/")


def _plain(path: Path | str) -> Path:
    if not PLAIN_PATH.fullmatch(absolute := os.path.abspath(path)):
        raise SfitError(
            f"{absolute!r} cannot stand in slurm.conf or a crontab; avoid spaces and quotes"
        )
    return Path(absolute)


def _roles_by(conf: SlurmConf) -> set[HostRole]:
    here = socket.gethostname().partition(".")[0]
    names = [{name.partition(".")[0] for name in one.name.split(",")} for one in conf.controllers]
    roles = {HostRole.NODE} if local.node_names() or local.daemons("slurmd") else set()
    if rank := next((rank for rank, known in enumerate(names, 1) if here in known), None):
        roles.add(HostRole.CONTROLLER if rank == 1 else HostRole.BACKUP)
    return roles or {HostRole.LOGIN}
