"""Strips secrets from job scripts, and keeps the rest, which is what predicts memory.

This runs under slurmctld's locks. So a pattern is tried only if a plain substring search finds one
of its cues, and none can scan the same text more than a bounded number of times.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

REDACTED = "REDACTED"

# Removing one secret can expose another. An ordinary script settles in the second pass.
MAX_PASSES = 4
# How much of a name or value is read to judge it. A secret is removed whole, however long.
JUDGED_CHARS = 80

Span = tuple[int, int]

# One shell word, JSON string or YAML scalar. An unclosed quote runs to the end of the line.
_VALUE = r"""(?P<secret>
    \\"[^"\\\n]*+(?:\\")?
  | (?: "(?:[^"\\\n]|\\.)*+" | '[^'\n]*+' | ["'][^\n]*+ ) (?:\w[^\s"';&|]*+)?
  | (?:[^\s"'\\;&|<>]|\\[^\s"'])++
)"""
# The rest of a command, up to a length that no real one exceeds before its password.
_OPTIONS = r"(?:[^\n;|&\\]|\\\n?){0,400}?[ \t]"


@dataclass(frozen=True)
class Shape:
    """A secret known by its own form or by what precedes it, in lower case."""

    cues: tuple[str, ...]
    pattern: re.Pattern[str]


def _shape(cues: str, pattern: str) -> Shape:
    return Shape(tuple(cues.split()), re.compile(pattern, re.VERBOSE))


def _prefixed(prefixes: str, rest: str) -> Shape:
    either = "|".join(map(re.escape, prefixes.split()))
    return _shape(prefixes, rf"(?<![\w-]) (?P<secret> (?:{either}) {rest})")


_SHAPES = (
    _shape(
        "-----begin",
        r"-----begin[a-z0-9 ]{1,40}----- \s*+ (?P<secret> (?:[\w+/=:,\\\s]|-(?!----))*[\w+/=] )",
    ),
    _prefixed("hf_", r"[a-z0-9]{30,}+ (?![\w/])"),
    _prefixed("ghp_ gho_ ghu_ ghs_ ghr_ npm_ gsk_", r"[a-z0-9]{30,}+"),
    _prefixed("github_pat_ glpat- dckr_pat_ wandb_v1_ pypi-age ya29. aiza", r"[\w-]{20,}+"),
    _prefixed("sk- sk_live_", r"(?:(?:proj|ant|svcacct|or)-[\w-]{20,}+ | [a-z0-9]{20,}+)"),
    _prefixed("xoxb- xoxp- xoxa- xapp-", r"[\w-]{10,}+"),
    _prefixed("eyj", r"[\w-]{8,}+ \. [\w-]{8,}+ \. [\w-]*+"),
    _shape("akia asia", r"(?<![\w/-]) (?P<secret> a[ks]ia [a-z2-7]{16}) (?![\w.])"),
    _shape("hooks.slack.com", r"hooks\.slack\.com/[a-z]++/ (?P<secret> [\w/]++)"),
    _shape("/api/webhooks/", r"/api/webhooks/ (?P<secret> \d++/[\w-]++)"),
    _shape("telegram.org", r"telegram\.org/bot (?P<secret> \d++:[\w-]++)"),
    _shape("://", r"""://[^\s/:'"]*+: (?P<secret> [^\s/'"]+) @"""),
    _shape("://", r"://(?P<secret> [\w-]{20,}+) (?::[\w-]*+)? @"),
    _shape(
        "sig= signature=", r"[?&;] (?:x-[a-z]{1,8}-)? sig(?:nature)?= (?P<secret> [\w%+/=~-]++)"
    ),
    _shape(
        "authorization",
        r"""authorization \\?["']? \]? [ \t]*+ [:=] [ \t]*+ (?:f?\\?["'])?
        (?:(?:bearer|basic|token|apikey|oauth|negotiate)[ \t]++)?+ (?P<secret> [^\s"'\\]++)""",
    ),
    _shape("bearer", r"bearer [ \t]++ (?P<secret> [\w.~+/=-]{16,}+)"),
    _shape("cookie:", r"""cookie: [ \t]*+ (?P<secret> [^\n"'\\]++)"""),
    _shape(
        "curl lftp",
        rf"""\b(?:curl|lftp)\b {_OPTIONS} (?:-[a-z]{{0,6}}u|--(?:proxy-)?user) [ \t=]{{0,8}}+
        ["']? [^\s:,"']{{0,80}}+ [:,] {_VALUE}""",
    ),
    _shape("mysql mariadb", rf"\b(?:mysql|mariadb)[a-z-]{{0,8}} {_OPTIONS} -p {_VALUE}"),
    _shape("sshpass", rf"\bsshpass [ \t]++ (?:-v[ \t]++)? -p [ \t]*+ {_VALUE}"),
    _shape(
        "login",
        rf"\b(?:docker|podman|singularity|apptainer) [ \t]++ (?:[a-z]++[ \t]++)?? login {_OPTIONS}"
        rf"-p [ \t]*+ {_VALUE}",
    ),
    _shape(
        "wandb",
        rf"""\bwandb (?: [ \t]++ login (?:[ \t]++ (?:--host[ \t]++)?+ (?:-|http)\S{{1,200}}+){{0,4}}+
        [ \t]++ | \.login\( (?:key=|(?=["'])) ) {_VALUE}""",
    ),
)

