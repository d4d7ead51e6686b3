"""Lines for a job's owner. A log that is over quota, or a closed pipe, must not stop a flush."""

import os
from contextlib import suppress

from slurm_plugins.printable import printable


def say(message: str) -> None:
    """Unbuffered: what Python could not flush at exit would change the job's exit status."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"sfit: {printable(' '.join(message.splitlines()))}\n"))
