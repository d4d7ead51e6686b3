"""The levels at which one job can be like another, from the same work down to the same site."""

import re
from dataclasses import dataclass
from functools import lru_cache
from operator import add
from typing import NamedTuple

from predictor.job import Job
from predictor.past.called_files import called_to_embed, read_called
from predictor.past.script_features import ScriptFeatures, read, valid_unicode, without_secrets

# Longer names are told apart by their start.
NAME_CHARS = 256

_SAMPLE_TAG = re.compile(r"[ _]?\(.*", re.DOTALL)
_SERIAL = re.compile(r"[0-9a-f]{8}[0-9a-f-]*+|\d++")
_WITH_CALLED = "/called:"
# Keys are compared as float64, which holds 53 bits.
_KEY_MASK = 2**53 - 1


class Keys(NamedTuple):
    """Two jobs match at a level if their keys for it are equal. Valid in one process only."""

    exact: int
    """User, script, arguments, called files and shape. Without a script, the name stands in."""
    named: int
    """User and the whole name."""
    outline: int
    """User and the script's outline, whatever it calls. Of a workflow's task: user and its kind.

    Without a script: user, family, shape and request.
    """
    family: int
    """User and the name less its numbers and sample tag."""
    tool: int
    """The last part of a family such as `PIPELINE:STAGE:TOOL`, for any user."""
    request: int
    """User, shape and request, which people and workflows keep for a class of jobs."""
    user: int


@dataclass(slots=True)  # never changed, but start-up makes many, and frozen ones are slow to make
class Profile:
    """A job as it was asked for, and what its text says."""

    job: Job
    keys: Keys
    work: int
    """User, script, arguments and called files, in any shape."""
    text_key: str
    """Equal for jobs that have the same embedding."""
    has_script: bool
    heap_mb: float
    numbers: tuple[float, ...]
    script_keys: tuple[str, ...]
    """Three ways to be "the same script" of one user, which stay valid across processes.

    The same text, with any arguments. The same outline and family, as with a workflow's tasks of
    one kind. The same outline, name and arguments, as with a workflow's retry of one task.
    """


def profile(
    job: Job,
    script: ScriptFeatures | None = None,
    arguments: ScriptFeatures | None = None,
    called: ScriptFeatures | None = None,
) -> Profile:
    """Pass the features that are stored. The job then need not have their text."""
    if script is None and job.script:
        script = read(job.script)
    if called is None and job.called and script:
        called = read_called(job.called)
    names = (job.name or "")[:NAME_CHARS], job.task and job.task[:NAME_CHARS]
    shape = (job.cpus or 1, job.nodes or 1, job.gpus or 0)
    texts = script, arguments or read(job.arguments), called if script else None
    return Profile(job, *_profile_fields(job.user, *names, shape, job.req_mem_mb, *texts))


@lru_cache(4096)  # an array's tasks, and reruns, have the same
def _profile_fields(
    user: str | None,
    name: str,
    task: str | None,
    shape: tuple[int, int, int],
    request_mb: float | None,
    script: ScriptFeatures | None,
    arguments: ScriptFeatures,
    called: ScriptFeatures | None,
) -> tuple[Keys, int, str, bool, float, tuple[float, ...], tuple[str, ...]]:
    """The fields of a `Profile` after its job."""
    name = valid_unicode(name)
    family, heap_mb, numbers = _family(name), arguments.heap_mb, arguments.numbers
    identity, same = name, tuple[str, ...]()
    outline: object = (family, shape, request_mb)
    if script:
        identity, outline, heap_mb = script.digest, script.outline, max(heap_mb, script.heap_mb)
        same = (script.digest, f"{outline} {family}", f"{outline}/{arguments.digest} {name}")
        if not task:
            numbers = tuple(map(add, script.numbers, numbers)) if any(numbers) else script.numbers
    if task:
        identity = name = valid_unicode(task)
        outline = family = _SAMPLE_TAG.sub("", name)
    text_key = f"{identity}/{arguments.digest}"
    if called:
        text_key += f"{_WITH_CALLED}{called.digest}"
        heap_mb, numbers = max(heap_mb, called.heap_mb), tuple(map(add, called.numbers, numbers))
    keys = Keys(
        exact=_key("exact", user, text_key, shape),
        named=_key("named", user, name),
        outline=_key("outline", user, outline, arguments.outline),
        family=_key("family", user, family),
        tool=_key("tool", family.rpartition(":")[2].lower()),
        request=_key("request", user, shape, request_mb),
        user=_key("user", user),
    )
    return keys, _key("work", user, text_key), text_key, script is not None, heap_mb, numbers, same


def has_called_files(text_key: str) -> bool:
    return _WITH_CALLED in text_key


def text_to_embed(job: Job) -> str:
    """All that the job says of itself, less its secrets."""
    name = (job.task or job.name or "")[:NAME_CHARS]
    parts = [without_secrets(name if job.task else job.script or name)]
    parts += [without_secrets(job.arguments)] if job.arguments else []
    parts += [called_to_embed(job.called)] if job.called and job.script else []
    return "\n".join(parts)


@lru_cache(4096)
def _family(name: str) -> str:
    return _SERIAL.sub("#", _SAMPLE_TAG.sub("", name))


def _key(*parts: object) -> int:
    return hash(parts) & _KEY_MASK
