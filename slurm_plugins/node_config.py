"""Reads slurmfit.toml with the standard library alone, and the part of it that nodes need.

That is the table [staging], and where the service is.
"""

import difflib
import os
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from slurm_plugins.errors import SfitError

Table = TypeVar("Table", "Rule", "Staging")
_ABSOLUTE = ("roots", "tiers", "data_sets", "sealed", "spool_dir")
_API_KEYS = ("api_host", "api_port", "slurm_user", "munge_socket")
DEFAULT_PATH = Path("/etc/slurmfit/slurmfit.toml")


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
    """All that a compute node reads from slurmfit.toml."""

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


def read_table(path: Path | None) -> dict[str, Any]:
    """The named file; or else the default one, if there is one; or else nothing."""
    if path is None and not DEFAULT_PATH.exists():
        return {}
    path = path or DEFAULT_PATH
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SfitError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SfitError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SfitError(f"{path}: not valid TOML: {error}") from None


def unknown_key(key: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(key.lower(), known, n=1)
    way_out = f"did you mean {near[0]}?" if near else f"keys: {', '.join(known)}"
    return f"unknown key {key!r}; {way_out}"
