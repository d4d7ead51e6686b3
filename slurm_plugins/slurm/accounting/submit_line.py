"""Takes apart the command line that accounting keeps for a job.

Slurm joins the words with spaces and drops their quotes, so an option's value that had a space
in it reads as the script's name followed by arguments.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

# sbatch's options that take no value, or take one only after "=". All others take the next word.
LONG_FLAGS = (
    "--consolidate-segments", "--contiguous", "--exclusive", "--get-user-env", "--hold",
    "--ignore-pbs", "--nice", "--no-kill", "--no-requeue", "--oom-kill-step", "--overcommit",
    "--oversubscribe", "--parsable", "--propagate", "--quiet", "--reboot", "--requeue",
    "--resv-ports", "--spread-job", "--spread-segments", "--stepmgr", "--test-only",
    "--use-min-nodes", "--verbose", "--wait",
)  # fmt: skip
SHORT_FLAGS = "HkOQsvW"
_ABRIDGED_FLAGS = {flag[:end] for flag in LONG_FLAGS for end in range(2, len(flag) + 1)}


class SubmitLine(NamedTuple):
    """The command that submitted a job, its long options, and the script's arguments."""

    command: str
    """`sbatch`, `srun` or `salloc`, without its folder; empty where accounting has no line."""
    options: Mapping[str, str]
    """The long options, by name with its dashes."""
    arguments: str


@lru_cache(maxsize=32)  # an array's tasks share one line
def parse_submit_line(line: str) -> SubmitLine:
    words = iter(line.split(" "))
    command = next(words).rpartition("/")[2]
    options = dict(_options(words))
    has_arguments = command == "sbatch" and "--wrap" not in options
    return SubmitLine(command, options, " ".join(words) if has_arguments else "")


def _options(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Consumes the words up to and including the script's name."""
    for word in words:
        if word == "--":
            next(words, "")
            return
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            is_complete = equals or name in _ABRIDGED_FLAGS
            yield name, value if is_complete else next(words, "")
        elif word.startswith("-"):
            if len(word[1:].lstrip(SHORT_FLAGS)) == 1:
                next(words, "")
        elif word not in ("", ":"):  # ":" parts the components of a heterogeneous job
            return
