"""Lets the `Stage`'s process end early, but never halfway through one of the job's calls.

A save may be stopped at any moment, as recovery completes it. A file that is being moved into or
out of a copy would be left under a temporary name.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Answering:
    """What the thread that answers the listener is doing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """It holds this from a request until the answer, except while it waits for a save."""
        self.waits_for_a_save = False

    @contextmanager
    def waiting_for_a_save(self) -> Iterator[None]:
        self.waits_for_a_save = True
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            self.waits_for_a_save = False

    def stop(self) -> None:
        """Once it returns, the process may exit."""
        self.lock.acquire()
