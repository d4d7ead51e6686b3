"""A directory's path with the job's own part left open, so that it can follow the next job.

A template is relative to the working directory or whole. It may hold %j, %A and %a, and %1s to %9s
for the script's arguments.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, islice, product

from slurm_plugins.policy.watched_run import WatchedRun
from slurm_plugins.slurm.patterns import Ids

MOST_SPELLINGS = 64
_ARGUMENT = re.compile(r"%%|%([1-9])s")


@lru_cache(256)
def templates_of(path: str, run: WatchedRun) -> set[str]:
    """All that would have given this path in that run."""
    is_inside = f"{path}/".startswith(f"{run.workdir}/")
    forms = [path, os.path.relpath(path, run.workdir)] if is_inside else [path]
    words = sorted({one.rstrip("/") for one in run.arguments} - {"", "."}, key=len, reverse=True)
    whole_words = (rf"(?<![^\W_]){re.escape(word)}(?![^\W_])" for word in words)
    spots, found = re.compile(f"({'|'.join([*whole_words, '[0-9]+'])})"), set[str]()
    for form in forms:
        parts = spots.split(form)
        # The working directory was named before the job had an id.
        fixed = len(os.path.commonpath([form, run.workdir])) if os.path.isabs(form) else 0
        ends = accumulate(map(len, parts))
        spellings = [
            [part.replace("%", "%%")]  # as in trial_1/in, which an argument of 1 did not choose
            if is_inside and end <= fixed
            else _spellings(part, run, end > fixed)
            for part, end in zip(parts, ends, strict=True)
        ]
        found |= {"".join(one) for one in islice(product(*spellings), MOST_SPELLINGS)}
    return found


def simplest(templates: set[str]) -> str | None:
    """An argument or an array's id in a path is seldom chance, though all runs had the same."""

    def rank(template: str) -> tuple[object, ...]:
        followed = len(re.findall(r"%\d?[sA]", template.replace("%%", "")))
        return -followed, template.count("%"), template.startswith("/"), len(template), template

    return min(templates, key=rank, default=None)


def expanded(template: str, ids: Ids, workdir: str, arguments: Sequence[str]) -> str | None:
    """None if the job lacks an argument that it needs."""

    def argument(found: re.Match[str]) -> str:
        return arguments[int(found[1]) - 1].rstrip("/").replace("%", "%%") if found[1] else "%%"

    try:
        path = ids.expand(_ARGUMENT.sub(argument, template))
    except IndexError:
        return None
    return os.path.normpath(os.path.join(workdir, path))


def _spellings(part: str, run: WatchedRun, may_be_an_id: bool) -> list[str]:
    found = [part.replace("%", "%%")]
    if may_be_an_id and part.isascii() and part.isdecimal() and len(part) < 10:
        numbers = {"j": run.job_id}
        if run.ids.is_task:
            numbers |= {"A": run.array_id, "a": run.task}
        widths = [str(len(part))] + [""] * (str(int(part)) == part)
        found += [f"%{w}{key}" for key, n in numbers.items() if n == int(part) for w in widths]
    arguments = enumerate(run.arguments[:9], 1)
    return found + [f"%{number}s" for number, one in arguments if part and one.rstrip("/") == part]
