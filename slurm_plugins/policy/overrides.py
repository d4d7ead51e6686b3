"""The admin's overrides, and the terms that they leave for one job."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError

# The narrowest first. For each setting, the override with the narrowest selector wins.
SELECTORS = ("script", "name", "user", "account", "qos", "partition", "share")
SETTINGS = (
    "exempt", "paused", "mode", "pin_mb", "floor_mb", "ceiling_mb", "oom_budget", "staging",
    "allow_rerun", "allow_no_requeue",
)  # fmt: skip
TERMS_KEPT = 1024

Pattern = Annotated[str, Field(min_length=1, max_length=1024)]
Size = Annotated[int, Field(ge=1, lt=2**31)]


class OverrideFacts(NamedTuple):
    """What an override may select a job by."""

    user: str
    account: str
    partition: str
    qos: str
    name: str
    script: str
    """Its path."""


class Override(BaseModel):
    """One admin's rule: which jobs it selects, by shell patterns, and what it sets for them.

    A setting of None is left to the other overrides.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: int = 0
    author: str = ""
    reason: Pattern
    created: int = 0
    expires: Annotated[int, Field(lt=2**36)] | None = None

    script: Pattern | None = None
    name: Pattern | None = None
    user: Pattern | None = None
    account: Pattern | None = None
    qos: Pattern | None = None
    partition: Pattern | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None

    exempt: bool | None = None
    paused: Literal[True] | None = None
    mode: Literal[Mode.OBSERVE, Mode.ADVISE, Mode.ENFORCE] | None = None
    pin_mb: Size | None = None
    floor_mb: Size | None = None
    ceiling_mb: Size | None = None
    oom_budget: Annotated[float, Field(gt=0, le=0.2)] | None = None
    staging: Literal["force", "forbid"] | None = None
    stage_in: tuple[Pattern, ...] = ()
    stage_out: tuple[Pattern, ...] = ()
    stage_scratch: tuple[Pattern, ...] = ()
    allow_rerun: bool | None = None
    allow_no_requeue: bool | None = None

    @classmethod
    def checked(cls, fields: object) -> Self:
        try:
            new = cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            option = str((mistake["loc"] or ["override"])[0]).removesuffix("_mb").replace("_", "-")
            raise SfitError(f"--{option}: {mistake['msg'].lower()}") from None
        if not new.settings:
            raise SfitError("the override changes nothing; add a setting, such as --exempt")
        if new.pin_mb and (new.floor_mb or new.ceiling_mb):
            raise SfitError("--pin leaves no room for --floor or --ceiling")
        if new.floor_mb and new.ceiling_mb and new.floor_mb > new.ceiling_mb:
            raise SfitError("--floor is above --ceiling")
        return new

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key in SETTINGS if (value := getattr(self, key)) is not None}

    @property
    def rank(self) -> tuple[int, ...]:
        """The highest wins. Between equal selectors, that is the newest."""
        return (*(getattr(self, key) is not None for key in SELECTORS), self.id)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """The settings that apply to one job, once all the overrides that select it are merged."""

    mode: Mode
    exempt: bool = False
    paused: bool = False
    pin_mb: int | None = None
    floor_mb: int | None = None
    ceiling_mb: int | None = None
    oom_budget: float | None = None
    staging: Override | None = None
    allow_rerun: bool = False
    allow_no_requeue: bool = False
    matched: tuple[int, ...] = ()
    """The ids of the overrides that select the job, the winner first."""

    def bounded(self, size_mb: int | None, asked_mb: float) -> tuple[int | None, str]:
        """The size a node after any pin, ceiling or floor, and which of them changed it."""
        if self.pin_mb:
            return self.pin_mb, f"the admin has pinned it at {self.pin_mb} MB"
        why = ""
        if self.ceiling_mb and (size_mb or asked_mb) > self.ceiling_mb:
            size_mb, why = self.ceiling_mb, f"the admin's ceiling is {self.ceiling_mb} MB"
        if self.floor_mb and size_mb and size_mb < self.floor_mb:
            size_mb = self.floor_mb if self.floor_mb < asked_mb else None
            why = f"the admin's floor is {self.floor_mb} MB"
        return size_mb, why


class OverridesInForce:
    """The site's mode and the overrides in force. It never changes; the service swaps it."""

    def __init__(self, mode: Mode, overrides: Iterable[Override] = ()) -> None:
        self.mode = mode
        self.ranked = sorted(overrides, key=lambda override: override.rank, reverse=True)
        self._plain = Terms(mode=mode)
        # Most name one user, and a site may have thousands of those.
        self._by_user: dict[str | None, list[Override]] = {}
        for override in self.ranked:
            is_literal = set(override.user or "").isdisjoint("*?[")
            self._by_user.setdefault(override.user if is_literal else None, []).append(override)
        self._terms = lru_cache(TERMS_KEPT)(self._work_out)

    @property
    def may_enforce(self) -> bool:
        modes = {self.mode, *(override.mode for override in self.ranked)}
        return self.mode is not Mode.OFF and Mode.ENFORCE in modes

    def terms(self, facts: OverrideFacts) -> Terms:
        return self._terms(facts) if self.ranked and self.mode is not Mode.OFF else self._plain

    def _work_out(self, facts: OverrideFacts) -> Terms:
        candidates = [*self._by_user.get(facts.user, ()), *self._by_user.get(None, ())]
        matched = sorted((one for one in candidates if _selects(one, facts)), key=lambda o: o.rank)
        values: dict[str, Any] = {"mode": self.mode}
        for override in matched:
            values |= override.settings
            if override.staging:
                values["staging"] = override
        return Terms(**values, matched=tuple(override.id for override in reversed(matched)))


def winners(matched: Iterable[Override]) -> dict[str, int]:
    """For each setting, the id of the override that decides it."""
    ranked = sorted(matched, key=lambda override: override.rank)
    return {key: override.id for override in ranked for key in override.settings}


def _selects(override: Override, facts: OverrideFacts) -> bool:
    if override.share and _place_in_share(facts) >= override.share:
        return False
    for key, fact in zip(facts._fields, facts, strict=True):
        if (pattern := getattr(override, key)) is None:
            continue
        if key in ("account", "qos"):  # Slurm ignores their case
            pattern, fact = pattern.lower(), fact.lower()
        if key == "script" and "/" not in pattern:
            fact = fact.rpartition("/")[2]
        # A job that names several partitions may run in any of them.
        choices = fact.split(",") if key == "partition" else [fact]
        if not any(choice == pattern or fnmatchcase(choice, pattern) for choice in choices):
            return False
    return True


def _place_in_share(facts: OverrideFacts) -> float:
    """From 0 to 1, and the same for a user's jobs of one name, so a larger share only adds jobs."""
    digest = hashlib.blake2b(ascii((facts.user, facts.name)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) / 2**32
