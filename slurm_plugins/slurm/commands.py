"""Runs Slurm's commands so that their output is the same at every site."""

import math
import os
import re
import secrets
import subprocess
from collections.abc import Iterable, Iterator, Sequence

from slurm_plugins.errors import SlurmError

TIMEOUT_S = 60
# Variables with these prefixes act as options: SQUEUE_USERS would hide jobs from us.
OPTION_PREFIXES = ("SACCT_", "SCONTROL_", "SINFO_", "SQUEUE_", "SLURM_CLUSTERS", "SLURM_BITSTR_LEN")
# squeue's option for the jobs that hold nodes.
ON_NODES = "--states=RUNNING,SUSPENDED,COMPLETING,CONFIGURING"


def as_text(raw: bytes) -> str:
    """Users' names, paths and scripts need not be UTF-8; what is not stays visible as `\\xff`."""
    return raw.decode(errors="backslashreplace")


def run(*argv: str, timeout_s: float = TIMEOUT_S, with_errors: bool = False) -> str:
    """The command's output, with times as Unix seconds and array ranges never abridged."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(OPTION_PREFIXES)}
    env |= {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "LC_ALL": "C"}
    done = execute(argv, env, timeout_s)
    if done.returncode:
        complaint = as_text(done.stderr or done.stdout).strip().splitlines()
        cause = complaint[-1] if complaint else f"exit status {done.returncode}"
        raise SlurmError(f"{argv[0]} failed: {cause}")
    return as_text(done.stdout + done.stderr * with_errors)


def execute(
    argv: Sequence[str], env: dict[str, str], timeout_s: float = TIMEOUT_S
) -> subprocess.CompletedProcess[bytes]:
    """Raises only if the command cannot be started, or hangs."""
    try:
        return subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s
        )
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}; is Slurm on the PATH?") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {timeout_s:g} s") from None


def show_all(kind: str) -> list[dict[str, str]]:
    """The settings of each of the `nodes` or `partitions`, hidden ones included."""
    return list(map(settings_in, run("scontrol", "--all", "--oneliner", "show", kind).splitlines()))


def settings_in(line: str) -> dict[str, str]:
    """Free text, such as a drain reason, comes last in a line, so a key's first value wins."""
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))


def squeue_rows(
    columns: Sequence[str], *options: str, timeout_s: float = TIMEOUT_S
) -> Iterable[dict[str, str]]:
    """Each selected job's cells, by column. A job that slurmctld has forgotten has no row."""
    delimiter = f"<{secrets.token_hex(8)}>"
    form = "--Format=" + ",".join(f"{column}:0{delimiter}" for column in columns)
    try:
        output = run("squeue", "--all", "--noheader", *options, form, timeout_s=timeout_s)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    return split_rows(output, delimiter, columns)


def split_rows(output: str, delimiter: str, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    """Rows in which a delimiter that no user can guess ends every cell. Cells may hold newlines."""
    *cells, rest = output.split(delimiter)
    if rest.strip() or len(cells) % len(columns):
        raise SlurmError(f"Slurm printed {len(cells)} values for rows of {len(columns)}")
    for first in range(0, len(cells), len(columns)):
        cells[first] = cells[first].lstrip("\n")
        yield dict(zip(columns, cells[first : first + len(columns)], strict=True))


def megabytes(text: str) -> int:
    """`4000`, `4000M` or `3.50G`, as Slurm prints a request or a limit."""
    power = "MGTP".find(text[-1])
    return int(text) if power < 0 else round(float(text[:-1]) * 1024**power)


def minutes(text: str) -> float:
    """`5:00`, `1:05:00` or `2-01:05:00`, as Slurm prints a time limit. All else is no limit."""
    found = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", text)
    return (
        (int(found[1] or 0) * 24 + int(found[2] or 0)) * 60 + int(found[3]) if found else math.inf
    )
