"""Chooses each directory's tier."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from staging.cache import Cache
from staging.errors import StagingError, cause
from staging.plan import MIB, Directory, Plan, Role
from staging.tiers import (
    HEADROOM_BYTES,
    MARGIN_BYTES,
    RoomClaim,
    Speed,
    Tier,
    Volume,
    available_ram,
    image_bytes,
    logout_empties_shm,
)
from staging.view import Mounter

# The default for how much an output may grow: this, or this share of the tier if that is less.
USUAL_ROOM, USUAL_ROOM_SHARE = 1024 * MIB, 0.1


class Placement:
    """Chooses tiers for one job, and counts the RAM that its directories take."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ram = available_ram() // 2 if plan.ram_mb is None else plan.ram_mb * MIB
        self._broken: list[str] = []
        self._refused: dict[Path, list[str]] = {}
        """Why an unasked directory may not go to the other tiers."""
        self.volume_maker: Mounter | None = None
        self.tiers = [tier for path in plan.tiers if (tier := self._prepared(path))]

    def faster_than(self, source: int, directory: Directory) -> list[Tier]:
        tiers, refusals = [], [*self._broken]
        for tier in self.tiers:
            if refusal := self._refusal(tier, source, directory):
                refusals.append(f"{tier.path}: {refusal}")
            else:
                tiers.append(tier)
        if not tiers:
            raise StagingError("; ".join(refusals) or "there is no tier to stage to")
        self._refused[directory.path] = [] if directory.is_asked else refusals
        return tiers

    def tier_for_names(self) -> Tier | None:
        """See order_layer.py."""
        in_ram = (tier for tier in self.tiers if tier.speed is Speed.RAM)
        return next((tier for tier in in_ram if not _is_emptied_at_logout(tier)), None)

    def growth(self, tier: Tier, role: Role) -> int:
        if role is Role.IN:
            return 0
        if self._plan.room_mb is not None:
            return self._plan.room_mb * MIB
        return min(USUAL_ROOM, int(USUAL_ROOM_SHARE * shutil.disk_usage(tier.listed).total))

    def claim(
        self, tiers: list[Tier], directory: Directory, size: int, files: int
    ) -> tuple[Tier, RoomClaim]:
        """Reserves space on the first tier that has it, evicting our idle inputs if needed."""
        refusals = []
        share, role = self._plan.node_ram_share, directory.role
        for tier in tiers:
            needed, cache = size + self.growth(tier, role), Cache(tier)
            needs = f"{tier.path}: {'with room to grow, ' * (needed > size)}it needs"
            needs, short = f"{needs} {needed / MIB:,.0f} MB", needed - tier.room()
            own_ram = (needed if share is None else needed - size) * (tier.speed is Speed.RAM)
            if own_ram > self._ram:
                refusals.append(f"{needs} of RAM, and the job can spare {self._ram // MIB:,}")
                continue
            idle_bytes = sum(idle.size for idle in cache.idle())
            if tier.speed is Speed.RAM and share is not None and size > MIB:
                short = max(short, tier.taken + size - int(share * tier.capacity))
                if short > idle_bytes:
                    refusals.append(f"{needs}, and copies may fill only {share:.0%} of it")
                    continue
            if 0 < short <= idle_bytes:
                cache.free(short)
            if role is not Role.IN and not directory.is_asked and tier.free - needed < MARGIN_BYTES:
                refusals.append(f"{needs}, and {MARGIN_BYTES // MIB:,} more must stay free")
            elif not tier.has_inodes(files):
                refusals.append(f"{tier.path}: it cannot take {files:,} more files")
            elif claim := tier.claim(needed):
                self._ram -= own_ram
                return tier, claim
            else:
                refusals.append(f"{needs}, and {max(tier.room(), 0) // MIB:,} are free")
        raise StagingError("; ".join(refusals + self._refused.get(directory.path, [])))

    def in_volume(
        self, tier: Tier, claim: RoomClaim, directory: Directory, size: int
    ) -> tuple[Tier, RoomClaim]:
        """Moves a written directory's claim into the job's own volume, if it can have one."""
        if directory.role is Role.IN or not (maker := self.volume_maker):
            return tier, claim
        is_unbounded = directory.role is Role.SCRATCH and self._plan.room_mb is None
        if is_unbounded and tier.speed is Speed.DISK:
            return tier, claim  # an image never shrinks, and scratch files cannot leave it
        needed = size + self.growth(tier, directory.role)
        try:
            if not (path := _reserve(maker, tier, needed)):
                return tier, claim
            (volume := Volume(Path(path), maker.ask)).prepare()
            if not (own := volume.claim(needed)):
                volume.release()
                raise StagingError(f"{tier.path}: it cannot set {needed // MIB:,} MB aside")
        except (OSError, StagingError):
            if directory.is_asked:
                return tier, claim
            claim.release()
            raise
        if tier.speed is Speed.RAM:
            volume.outer_claim = claim
        else:
            claim.release()
        return volume, own

    def _prepared(self, path: Path) -> Tier | None:
        try:
            tier = Tier(path)
            tier.prepare()
        except (OSError, StagingError) as error:
            self._broken.append(f"{path}: {getattr(error, 'strerror', None) or cause(error)}")
            return None
        return tier

    def _refusal(self, tier: Tier, source: int, directory: Directory) -> str | None:
        role = directory.role
        if tier.speed <= Speed.of(source) and not self._plan.always:
            return "it is no faster than where the directory is"
        if tier.speed is Speed.RAM and role is not Role.IN and not self._plan.writes_in_ram:
            return "it is RAM, and no size was given for what the job will write"
        if not directory.is_asked and _is_emptied_at_logout(tier):
            return "logind empties it when the user logs out (RemoveIPC=yes)"
        with suppress(OSError):
            if os.statvfs(tier.path).f_flag & ~os.statvfs(source).f_flag & os.ST_NOEXEC:
                return "programs may not be run from it"
        return None


def _reserve(maker: Mounter, tier: Tier, needed: int) -> str | None:
    """Asks for a volume, and evicts our idle inputs if they are in its way."""
    ask: Callable[[], str | None] = partial(maker.ask, "reserve", str(tier.path), needed)
    try:
        return ask()
    except StagingError:
        short, cache = image_bytes(needed) + HEADROOM_BYTES - needed - tier.room(), Cache(tier)
        if short > sum(idle.size for idle in cache.idle()):
            raise
        cache.free(short)
        return ask()


def _is_emptied_at_logout(tier: Tier) -> bool:
    return tier.path.is_relative_to("/dev/shm") and logout_empties_shm()
