"""The process that holds pyslurm. It ends at its first error, and when its parent does."""

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO

from slurm_plugins.slurm.via_pyslurm.parent import Inexact


def serve(questions: BinaryIO, answers: BinaryIO, alarm_s: int) -> None:
    def send(*messages: object) -> None:
        answers.writelines(json.dumps(message).encode() + b"\n" for message in messages)
        answers.flush()
        signal.alarm(0)

    # The parent kills a child that hangs. The alarm does so if the parent has gone.
    signal.alarm(alarm_s)
    try:
        import pyslurm  # type: ignore

        send({"version": str(pyslurm.__version__)})
        for line in questions:
            signal.alarm(alarm_s)
            question, *arguments = json.loads(line)
            try:
                rows = _answerer(question)(*arguments)
            except (Inexact, UnicodeDecodeError):
                send({"rows": None})
            else:
                send({"rows": len(rows)}, *rows)
    except Exception as error:
        send({"error": " ".join(f"{type(error).__name__}: {error}".split())})


def _answerer(question: str) -> Callable[..., list[dict[str, str]]]:
    from slurm_plugins.slurm.via_pyslurm import as_sacct, as_squeue

    answerers: dict[str, Callable[..., list[dict[str, str]]]] = {
        "queue": as_squeue.jobs,
        "attempts": as_sacct.attempts,
        "scripts": as_sacct.scripts,
    }
    return answerers[question]


if __name__ == "__main__":
    os.environ["SLURM_BITSTR_LEN"] = "0"  # or libslurm abridges a long range of array tasks
    serve(sys.stdin.buffer, os.fdopen(os.dup(0), "wb"), alarm_s=int(sys.argv[1]))
