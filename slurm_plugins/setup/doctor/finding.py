"""What one check found."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"  # slurmfit works, and there is something to know
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    level: Level
    says: str
    fix: str = ""


def ok(says: str) -> Finding:
    return Finding(Level.OK, says)


def note(says: str, fix: str) -> Finding:
    return Finding(Level.NOTE, says, fix)


def problem(says: str, fix: str) -> Finding:
    return Finding(Level.PROBLEM, says, fix)
