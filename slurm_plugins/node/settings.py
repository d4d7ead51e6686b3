"""The part of slurmfit.toml that nodes read: the table [staging], and where the service is."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from slurm_plugins.config_file import DEFAULT_PATH, read_table, unknown_key
from slurm_plugins.errors import SfitError

Table = TypeVar("Table", "Rule", "Staging")
_ABSOLUTE = ("roots", "tiers", "data_sets", "sealed", "spool_dir")
_API_KEYS = ("api_host", "api_port", "slurm_user", "munge_socket")


@dataclass(frozen=True)
class Rule:
    """Stages directories for the jobs that match all of its patterns."""

    user: str = "*"
    account: str = "*"
    name: str = "*"
    workdir: str = "*"
    stage_in: tuple[str, ...] = ()
    stage_out: tuple[str, ...] = ()
    stage_scratch: tuple[str, ...] = ()


@dataclass(frozen=True)
class Staging:
    """The keys are explained in etc/slurmfit.toml."""

    roots: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()
    data_sets: tuple[str, ...] = ()
    sealed: tuple[str, ...] = ()
    auto: bool = True
    ram_percent: int = 10
    flush_minutes: int = 10
    always: bool = False
    spool_dir: str = "/var/spool/slurmfit"
    rules: tuple[Rule, ...] = ()

    @property
    def is_on(self) -> bool:
        return bool(self.roots and self.tiers)

    def allows(self, path: Path) -> bool:
        return any(Path(os.path.realpath(root)) in path.parents for root in self.roots)

    def is_sealed(self, path: Path) -> bool:
        return any(path.is_relative_to(os.path.realpath(top)) for top in self.sealed)


@dataclass(frozen=True)
class NodeConfig:
    staging: Staging
    api: dict[str, Any] = field(default_factory=dict)


def load(path: Path | None) -> NodeConfig:
    if path is None and (named := os.environ.get("SFIT_CONFIG")):
        path = Path(named)
    table = read_table(path)
    try:
        staging = staging_from(table.get("staging", {}))
    except SfitError as error:
        raise SfitError(f"{path or DEFAULT_PATH}: {error}") from None
    return NodeConfig(staging, {key: table[key] for key in _API_KEYS if key in table})


def staging_from(table: object) -> Staging:
    return _checked(Staging, table, "staging")


def _checked(kind: type[Table], table: object, where: str) -> Table:
    if not isinstance(table, dict):
        raise SfitError(f"{where} must be a table")
    defaults = {key.name: key.default for key in fields(kind)}
    if unknown := [key for key in table if key not in defaults]:
        raise SfitError(f"{where}: {unknown_key(unknown[0], defaults)}")
    return kind(**{key: _value(key, value, defaults[key], where) for key, value in table.items()})


def _value(key: str, value: Any, default: object, where: str) -> Any:
    if key == "rules" and isinstance(value, list):
        return tuple(_checked(Rule, rule, f"{where}.rules") for rule in value)
    is_list = isinstance(default, tuple)
    items, kind = (value, str) if is_list else ([value], type(default))
    if not isinstance(items, list) or not all(type(item) is kind and item != "" for item in items):
        wanted = {str: "text", int: "a whole number", bool: "true or false"}[kind]
        raise SfitError(f"{where}.{key} = {value!r}: it must be {'a list' if is_list else wanted}")
    if key in _ABSOLUTE and not all(item.startswith("/") for item in items):
        raise SfitError(f"{where}.{key} = {value!r}: paths must start with /")
    if kind is int and value < 0:
        raise SfitError(f"{where}.{key} = {value}: it must be 0 or more")
    return tuple(value) if is_list else value
