"""In the listener: keeps a job from running out of room in its copies."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from staging import linux
from staging.calls import seccomp
from staging.calls.failed_writes import Counting
from staging.calls.held_calls import HeldCalls
from staging.calls.job import WALKERS, Job
from staging.calls.needs import CallPath
from staging.calls.requests import Action, JobDirectory, Need, owner_of
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.outcome import TIER_IS_FULL, USED_BY_ANOTHER
from staging.plan import Role
from staging.tiers import (
    MARGIN_BYTES,
    Tier,
    could_fill_unseen,
    images_on,
    is_filling,
    is_nearly_full,
)

# Writes to an open file are not held, so we also look at the tiers this often.
LOOK_EVERY_MS, PAUSE_FACTOR, ASK_EVERY_S = 100, 20, 1
# How long a job waits, once, for each of: its volume to grow, other images to be freed, and space
# in a copy that it cannot leave.
TIMEOUT_S = 30
# An image is XFS, which takes no longer target for a symbolic link.
LONGEST_TARGET_BYTES = 1023
_ZERO_RANGE = 16

IsShort = Callable[[JobDirectory], bool]


class Room:
    """Pauses the job while its volume grows, and takes its outputs off a tier that is filling."""

    def __init__(self, job: Job, held: HeldCalls, stage: StageLink, switching: Switching) -> None:
        self._job, self._held, self._stage, self._switching = job, held, stage, switching
        self.counting = Counting(job, stage)
        self.next_look = self._pause_s = 0.0
        self._asked_at = time.monotonic()
        self._given_up, self._timeout_s = set[IsShort](), TIMEOUT_S

    def look(self) -> None:
        self._pause_while(self._is_about_to_grow)
        if (began := time.monotonic()) > self._asked_at + ASK_EVERY_S and self._stage.places:
            self._asked_at = began
            self._stage.ask(Need(Action.CHECK_TIERS, ""))  # its answer has the directories' news
        for place in [one for one in self._stage.places if one.is_mounted]:
            with suppress(Exception):
                why = TIER_IS_FULL if self._must_leave(place) else self._why_to_leave(place)
                if why and self._job.pids():
                    need = Need(Action.UNSTAGE, place.path, why=why)
                    self._switching.unstage(need, place, 0)
                elif place.is_wanted_by_another:
                    self._switching.leave_unnoticed(place, USED_BY_ANOTHER)
        # One attempt may be slow by chance, so the pause grows only step by step.
        ended = time.monotonic()
        self._pause_s = min(PAUSE_FACTOR * (ended - began), 1 + 4 * self._pause_s)
        self.next_look = ended + max(self._pause_s, LOOK_EVERY_MS / 2000)
        self.counting.follow_tiers()
        self._pause_while(self._needs_others_images)

    def check_before(self, named: Sequence[CallPath]) -> JobDirectory | None:
        """For a call that changes these paths. Returns a copy of theirs that is nearly full."""
        owners = filter(None, (owner_of(one.path, self._stage.places) for one in named))
        if low := [one for one in owners if one.role != Role.IN and could_fill_unseen(one.path)]:
            self.counting.start()
        if full := next((one for one in low if is_nearly_full(one.path)), None):
            # This call may free some room, and so hide that a write has failed.
            self._stage.ask(Need(Action.CHECK_TIERS, full.path))
        return full

    def before_a_link(self, path: str, thread: int, target_at: int) -> None:
        """For a symbolic link."""
        place = owner_of(path, self._stage.places)
        if place and len(os.fsencode(linux.text_in(thread, target_at))) > LONGEST_TARGET_BYTES:
            self._leave_image(
                place, thread, f"the job makes {path}, a link with a very long target"
            )

    def before_a_fallocate(self, notice: seccomp.Notice) -> None:
        """Zeroing a range takes all its blocks at once, so an image has no time to grow."""
        thread, (number, mode, _, length) = notice.thread, notice.arguments[:4]
        if mode & _ZERO_RANGE:
            found = self._job.staged_path(thread, number & 0xFFFFFFFF, self._stage.places)
            if found and length + MARGIN_BYTES / 2 > shutil.disk_usage(found[0].path).free:
                self._leave_image(found[0], thread, "the job zeroes more than its volume has free")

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

    def _leave_image(self, place: JobDirectory, thread: int, why: str) -> None:
        if place.grows_on and place.role == Role.OUT and self._job.may_ask(thread):
            self._switching.carry_out(Need(Action.UNSTAGE, place.path, why=why), thread, 0)

    def _why_to_leave(self, place: JobDirectory) -> str:
        can_wait = place.should_leave and self._job.has_folders_open(place.path, WALKERS)
        return "" if can_wait else place.should_leave

    def _must_leave(self, place: JobDirectory) -> bool:
        if place.role != Role.OUT:
            return False
        if not place.grows_on:
            return (is_filling if place.is_asked else could_fill_unseen)(place.path)
        if could_fill_unseen(place.path):
            return not self._is_about_to_grow(place)
        # Its leaving frees the image for other jobs, unless a scratch directory is in it too.
        roles = {one.role for one in self._stage.places if one.grows_on == place.grows_on}
        return Role.SCRATCH not in roles and could_fill_unseen(place.grows_on)

    def _pause_while(self, is_short: IsShort) -> None:
        if self._is_any(is_short) and not self._held.while_paused(0, partial(self._wait, is_short)):
            self._wait(is_short)

    def _wait(self, is_short: IsShort) -> bool:
        deadline = time.monotonic() + TIMEOUT_S
        while self._is_any(is_short):
            if time.monotonic() >= deadline:
                self._given_up.add(is_short)
            time.sleep(0.01)
        return True

    def _is_any(self, is_short: IsShort) -> bool:
        written = (one for one in self._stage.places if one.is_mounted and one.role != Role.IN)
        with suppress(OSError):
            return is_short not in self._given_up and any(map(is_short, written))
        return False

    def _is_about_to_grow(self, place: JobDirectory) -> bool:
        may_grow = place.grows_on and self._is_about_to_grow not in self._given_up
        if not (may_grow and could_fill_unseen(place.path)):
            return False
        with self._job.as_the_user():
            tier = Tier(Path(place.grows_on))
            return tier.free - tier.claimed() > 1.5 * MARGIN_BYTES

    def _needs_others_images(self, place: JobDirectory) -> bool:
        """Their outputs have begun to leave by now, but a save may be slower than this job."""
        is_short = shutil.disk_usage(place.path).free < MARGIN_BYTES / 2
        return is_short and images_on(place.tier) > bool(place.grows_on)
