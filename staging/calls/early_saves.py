"""Saves a job's outputs before a call of its own depends on what the shared side holds.

A change to a shared file outside them may tell others that they are ready, as a workflow manager's
marker does. And only the shared side knows in which order it lists new files.
"""

import os
import time
from collections.abc import Sequence

from staging.calls.job import Job
from staging.calls.needs import Action, CallPath, JobDirectory, Need, owner_of
from staging.calls.numbers import CHANGING, Kind
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.linux import opened
from staging.tiers import Speed

# A job that needs more saves than these, and one more in each interval, is faster with no copy.
FIRST_SAVES, INTERVAL_S = 30, 10
# A save that takes longer than this counts as several, up to that many.
USUAL_SAVE_S, MOST_FOR_ONE = 0.1, 5
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


class EarlySaves:
    """In the listener: holds such a call until the copies are saved."""

    def __init__(self, job: Job, stage: StageLink, switching: Switching) -> None:
        self._job, self._stage, self._switching = job, stage, switching
        self._began, self._saves, self._may_have_changed = time.monotonic(), 0.0, False
        self._is_network: dict[int, bool] = {}
        self._too_often: dict[str, str] = {}
        """The copies that need too many saves, and why."""
        self._given_up: set[str] = set()
        """Those of them that the job asked for, and cannot do without."""

    def before_a_change(self, kind: Kind, named: Sequence[CallPath], thread: int) -> None:
        if not (kind is Kind.OPEN or kind in CHANGING):
            return
        mounted = [one for one in self._stage.places if one.is_mounted]
        if due := [one for one in mounted if one.is_saved_first and one.path not in self._given_up]:
            self._save_if_outside(due, kind, named, thread)
        for place in (one for one in mounted if one.path in self._too_often):
            self._switch_back(place, thread)

    def _switch_back(self, place: JobDirectory, thread: int) -> None:
        why = self._too_often.pop(place.path)  # if it cannot be done now, the next save asks again
        if self._job.held and self._job.may_ask(thread):
            if self._job.has_folders_open(place.path):
                return
            self._switching.carry_out(
                Need(Action.UNSTAGE_IF_SHARED, place.path, why=why), thread, 0
            )
        if place.is_asked and self._stage.is_mounted(place):
            self._given_up.add(place.path)

    def before_a_listing(self, place: JobDirectory, folder: str, thread: int) -> None:
        need = Need(Action.SAVE_FIRST, place.path, folder)
        self._save(need, [place], f"it often lists new files, as in {folder}", thread)

    def _save_if_outside(
        self, copies: list[JobDirectory], kind: Kind, named: Sequence[CallPath], thread: int
    ) -> None:
        last = named[-1]
        is_outside = not owner_of(f"{last.path}/", self._stage.places)
        is_due = self._may_have_changed and is_outside and self._is_shared(last, copies)
        if is_due and not self._will_fail(kind, last.path):
            why = f"it often changes shared files outside it, such as {last.path}"
            had_files_open = any(map(self._job.has_files_open, copies))  # it may close them now
            is_saved = self._save(Need(Action.SAVE_FIRST, copies[0].path), copies, why, thread)
            self._may_have_changed = (
                had_files_open or not is_saved or any(map(self._job.has_files_open, copies))
            )
        if not self._may_have_changed:  # a container may know a copy by another path
            is_inside = any(owner_of(f"{one.path}/", copies) for one in named)
            self._may_have_changed = is_inside or not self._job.may_ask(thread)

    def _will_fail(self, kind: Kind, path: str) -> bool:
        """As most calls of `mkdir -p` and `rm -f` do."""
        with self._job.as_the_user():
            return kind in (Kind.MKDIR, Kind.REMOVE) and os.path.lexists(path) == (
                kind is Kind.MKDIR
            )

    def _is_shared(self, named: CallPath, copies: list[JobDirectory]) -> bool:
        if any(named.device == one.device for one in copies):
            return True
        if not named.device or named.path.startswith(_NOT_FILES):
            return False
        if named.device not in self._is_network:
            with self._job.as_the_user(), opened(os.path.dirname(named.path), os.O_PATH) as folder:
                self._is_network[named.device] = Speed.of(folder) is Speed.NETWORK
        return self._is_network[named.device]

    def _save(self, need: Need, copies: list[JobDirectory], why: str, thread: int) -> bool:
        """Returns False if the job was too busy to be saved without a pause."""
        began = time.monotonic()
        if not (is_saved := self._stage.ask(need)) and self._job.may_ask(thread):
            self._switching.carry_out(Need(Action.SAVE, need.place), thread, 0)
        self._saves += min(max((time.monotonic() - began) / USUAL_SAVE_S, 1), MOST_FOR_ONE)
        if self._saves > FIRST_SAVES + (time.monotonic() - self._began) / INTERVAL_S:
            self._too_often |= {one.path: why for one in copies}
        return is_saved
