"""In the listener: keeps a job from running out of room in its copies."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress

from staging.calls.failed_writes import Counting
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.needs import CallPath
from staging.calls.requests import Action, JobDirectory, Need, owner_of
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.outcome import TIER_IS_FULL
from staging.plan import Role
from staging.tiers import MARGIN_BYTES, could_fill_unseen, is_filling, is_nearly_full

# Writes to an open file are not held, so we also look at the tiers this often.
LOOK_EVERY_MS, PAUSE_FACTOR = 100, 20
# How long a job waits, once, for its volume to grow, and for space in a copy that it cannot leave.
TIMEOUT_S = 30


class Room:
    """Pauses the job while its volume grows, and takes its outputs off a tier that is filling."""

    def __init__(self, job: Job, held: HeldCalls, stage: StageLink, switching: Switching) -> None:
        self._job, self._held, self._stage, self._switching = job, held, stage, switching
        self.counting = Counting(job, stage)
        self.next_look = self._pause_s = 0.0
        self._expects_growth, self._timeout_s = True, TIMEOUT_S

    def look(self) -> None:
        if self._waits_for_growth() and not self._held.while_paused(0, self._wait_for_growth):
            self._wait_for_growth()
        began = time.monotonic()
        for place in [one for one in self._stage.places if one.is_mounted and one.role == Role.OUT]:
            with suppress(Exception):
                if self._must_leave(place) and self._job.pids():
                    need = Need(Action.UNSTAGE, place.path, why=TIER_IS_FULL)
                    self._switching.unstage(need, place, 0)
        # One attempt may be slow by chance, so the pause grows only step by step.
        ended = time.monotonic()
        self._pause_s = min(PAUSE_FACTOR * (ended - began), 1 + 4 * self._pause_s)
        self.next_look = ended + max(self._pause_s, LOOK_EVERY_MS / 2000)
        self.counting.follow_tiers()

    def check_before(self, named: Sequence[CallPath]) -> JobDirectory | None:
        """For a call that changes these paths. Returns a copy of theirs that is nearly full."""
        owners = filter(None, (owner_of(one.path, self._stage.places) for one in named))
        if low := [one for one in owners if one.role != Role.IN and could_fill_unseen(one.path)]:
            self.counting.start()
        if full := next((one for one in low if is_nearly_full(one.path)), None):
            # This call may free some room, and so hide that a write has failed.
            self._stage.ask(Need(Action.CHECK_TIERS, full.path))
        return full

    def make_room(self, place: JobDirectory, thread: int) -> None:
        """Whoever has filled the tier, the job must not fail for it."""
        if place.role == Role.OUT:
            self._switching.carry_out(Need(Action.UNSTAGE, place.path, why=TIER_IS_FULL), thread, 0)
        deadline = time.monotonic() + self._timeout_s
        while place in self._stage.places and is_nearly_full(place.path):
            if time.monotonic() >= deadline:
                self._timeout_s = 0
                return
            time.sleep(0.1)

    def _must_leave(self, place: JobDirectory) -> bool:
        is_short = is_filling if place.is_asked and not place.grows_on else could_fill_unseen
        return is_short(place.path) and not self._is_about_to_grow(place)

    def _waits_for_growth(self) -> bool:
        return any(map(self._is_about_to_grow, self._stage.places))

    def _wait_for_growth(self) -> bool:
        deadline = time.monotonic() + TIMEOUT_S
        while self._waits_for_growth():
            self._expects_growth = time.monotonic() < deadline
            time.sleep(0.01)
        return True

    def _is_about_to_grow(self, place: JobDirectory) -> bool:
        with suppress(OSError):
            if self._expects_growth and place.grows_on and place.is_mounted:
                is_short = could_fill_unseen(place.path)
                return is_short and shutil.disk_usage(place.grows_on).free > 1.5 * MARGIN_BYTES
        return False
