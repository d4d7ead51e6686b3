"""Turns what a command raises into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Callable

from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from staging.errors import StagingError, cause


def say(message: str) -> None:
    print(f"sfit: {printable(' '.join(message.splitlines()))}", file=sys.stderr, flush=True)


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
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
