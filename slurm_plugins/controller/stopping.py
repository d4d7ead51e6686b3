"""Hears SIGTERM and Ctrl-C whatever the main thread is doing.

A handler in Python runs only between the main thread's bytecodes. If the signal came just before a
blocking call, or went to another thread, it would wait until that call returned.
"""

import os
import signal
import threading
from collections.abc import Callable


def on_stop(action: Callable[[], None]) -> None:
    """`action` runs once, in a thread of its own. Ctrl-C still raises KeyboardInterrupt."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def wait() -> None:
        while ord(os.read(heard, 1)) not in (signal.SIGTERM, signal.SIGINT):
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()
