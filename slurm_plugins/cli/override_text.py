"""An override in a line, as the options that would make it."""

import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from slurm_plugins.printable import printable

NOT_OPTIONS = {"id", "author", "reason", "created", "expires", "outranked"}


def as_options(override: dict[str, Any]) -> str:
    options = (word for key, value in override.items() for word in _words(key, value))
    until = f", until {moment(override['expires'])}" if "expires" in override else ""
    return printable(f"{' '.join(options)}{until}")


def moment(unix_s: int) -> str:
    return f"{datetime.fromtimestamp(unix_s):%Y-%m-%d %H:%M}"


def option_for(key: str) -> str:
    return "--" + key.removesuffix("_mb").replace("_", "-")


def _words(key: str, value: Any) -> Iterator[str]:
    if key in NOT_OPTIONS or (key, value) == ("staging", "force"):
        return
    if key == "paused":
        yield "(cutting is paused)"
    elif key == "staging":
        yield "--no-staging"
    elif isinstance(value, bool):
        yield option_for(key if value else f"no_{key}")
    else:
        unit = "M" if key.endswith("_mb") else ""
        for one in value if isinstance(value, list) else [value]:
            yield f"{option_for(key)}={shlex.quote(str(one))}{unit}"
