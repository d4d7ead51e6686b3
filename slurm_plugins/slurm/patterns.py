"""%j, %A and %a in a path, as sbatch reads them in --output."""

import re
from typing import NamedTuple

PATTERN = re.compile(r"%(\d?)([jAa%])")


class Ids(NamedTuple):
    """The numbers that %j, %A and %a stand for."""

    job: int
    array: int
    """The job's own, if it is no array."""
    task: int
    """-1 if it is no array."""

    @property
    def is_task(self) -> bool:
        return self.task >= 0

    def expand(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            number = {"j": self.job, "A": self.array, "a": max(self.task, 0)}.get(found[2])
            return "%" if number is None else str(number).zfill(int(found[1] or 0))

        return PATTERN.sub(value, text)


def differs_by_task(text: str) -> bool:
    return any(letter in "ja" for _, letter in PATTERN.findall(text))
