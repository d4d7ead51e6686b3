"""A job's request for generic resources, in each release's spelling.

`gres:gpu:a100:2` on 22.05; `gres/gpu:a100:2` or `cpu=2,gres/gpu:a100=2` later.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

ENTRY = re.compile(
    r"(?P<prefix>gres[:/])(?P<name>[^:=,]+)(?::(?![0-9]+[kKmMgG]?(?:,|$))(?P<kind>[^:=,]+))?"
    r"(?:(?P<mark>[:=])(?P<count>[0-9]+))?"
)
PERS = ("job", "node", "socket", "task")


def gpu_count(text: str) -> int:
    return sum(int(entry["count"] or 1) for entry in ENTRY.finditer(text) if entry["name"] == "gpu")


def names_in(text: str) -> set[str]:
    """Such as `gpu:a100` and `nvme`."""
    return {":".join(filter(None, entry.group("name", "kind"))) for entry in ENTRY.finditer(text)}


@dataclass(frozen=True, slots=True)
class GpuRequest:
    """GPUs of one type, or of any, that are asked for in one way."""

    fields: Mapping[str, str]
    per: str
    entry: re.Match[str]

    @classmethod
    def find(cls, fields: Mapping[str, str]) -> "GpuRequest | None":
        """None unless there is just one such request. The keys of `fields` are from `PERS`."""
        found = [(per, entry) for per, text in fields.items() for entry in ENTRY.finditer(text)]
        gpus = [(per, entry) for per, entry in found if entry["name"] in ("gpu", "mps", "shard")]
        if len(gpus) != 1 or gpus[0][0] == "socket" or gpus[0][1]["name"] != "gpu":
            return None
        return cls(fields, *gpus[0])

    @property
    def kind(self) -> str | None:
        return self.entry["kind"]

    @property
    def is_alone(self) -> bool:
        return list(self.fields.values()) == [self.entry[0]]

    def retyped(self, kind: str | None) -> tuple[tuple[str, str, str], ...]:
        """The field that changes: its name, its text as it is, and its new text."""
        name = f"gpu:{kind}" if kind else "gpu"
        count = f"{self.entry['mark'] or ':'}{self.entry['count'] or 1}"
        return ((self.per, self.entry.string, self._with(f"{self.entry['prefix']}{name}{count}")),)

    def as_shards(self, count: int) -> tuple[tuple[str, str, str], ...]:
        """Like `retyped`, for a move to shards. These can be asked for only by the node."""
        shards = f"{self.entry['prefix']}shard:{count}"
        if self.per == "node":
            return (("node", self.entry.string, self._with(shards)),)
        others = self.fields.get("node", "")
        return (
            (self.per, self.entry.string, self._with("")),
            ("node", others, f"{others},{shards}".strip(",")),
        )

    def _with(self, entry: str) -> str:
        text = self.entry.string
        return f"{text[: self.entry.start()]}{entry}{text[self.entry.end() :]}".strip(",")
