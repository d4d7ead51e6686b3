"""The log of a daemon: one line an event, on stderr."""

import logging
import os

# The journal takes a line's priority from these, and stamps the time itself.
PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4, "INFO": 6, "DEBUG": 7}


class _ForJournal(logging.Formatter):
    """Starts each line with its priority, as systemd's journal reads it."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{PRIORITIES[record.levelname]}>"
        return "\n".join(prefix + line for line in super().format(record).splitlines())


def to_stderr() -> None:
    handler, stderr = logging.StreamHandler(), os.fstat(2)
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_ForJournal() if is_journal else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # a full disk takes the log too
