"""The users who were forgotten. Only a digest of each name is kept, to turn their old jobs away."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

from predictor.job import Job
from predictor.past.reading import valid_unicode


class Forgotten:
    QUERY = "SELECT user_sha256, max(until) FROM forgettings GROUP BY 1"

    def __init__(self, rows: Iterable[tuple[bytes, int]]) -> None:
        self._until = dict(rows)

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        return iter(self._until.items())

    def __len__(self) -> int:
        return len(self._until)

    def until(self, user: str | None) -> int | None:
        """When this user was last forgotten. Later jobs may well be another person's."""
        return self._until.get(digest(user)) if self._until and user else None

    def has(self, job: Job) -> bool:
        until = self.until(job.user)
        return until is not None and (job.submit or job.start or job.end or 0) <= until


@lru_cache(4096)
def digest(user: str) -> bytes:
    return hashlib.sha256(valid_unicode(user).encode()).digest()
