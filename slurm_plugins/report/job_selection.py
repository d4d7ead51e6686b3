"""The jobs that the arguments of `sfit report --jobs` name: by id, output file or state."""

import re
from collections.abc import Iterable
from pathlib import Path

from slurm_plugins.errors import SfitError

JOB_ID = re.compile(r"[0-9]{1,10}(?:[_+][0-9]{1,10})?")
# As `slurm-12.out`, `slurm-12_3.out`, `align_12` and `12.out`.
OUTPUT_NAME = re.compile(r"(?:.*?[-_.])??(?P<id>[0-9]{1,10}(?:_[0-9]{1,7})?)(?:\.(?:out|log))?")
# With no argument, only Slurm's default name is taken for a job's output.
DEFAULT_OUTPUTS = "slurm-[0-9]*.out"
STATE_CODES = {
    "BF": "BOOT_FAIL", "CA": "CANCELLED", "CD": "COMPLETED", "CF": "CONFIGURING",
    "CG": "COMPLETING", "DL": "DEADLINE", "F": "FAILED", "NF": "NODE_FAIL", "OOM": "OUT_OF_MEMORY",
    "PD": "PENDING", "PR": "PREEMPTED", "R": "RUNNING", "RQ": "REQUEUED", "RS": "RESIZING",
    "RV": "REVOKED", "S": "SUSPENDED", "TO": "TIMEOUT",
}  # fmt: skip


def states_in(option: str, text: str | None) -> set[str]:
    words = filter(None, re.split(r"[,\s]+", (text or "").upper()))
    states = {STATE_CODES.get(word, word) for word in words}
    if unknown := states.difference(STATE_CODES.values()):
        raise SfitError(f"{option}: {min(unknown)} is not a job state, such as FAILED, TO or OOM")
    return states


def named_jobs(arguments: Iterable[str], output_pattern: str | None) -> dict[str, Path | None]:
    """Each id, and the file that gave it. A folder stands for the outputs in it."""
    pattern = _as_regex(output_pattern) if output_pattern else OUTPUT_NAME
    named: dict[str, Path | None] = {}
    for argument in arguments:
        path = Path(argument)
        if all(map(JOB_ID.fullmatch, ids := argument.split(","))):
            named |= dict.fromkeys(ids)
            continue
        files = sorted(one for one in path.iterdir() if one.is_file()) if path.is_dir() else [path]
        found = {job_id: file for file in files if (job_id := _id_in(file.name, pattern))}
        if not found:
            what = "holds no job's output" if path.is_dir() else "is no job id, nor a job's output"
            raise SfitError(
                f"{argument} {what}, such as slurm-1234.out; --slurm-format takes other names"
            )
        named |= found
    return named


def _id_in(name: str, pattern: re.Pattern[str]) -> str | None:
    if not (match := pattern.fullmatch(name)):
        return None
    task = match.groupdict().get("task")
    return f"{match['id']}_{task}" if task and int(task) < 2**32 - 2 else match["id"].lstrip("0")


def _as_regex(output_pattern: str) -> re.Pattern[str]:
    """From sbatch's --output, such as `logs/%x.%A.%a.txt`."""
    parts = re.split(r"%[0-9]*([A-Za-z%])", Path(output_pattern).name)
    letters = parts[1::2]
    if not (id_letter := next((one for one in "AjJ" if one in letters), None)):
        raise SfitError(f"--slurm-format {output_pattern} has no %j or %A for the job's id")
    groups = {id_letter: "0*(?P<id>[0-9]{1,10})"}
    if id_letter == "A":
        groups["a"] = "0*(?P<task>[0-9]{1,10})"
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [groups.pop(one, "%" if one == "%" else ".*?") for one in letters]
    return re.compile("".join(parts))


def base_id(job_id: str) -> str:
    return re.split("[_+]", job_id, maxsplit=1)[0]
