"""Tells the `Stage` which files the job makes and removes, so that it can notice a clean-up."""

import os
from collections import defaultdict
from contextlib import suppress

from staging import linux
from staging.calls import seccomp
from staging.calls.job import Job
from staging.calls.numbers import CALLS, Kind, start_of
from staging.calls.requests import Action, Need, owner_of
from staging.calls.stage_link import StageLink
from staging.clean_ups import identity
from staging.descriptors import opened
from staging.listing import look_at, look_at_each
from staging.plan import Role

FILES_A_MESSAGE, MOST_THREADS = 500, 256


class Removals:
    """In the listener. Files are known by inode and birth time, which no namespace changes."""

    def __init__(self, job: Job, stage: StageLink) -> None:
        self._job, self._stage = job, stage
        self._made, self._just_made = set[str](), set[str]()
        self._latest: dict[int, tuple[str, str]] = {}
        """For each thread, the last name that it removed, and the file that it renamed to it."""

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

    def tell_removal(self, notice: seccomp.Notice, paths: list[str]) -> None:
        """`paths` are what the call names, as we see them. A container may see other files."""
        thread, is_rename = notice.thread, CALLS[notice.number].kind is Kind.RENAME
        self._latest.pop(thread, None)
        try:
            if not self._job.may_ask(thread):
                paths = []
            elif paths and not owner_of(paths[-1], self._stage.places):
                return
            removed = [self._identify(notice, paths, -1)]
            arriving = self._identify(notice, paths, 0) if is_rename else ""
            path = paths[-1] if paths else linux.text_in(thread, _text_address(notice, -1))
        except OSError:
            self._stage.tell(Need(Action.REMOVES_UNSEEN, ""))
            return
        self._made.discard(path)  # or we might tell of its making after its removal
        name = os.path.basename(path)
        # Another thread's call for this name may be under way. Then either may remove what the
        # other puts there.
        for other, (its_name, its_file) in self._latest.items():
            if its_name == name and os.path.exists(f"/proc/{other}"):
                removed += [its_file, arriving]
        self._latest[thread] = name, arriving
        if len(self._latest) > MOST_THREADS:
            del self._latest[next(iter(self._latest))]
        for file in set(filter(None, removed)):
            self._stage.tell(Need(Action.REMOVES, "", other=file))

    def _identify(self, notice: seccomp.Notice, paths: list[str], which: int) -> str:
        """Empty if there is no such file."""
        try:
            if paths:
                file = os.open(paths[which], os.O_PATH | os.O_NOFOLLOW)
            else:
                file = self._as_the_caller_sees_it(notice, which)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        try:
            return "{} {}".format(*identity(look_at(file)))
        finally:
            os.close(file)

    def _as_the_caller_sees_it(self, notice: seccomp.Notice, which: int) -> int:
        thread, (at, _) = notice.thread, CALLS[notice.number].paths[which]
        if not self._job.is_users(thread):
            raise PermissionError
        text = linux.text_in(thread, _text_address(notice, which))
        start = start_of(thread, None if at is None else notice.arguments[at])
        with (
            self._job.as_the_user(),
            opened(f"/proc/{thread}/root" if text.startswith("/") else start, os.O_PATH) as top,
        ):
            return linux.open_as_from(top, text)


def _text_address(notice: seccomp.Notice, which: int) -> int:
    return notice.arguments[CALLS[notice.number].paths[which][1] or 0]
