"""The tiers that a user has staged to, so that `sfit stage status` and `recover` find them."""

import os
from collections.abc import Iterable
from contextlib import suppress


def read() -> list[str]:
    with suppress(OSError), open(_path(), "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]
    return []


def add(tiers: Iterable[str]) -> None:
    if new := [tier for tier in tiers if tier not in read()]:
        with suppress(OSError):
            os.makedirs(os.path.dirname(_path()), exist_ok=True)
            with open(_path(), "ab") as file:
                file.write(os.fsencode("".join(f"{tier}\0" for tier in new)))


def _path() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{state}/slurmfit/tiers"
