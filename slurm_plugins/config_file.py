"""Reads slurmfit.toml with the standard library alone, as compute nodes must."""

import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from slurm_plugins.errors import SfitError

DEFAULT_PATH = Path("/etc/slurmfit/slurmfit.toml")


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
