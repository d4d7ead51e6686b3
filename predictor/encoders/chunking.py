"""Cuts a job script down to a few pieces that say what it will run."""

import re
from collections.abc import Iterator

# Bounds the cost of a script. At 384 characters a chunk, 6 kB of commands are read in full.
MAX_CHUNKS = 16

# Lines that most scripts of a site share, whatever they run.
_BOILERPLATE = re.compile(
    r"#|(?:module|ml|cd|mkdir|date|hostname|pwd|umask|ulimit)(?: [^;&|]*+)?$"
    r"|(?:echo|printf) [^;&|>]*+$|set [-+][^;&|]*+$|(?:export )?\w*PATH=\S*+$"
)
# nf-core's tasks end by writing down their tools' versions.
_VERSIONS_START, _VERSIONS_END = "cat <<-END_VERSIONS", "END_VERSIONS"
# Hashes and UUIDs differ in every job, say nothing of its size, and take 25 tokens each.
_IDENTIFIER = re.compile(r"[0-9a-f][0-9a-f-]{23,}")
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
# The shell's way to do nothing. A model cannot encode no text at all.
_NOTHING = ":"


def chunks(script: str, max_chars: int) -> list[str]:
    """From 1 to MAX_CHUNKS pieces of the script's commands, none longer than `max_chars`.

    Of commands that would take more, repeats go first. If that is not enough, the pieces are
    evenly spaced from the first to the last.
    """
    script = _IDENTIFIER.sub("", script.encode(errors="replace").decode())
    lines = _commands(script) or script.split() or [_NOTHING]
    pieces = list(_cut("\n".join(lines), max_chars))
    if len(pieces) > MAX_CHUNKS:
        pieces = list(_cut("\n".join(_without_repeats(lines)), max_chars))
    if len(pieces) > MAX_CHUNKS:
        return [pieces[i * (len(pieces) - 1) // (MAX_CHUNKS - 1)] for i in range(MAX_CHUNKS)]
    return pieces


def _commands(script: str) -> list[str]:
    """The distinct lines that are not directives, comments or set-up."""
    before, _, after = script.partition(_VERSIONS_START)
    lines = (before + after.partition(_VERSIONS_END)[2]).replace("\\\n", " ").splitlines()
    tidy = (" ".join(line.split()) for line in dict.fromkeys(lines))
    return [line for line in tidy if line and not _BOILERPLATE.match(line)]


def _without_repeats(lines: list[str]) -> list[str]:
    """Of lines that differ only in their digits, as a generated script's do, the last."""
    return list({line.translate(_WITHOUT_DIGITS): line for line in lines}.values())


def _cut(text: str, max_chars: int) -> Iterator[str]:
    start = 0
    while len(text) - start > max_chars:
        end = start + max_chars
        blank = text.rfind(" ", start + max_chars // 2, end + 1)
        yield text[start : end if blank < 0 else blank]
        start = end if blank < 0 else blank + 1
    yield text[start:]
