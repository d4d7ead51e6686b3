"""Ctrl-C while files are being saved."""

import signal
from collections.abc import Callable


def on_interrupt(stop: Callable[[], None]) -> None:
    """Ctrl-C calls `stop`, and a second one kills the process, which the journal allows for.

    KeyboardInterrupt would close a file under the threads that still write it. The next file to be
    opened gets the same number, and with it their bytes.
    """

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop()

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handle)
