"""Saves a job's outputs before a call of its own depends on what the shared side holds.

A change to a shared file outside them may tell others that they are ready, as a workflow manager's
marker does. And only the shared side knows in which order it lists new files. A short timer
must not run out while one of those saves catches up on earlier work.
"""

import os
import time
from collections.abc import Sequence

from staging.calls import seccomp
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.needs import CallPath
from staging.calls.numbers import CHANGING, Kind
from staging.calls.requests import Action, JobDirectory, Need, owner_of
from staging.calls.signals import timer_set_by
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.descriptors import opened
from staging.tiers import Speed

# A job that needs more saves than these, and one more in each interval, is faster with no copy.
FIRST_SAVES, INTERVAL_S = 30, 10
# A slow save counts as several if files are open, since each save may have to copy them again.
USUAL_SAVE_S, MOST_FOR_ONE = 0.05, 12
# About what saving one change takes, and the share of a timer that earlier changes may use up.
CHANGE_S, SHARE_OF_A_TIMER = 0.01, 0.1
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


class EarlySaves:
    """In the listener: holds such a call until the copies are saved."""

    def __init__(self, job: Job, held: HeldCalls, stage: StageLink, switching: Switching) -> None:
        self._job, self._held, self._stage, self._switching = job, held, stage, switching
        self._began, self._saves, self._may_have_changed = time.monotonic(), 0.0, False
        self._changes = 0
        """Since the last of these saves."""
        self._is_network: dict[int, bool] = {}
        self._too_often: dict[str, str] = {}
        """The copies that need too many saves, and why."""
        self._given_up: set[str] = set()
        """Those of them that the job asked for, and cannot do without."""
        self._put_off_for = 0
        """This thread need not try again to switch back, until the next save."""

    def before_a_change(self, kind: Kind, named: Sequence[CallPath], thread: int) -> None:
        if not (kind is Kind.OPEN or kind in CHANGING):
            return
        mounted = [one for one in self._stage.places if one.is_mounted]
        self._changes += 1
        if due := self._saved_first():
            self._save_if_outside(due, kind, named, thread)
        for place in (one for one in mounted if one.path in self._too_often):
            if thread != self._put_off_for and self._held.current:
                self._switch_back(place, thread)

    def before_a_timer(self, notice: seccomp.Notice) -> None:
        seconds, _ = timer_set_by(notice)
        is_short = CHANGE_S * self._changes > SHARE_OF_A_TIMER * max(seconds, 1)
        if seconds and is_short and (due := self._saved_first()):
            need = Need(Action.SAVE_FIRST, due[0].path, why="it often starts short timers")
            self._save(need, due, notice.thread, 1)

    def _saved_first(self) -> list[JobDirectory]:
        mounted = (one for one in self._stage.places if one.is_mounted)
        return [one for one in mounted if one.is_saved_first and one.path not in self._given_up]

    def _switch_back(self, place: JobDirectory, thread: int) -> None:
        if self._job.has_folders_open(place.path):
            self._put_off_for = thread
            return
        need = Need(Action.UNSTAGE_IF_SHARED, place.path, why=self._too_often.pop(place.path))
        if self._job.may_ask(thread):
            self._switching.carry_out(need, thread, 0)
        if place.is_asked and self._stage.is_mounted(place):
            self._given_up.add(place.path)

    def before_a_listing(self, place: JobDirectory, folder: str, thread: int) -> None:
        why = f"it often lists new files, as in {folder}"
        self._save(Need(Action.SAVE_FIRST, place.path, folder, why=why), [place], thread, 1)

    def _save_if_outside(
        self, copies: list[JobDirectory], kind: Kind, named: Sequence[CallPath], thread: int
    ) -> None:
        last = named[-1]
        is_outside = not owner_of(f"{last.path}/", self._stage.places)
        is_due = self._may_have_changed and is_outside and self._is_shared(last, copies)
        if is_due and not self._will_fail(kind, last.path):
            why = f"it changes many shared files outside it, such as {last.path}"
            had_files_open = any(map(self._job.has_files_open, copies))  # it may close them now
            need = Need(Action.SAVE_FIRST, copies[0].path, why=why)
            is_saved = self._save(need, copies, thread, MOST_FOR_ONE if had_files_open else 1)
            self._may_have_changed = (
                had_files_open or not is_saved or any(map(self._job.has_files_open, copies))
            )
        if not self._may_have_changed:  # a container may know a copy by another path
            is_inside = any(owner_of(f"{one.path}/", copies) for one in named)
            self._may_have_changed = is_inside or not self._job.may_ask(thread)

    def _will_fail(self, kind: Kind, path: str) -> bool:
        """As most calls of `mkdir -p` and `rm -f` do."""
        if kind not in (Kind.MKDIR, Kind.REMOVE):
            return False
        with self._job.as_the_user():
            return os.path.lexists(path) == (kind is Kind.MKDIR)

    def _is_shared(self, named: CallPath, copies: list[JobDirectory]) -> bool:
        if any(named.device == one.device for one in copies):
            return True
        if not named.device or named.path.startswith(_NOT_FILES):
            return False
        if named.device not in self._is_network:
            with self._job.as_the_user(), opened(os.path.dirname(named.path), os.O_PATH) as folder:
                self._is_network[named.device] = Speed.of(folder) is Speed.NETWORK
        return self._is_network[named.device]

    def _save(self, need: Need, copies: list[JobDirectory], thread: int, most_counted: int) -> bool:
        """Returns False if the job was too busy to be saved without a pause."""
        began, self._put_off_for, self._changes = time.monotonic(), 0, 0
        if not (is_saved := self._stage.ask(need)) and self._job.may_ask(thread):
            self._switching.carry_out(Need(Action.SAVE, need.place), thread, 0)
        self._saves += min(max((time.monotonic() - began) / USUAL_SAVE_S, 1), most_counted)
        if self._saves > FIRST_SAVES + (time.monotonic() - self._began) / INTERVAL_S:
            self._too_often |= {one.path: need.why for one in copies}
        return is_saved
