"""The listener's end of its socket to the `Stage`. The other end is restaging.py."""

import json
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from staging.calls.requests import Action, JobDirectory, Need
from staging.ordering import without_numbers

MESSAGE_BYTES, PATHS_A_MESSAGE = 1 << 20, 32


class StageLink:
    """Sends requests to the `Stage`, and keeps what it last said about the job's directories."""

    def __init__(
        self,
        link: socket.socket,
        when_gone: Callable[[int], None],
        before_asking: Callable[[], None],
        wait_for: Callable[[int], None],
        when_told: Callable[[list[JobDirectory]], None],
    ) -> None:
        self.link: socket.socket | None = link
        self.places: list[JobDirectory] = []
        self._when_told = when_told
        self._when_gone, self._before_asking, self._wait_for = when_gone, before_asking, wait_for
        self._changed, self._last_shape = list[str](), ""

    def ask(self, need: Need) -> bool:
        return self.ask_for_bytes(need)[0]

    def ask_for_bytes(self, need: Need) -> tuple[bool, bytes]:
        self._before_asking()
        self.tell_changes()
        self.tell(need)
        if self.link:
            self._wait_for(self.link.fileno())
        return self.receive()

    def tell(self, need: Need, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):
            if self.link:
                socket.send_fds(self.link, [json.dumps(need).encode()], descriptors)

    def note_change(self, path: str) -> None:
        """A marker may appear before others whose names are alike, so their message can wait."""
        self._changed.append(path)
        is_alike = self._last_shape == (shape := without_numbers(path))
        if not is_alike or len(self._changed) >= PATHS_A_MESSAGE:
            self._last_shape = shape
            self.tell_changes()

    def tell_changes(self) -> None:
        if self._changed:
            self.tell(Need(Action.CHANGES, "", "\0".join(self._changed)))
            self._changed = []

    def receive(self) -> tuple[bool, bytes]:
        """Each message holds an answer, the job's directories as they now are, and maybe a file."""
        if not self.link:
            return False, b""
        try:
            message, files, *_ = socket.recv_fds(self.link, MESSAGE_BYTES, 1)
            answer, places = json.loads(message)
        except (OSError, ValueError):
            self.tell_changes()  # the last flush waits for them, until we shut down our end
            with suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)
            self._when_gone(self.link.fileno())
            self.link, self.places = None, []
            return False, b""
        self.places = [JobDirectory(*place) for place in places]
        self._when_told(self.places)
        if not files:
            return bool(answer), b""
        with open(files[0], "rb") as file:
            return bool(answer), file.read()

    def is_mounted(self, place: JobDirectory) -> bool:
        return any(one.path == place.path and one.is_mounted for one in self.places)
