"""The listener's end of its socket to the `Stage`. The other end is restaging.py."""

import json
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from staging.calls.needs import JobDirectory, Need
from staging.calls.unstaged_inputs import UnstagedInputs

MESSAGE_BYTES = 1 << 20


class StageLink:
    """Sends requests to the `Stage`, and keeps what it last said about the job's directories."""

    def __init__(
        self, link: socket.socket, when_gone: Callable[[int], None], wait_for: Callable[[int], None]
    ) -> None:
        self.link: socket.socket | None = link
        self.places: list[JobDirectory] = []
        self.unstaged_inputs = UnstagedInputs()
        self._when_gone, self._wait_for = when_gone, wait_for

    def ask(self, need: Need) -> bool:
        self.tell(need)
        if self.link:
            self._wait_for(self.link.fileno())
        return self.receive()

    def tell(self, need: Need, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):
            if self.link:
                socket.send_fds(self.link, [json.dumps(need).encode()], descriptors)

    def receive(self) -> bool:
        """Each message holds an answer, and the job's directories as they now are."""
        if not self.link:
            return False
        try:
            answer, places = json.loads(self.link.recv(MESSAGE_BYTES))
        except (OSError, ValueError):
            self._when_gone(self.link.fileno())
            self.link, self.places = None, []
            return False
        self.places = [JobDirectory(*place) for place in places]
        self.unstaged_inputs.follow(self.places)
        return bool(answer)

    def is_mounted(self, place: JobDirectory) -> bool:
        return any(one.path == place.path and one.is_mounted for one in self.places)
