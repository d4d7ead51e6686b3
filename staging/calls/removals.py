"""Tells the `Stage` which files the job makes and removes, so that it can notice a clean-up."""

import os
from collections import defaultdict
from contextlib import suppress

from staging import linux
from staging.calls import seccomp
from staging.calls.job import Job
from staging.calls.needs import Action, Need, owner_of
from staging.calls.numbers import CALLS, start_of
from staging.calls.stage_link import StageLink
from staging.clean_ups import identity
from staging.linux import opened
from staging.listing import look_at, look_at_each
from staging.plan import Role

FILES_A_MESSAGE = 500


class Removals:
    """In the listener. Files are known by inode and birth time, which no namespace changes."""

    def __init__(self, job: Job, stage: StageLink) -> None:
        self._job, self._stage = job, stage
        self._made, self._just_made = set[str](), set[str]()

    def note_making(self, path: str) -> None:
        self._just_made.add(path)

    def tell_made(self) -> None:
        """Call it often. The latest calls may not have finished, so they wait for the next time."""
        due, self._made, self._just_made = self._made, self._just_made, set()
        paths = defaultdict(list)
        for path in due:
            owner = owner_of(path, self._stage.places)
            if owner and owner.role != Role.IN and not owner.leaves_shared(path):
                paths[owner.path].append(path[len(owner.path) + 1 :])
        for place, inside in paths.items():
            with suppress(OSError):
                with self._job.as_the_user(), opened(place, os.O_PATH) as top:
                    device, found = look_at(top).device, look_at_each(top, inside, 1).values()
                files = ["{} {}".format(*identity(one)) for one in found if one.device == device]
                for at in range(0, len(files), FILES_A_MESSAGE):
                    some = ",".join(files[at : at + FILES_A_MESSAGE])
                    self._stage.tell(Need(Action.MADE, place, other=some))

    def tell_removal(self, notice: seccomp.Notice, path: str | None) -> None:
        """`path` is what the call names, as we see it. A container may see another file there."""
        try:
            if path and self._job.may_ask(notice.thread):
                if not owner_of(path, self._stage.places):
                    return
                file = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            else:
                file = self._as_the_caller_sees_it(notice)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            self._stage.tell(Need(Action.REMOVES_UNSEEN, ""))
            return
        try:
            removed = "{} {}".format(*identity(look_at(file)))
        finally:
            os.close(file)
        self._stage.tell(Need(Action.REMOVES, "", other=removed))

    def _as_the_caller_sees_it(self, notice: seccomp.Notice) -> int:
        thread, (at, text_at) = notice.thread, CALLS[notice.number].paths[-1]
        if text_at is None or not self._job.is_users(thread):
            raise PermissionError
        text = linux.text_in(thread, notice.arguments[text_at])
        start = start_of(thread, None if at is None else notice.arguments[at])
        with (
            self._job.as_the_user(),
            opened(f"/proc/{thread}/root" if text.startswith("/") else start, os.O_PATH) as top,
        ):
            return linux.open_as_from(top, text)
