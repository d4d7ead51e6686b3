"""Evicts cached inputs that no job uses, to keep a tier within its limits.

Root never opens a user's files: a process with that user's rights lists and deletes them.
"""

import json
import os
import pwd
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_plugins.node.users import as_user
from staging import recovery
from staging.cache import Cache, idle_allowance
from staging.tiers import AREA_PREFIX, Tier

# Idle inputs are also evicted until this share of the tier is free, for jobs that start later.
FREE_SHARE = 0.3
TIMEOUT_S = 60
# One pass lists at most this many of a user's idle inputs, oldest first.
MOST_LISTED = 500


def trim(tier: Tier) -> int:
    """Evicts the least recently used inputs first. Returns the bytes freed."""
    idle = sorted((*entry, uid) for uid in _users_with_inputs(tier) for entry in _idle(tier, uid))
    over = sum(size for _, size, _, _ in idle) - idle_allowance(tier)
    wanted, freed = max(over, int(FREE_SHARE * tier.capacity) - tier.free), 0
    for _, size, key, uid in idle:
        if freed < wanted:
            _run_cache_command(tier, uid, key)
            freed += size
    return freed


def run_as_user(path: str, key: str) -> int:
    """`sfit-node cache`: evicts the entry `key`, or lists the idle entries if `key` is empty."""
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
            # A folder with a link count of 2 has no subfolders. Btrfs always reports 1.
            if is_own and any((area / name).lstat().st_nlink != 2 for name in ("cache", "runs")):
                yield found.st_uid


def _idle(tier: Tier, uid: int) -> list[tuple[float, int, str]]:
    with suppress(ValueError, TypeError, OverflowError):
        rows = json.loads(_run_cache_command(tier, uid, ""))
        return [(float(used), max(int(size), 0), str(key)) for used, size, key in rows]
    return []


def _run_cache_command(tier: Tier, uid: int, key: str) -> bytes:
    """Runs `sfit-node cache` as the user, and returns its output.

    The user can stop that process or forge its output, so its time and its output are limited.
    """
    reading, writing = os.pipe()  # holds 64 KiB; a child that writes more blocks until the timeout
    try:
        with suppress(KeyError, OSError, ValueError, subprocess.SubprocessError):
            user = as_user(uid, pwd.getpwuid(uid).pw_gid, [], "cache", str(tier.path), key)
            subprocess.run(stdout=writing, timeout=TIMEOUT_S, check=True, **user)
            os.set_blocking(reading, False)
            return os.read(reading, 1 << 16)
        return b""
    finally:
        os.close(reading)
        os.close(writing)
