"""Keeps all users' idle inputs within a tier's bounds. Each user's are touched as that user."""

import json
import os
import pwd
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_plugins.node.users import as_user
from staging import recovery
from staging.cache import Cache, idle_allowance
from staging.tiers import AREA_PREFIX, Tier

# Idle inputs also give way until this much of the tier is free, for jobs that have yet to start.
FREE_SHARE = 0.3
PATIENCE_S = 60
# Of each user's idle inputs, the oldest. The next pass sees the next.
MOST_LISTED = 500


def trim(tier: Tier) -> int:
    """Least recently used first. Returns the bytes freed."""
    idle = sorted((*entry, uid) for uid in _users_with_inputs(tier) for entry in _idle(tier, uid))
    over = sum(size for _, size, _, _ in idle) - idle_allowance(tier)
    wanted, freed = max(over, int(FREE_SHARE * tier.capacity) - tier.free), 0
    for _, size, key, uid in idle:
        if freed < wanted:
            _ask(tier, uid, key)
            freed += size
    return freed


def run_as_user(path: str, key: str) -> int:
    """Evicts that entry; or with none named, lists them."""
    tier = Tier(Path(path))
    if key:
        Cache(tier).evict(os.path.basename(key))
    else:
        recovery.tidy(tier)
        print(json.dumps(Cache(tier).idle()[:MOST_LISTED]))
    return 0


def _users_with_inputs(tier: Tier) -> Iterator[int]:
    for area in tier.path.glob(f"{AREA_PREFIX}*"):
        with suppress(OSError):
            found = area.lstat()
            is_own = stat.S_ISDIR(found.st_mode) and area.name == f"{AREA_PREFIX}{found.st_uid}"
            # Two links means no folders in it. Btrfs always says one.
            if is_own and any((area / name).lstat().st_nlink != 2 for name in ("cache", "runs")):
                yield found.st_uid


def _idle(tier: Tier, uid: int) -> list[tuple[float, int, str]]:
    with suppress(ValueError, TypeError, OverflowError):
        rows = json.loads(_ask(tier, uid, ""))
        return [(float(used), max(int(size), 0), str(key)) for used, size, key in rows]
    return []


def _ask(tier: Tier, uid: int, key: str) -> bytes:
    """The user can stop that process or speak for it, so its time and its answer are bounded."""
    command = [sys.argv[0], "cache", str(tier.path), key]
    reading, writing = os.pipe()  # it holds 64 KiB, and the writer of more waits until it is ended
    try:
        with suppress(KeyError, OSError, ValueError, subprocess.SubprocessError):
            user = as_user(uid, pwd.getpwuid(uid).pw_gid, [])
            subprocess.run(command, stdout=writing, timeout=PATIENCE_S, check=True, **user)
            os.set_blocking(reading, False)
            return os.read(reading, 1 << 16)
        return b""
    finally:
        os.close(reading)
        os.close(writing)