_NAME_CUES = ("pass", "pwd", "secret", "token", "key", "auth", "credential")
# A name from its cue on, and what parts it from its value: = : := :- or blanks.
_NAME = re.compile(
    rf"""(?P<name> (?:{"|".join(_NAME_CUES)}) [\w-]*+ )
    (?: (?P<sign> \\?["']? \]? [ \t]*+ (?::[=-]|=(?!=)|:) (?:[ \t]++)? ) | (?P<blank> [ \t]++ (?:\\\n[ \t]*+)? ) )?""",
    re.VERBOSE,
)
_NAME_BACKWARDS = re.compile(r"[\w.-]*+")
_VALUE_PATTERN = re.compile(_VALUE, re.VERBOSE)

# Names that say where a secret is or how many there are, and the tokens of language models.
_HARMLESS_NAME = re.compile(
    r"(?:file|path|dir|name|url|stdin|type|tokens)$|tokeni[sz]|^(?:old)?pwd$"
    r"|(?:^|[_.-])(?:no|ask|use|max|min|num|n|per|eos|bos|pad|unk|sep|cls|mask|stop)[_-]"
    r"(?:pass|token|auth)"
)
_SECRET_NAME = re.compile(
    r"pass(?:word|wd|phrase|code)|secret(?![a-z])|(?:pwd|token)\d*$|sshpass"
    r"|(?:api|access|secret|private|account|license|encryption|wandb)[_.-]?key"
    r"|(?:db|sql|ftp|smtp|mail|user|admin|proxy|ssh)[_.-]?pass$"
)
# `--key=2` sorts and `--pass 2` encodes, so these names count only with a random-looking value.
_DOUBTFUL_NAME = re.compile(r"(?:key|token|auth|pass|credentials?)(?![a-z])")
_RANDOM = re.compile(r"(?![/~.])(?!.*\.[a-z]{1,5}$)(?=.*[a-zA-Z]\d+[a-zA-Z])[^\s,]{12}")
_REFERENCE = re.compile(
    r"\$[{(]|\$[A-Z_0-9]+(?![a-z])|\$[a-z_]+$|`|\{\w+\}$|os\.(?:environ|getenv)"
)


def scrub(text: str) -> str:
    """`text` with each secret replaced by REDACTED. Scrubbing it again changes nothing."""
    for _ in range(MAX_PASSES):
        scrubbed = _redact(text, sorted(_secrets(text)))
        if scrubbed == text:
            return text
        text = scrubbed
    return REDACTED


def _secrets(text: str) -> Iterator[Span]:
    lowered = text.encode("ascii", "replace").lower().decode()  # str.lower() may shift offsets
    for shape in _SHAPES:
        if any(map(lowered.__contains__, shape.cues)):
            for match in shape.pattern.finditer(lowered):
                start, end = _unquoted(text, match.span("secret"))
                if _is_literal(text[start:end]):
                    yield start, end
    if any(map(lowered.__contains__, _NAME_CUES)):
        yield from _named_secrets(text, lowered)


def _named_secrets(text: str, lowered: str) -> Iterator[Span]:
    """The values of variables, flags and keys whose names give them away."""
    position = 0
    while match := _NAME.search(lowered, position):
        position = match.end()
        if match.lastgroup == "name":
            continue
        name = _whole_name(lowered, match.end("name"))
        if match["blank"] and (not name.startswith("-") or text.startswith("-", position)):
            continue
        glimpse = _VALUE_PATTERN.match(text, position, position + JUDGED_CHARS)
        if glimpse and _is_secret(name, text[slice(*_unquoted(text, glimpse.span()))]):
            value = _VALUE_PATTERN.match(text, position) or glimpse
            position = value.end()
            yield _unquoted(text, value.span())


def _whole_name(text: str, end: int) -> str:
    backwards = _NAME_BACKWARDS.match(text[max(0, end - JUDGED_CHARS) : end][::-1])
    return backwards[0][::-1] if backwards else ""


def _is_secret(name: str, value: str) -> bool:
    if not _is_literal(value) or _HARMLESS_NAME.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    return bool(_DOUBTFUL_NAME.search(name) and _RANDOM.match(value))


def _is_literal(value: str) -> bool:
    """Whether this is a value itself, and not `$HF_TOKEN` or `$(cat file)`."""
    return bool(value) and not _REFERENCE.match(value)


def _unquoted(text: str, span: Span) -> Span:
    start, end = span
    for quote in ('\\"', '"', "'"):
        if text.startswith(quote, start, end):
            start += len(quote)
            return start, end - len(quote) if text.endswith(quote, start, end) else end
    return span


def _redact(text: str, spans: list[Span]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in spans:
        if start >= position:
            pieces += text[position:start], REDACTED
        position = max(position, end)
    return "".join(pieces) + text[position:]
