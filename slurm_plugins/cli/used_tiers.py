"""The tiers that a user has staged to, so that `sfit stage status` and `recover` find them."""

import os
from contextlib import suppress
from pathlib import Path


def read() -> list[Path]:
    with suppress(OSError):
        return [Path(os.fsdecode(one)) for one in _file().read_bytes().split(b"\0")[:-1]]
    return []


def add(tiers: tuple[Path, ...]) -> None:
    known = read()
    if new := [tier for tier in tiers if tier not in known]:
        with suppress(OSError):
            _file().parent.mkdir(parents=True, exist_ok=True)
            with _file().open("ab") as file:
                file.write(b"".join(bytes(tier) + b"\0" for tier in new))


def _file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "slurmfit", "tiers")
