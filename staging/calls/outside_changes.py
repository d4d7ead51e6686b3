"""Saves unasked copies before the job changes a shared file outside them.

That change may tell others that the outputs are ready, as a workflow manager's marker does.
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
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


class OutsideChanges:
    """In the listener: holds such a call until the copies are saved."""

    def __init__(self, job: Job, stage: StageLink, switching: Switching) -> None:
        self._job, self._stage, self._switching = job, stage, switching
        self._began, self._saves, self._may_have_changed = time.monotonic(), 0, False
        self._is_network: dict[int, bool] = {}

    def prepare_for(self, kind: Kind, named: Sequence[CallPath], thread: int) -> None:
        copies = [one for one in self._stage.places if one.is_mounted and one.is_saved_first]
        if not copies or not (kind is Kind.OPEN or kind in CHANGING):
            return
        is_outside = not owner_of(named[-1].path, self._stage.places)
        if self._may_have_changed and is_outside and self._is_shared(named[-1], copies):
            self._save(copies, named[-1].path, thread)
        if not self._may_have_changed:  # a container may know a copy by another path
            is_inside = any(owner_of(one.path, copies) for one in named)
            self._may_have_changed = is_inside or not self._job.may_ask(thread)

    def _is_shared(self, named: CallPath, copies: list[JobDirectory]) -> bool:
        if any(named.device == one.device for one in copies):
            return True
        if not named.device or named.path.startswith(_NOT_FILES):
            return False
        if named.device not in self._is_network:
            with self._job.as_the_user(), opened(os.path.dirname(named.path), os.O_PATH) as folder:
                self._is_network[named.device] = Speed.of(folder) is Speed.NETWORK
        return self._is_network[named.device]

    def _save(self, copies: list[JobDirectory], path: str, thread: int) -> None:
        self._saves += 1
        need = Need(Action.SAVE_FIRST, copies[0].path)
        had_files_open = any(map(self._job.has_files_open, copies))  # it may close them meanwhile
        is_saved = self._stage.ask(need)
        if not is_saved and self._job.may_ask(thread):  # it is too busy, so pause it
            self._switching.carry_out(need._replace(action=Action.SAVE), thread, 0)
        self._may_have_changed = (
            had_files_open or not is_saved or any(map(self._job.has_files_open, copies))
        )
        if self._saves > FIRST_SAVES + (time.monotonic() - self._began) / INTERVAL_S:
            why = f"it often changes shared files outside it, such as {path}"
            for one in copies if self._job.may_ask(thread) else ():
                if self._job.held:
                    need = Need(Action.UNSTAGE_IF_SHARED, one.path, why=why)
                    self._switching.carry_out(need, thread, 0)
