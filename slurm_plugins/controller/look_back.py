"""How far back each frequent look at accounting goes, so that slurmdbd seldom repeats itself."""

# Records arrive within a few seconds of a job's end. Now and then we look for later ones too.
NEAR_S, FURTHEST_S, FURTHEST_EVERY_S = 15, 90, 20


class LookBack:
    def __init__(self) -> None:
        self._unread_from = self._furthest_at = 0

    def start(self, now: int) -> int:
        """What is older than the furthest look is left to the next sync."""
        is_due = self._is_time_for_the_furthest(now)
        return now - FURTHEST_S if is_due else max(self._unread_from, now - FURTHEST_S)

    def note(self, now: int, put_off: int | None) -> None:
        """After a look that began `now`, and left an attempt that ended at `put_off` for later."""
        self._unread_from = min(now - NEAR_S, put_off or now)
        if self._is_time_for_the_furthest(now):
            self._furthest_at = now

    def _is_time_for_the_furthest(self, now: int) -> bool:
        return not 0 <= now - self._furthest_at < FURTHEST_EVERY_S
