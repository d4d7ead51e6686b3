"""Turns what a command raises into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from staging.errors import StagingError, cause


def say(message: str) -> None:
    """Writes one line to stderr. A log that is over quota or closed must not stop a save.

    It is unbuffered, because output that Python cannot flush at exit changes the exit status.
    """
    line = f"sfit: {printable(' '.join(message.splitlines()))}\n"
    with suppress(OSError):
        os.write(2, line.encode(sys.getfilesystemencoding(), "backslashreplace"))


def status_of(command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (SfitError, StagingError, OSError) as error:
        say(cause(error))
        return 2
    except MemoryError:
        say("out of memory; raise the limit (ulimit -v, or the job's --mem), or give fewer jobs")
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
