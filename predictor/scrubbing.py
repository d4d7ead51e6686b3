"""Strips secrets from job scripts, and keeps the rest, which is what predicts memory.

This runs under slurmctld's locks. So a pattern is tried only if a plain substring search finds one
of its cues, and none reads the same text more than a bounded number of times.
"""

import re
from collections.abc import Iterator, Sequence

REDACTED = "REDACTED"

# Removing one secret can expose another. Text that has not settled by then is dropped whole.
MAX_PASSES = 5
# How much of a name or value is read to judge it. A secret is removed whole, however long.
JUDGED_CHARS = 80
# Judging a name takes 10 microseconds. The text past this many names is dropped unread.
MAX_NAMES = 1000

Span = tuple[int, int]
Rule = tuple[list[str], re.Pattern[str]]
"""Cues in lower case, and the pattern that is worth trying if one of them is there."""


def _rule(cues: str, pattern: str) -> Rule:
    return cues.split(", "), re.compile(pattern, re.VERBOSE)


def _token(prefixes: str, rest: str) -> Rule:
    either = "|".join(map(re.escape, prefixes.split(", ")))
    return _rule(prefixes, rf"(?<![\w-]) (?P<secret> (?:{either}) {rest})")


# One shell word, JSON string or YAML scalar. An unclosed quote runs to the end of the line.
_VALUE = r"""(?P<secret>
    \\"[^"\\\n]*+(?:\\")?
  | (?: "(?:[^"\\\n]|\\.)*+" | '[^'\n]*+' | ["'][^\n]*+ ) (?:\w[^\s"';&|]*+)?
  | (?:[^\s"'\\;&|<>]|\\[^\s"'])++
)"""

# Secrets that are known by their form, or by what stands before them. Matched in lower case.
_SHAPES = (
    _rule(
        "-----begin",
        r"""-----begin [a-z0-9\ ]{1,40} ----- \s*+ (?P<secret>
        (?:[^-]++ | -(?!----(?:begin|end)))++ (?=-----end) | (?:[\w+/=\\]++ \n?)++ )""",
    ),
    _token("hf_, ghp_, gho_, ghu_, ghs_, ghr_, npm_, gsk_", r"[a-z0-9]{30,}+ (?![\w/])"),
    _token("github_pat_, glpat-, dckr_pat_, wandb_v1_, pypi-age, ya29., aiza", r"[\w-]{20,}+"),
    _token("sk-, sk_live_", r"(?:(?:proj|ant|svcacct|or)-[\w-]{20,}+ | [a-z0-9]{20,}+)"),
    _token("xoxb-, xoxp-, xoxa-, xapp-", r"[\w-]{10,}+"),
    _token("eyj", r"[\w-]{8,}+ \. [\w-]{8,}+ \. [\w-]*+"),
    _token("akia, asia", r"(?<!/....) [a-z2-7]{16} (?![\w./])"),
    _rule("hooks.slack.com", r"hooks\.slack\.com/[a-z]++/ (?P<secret> [\w/]++)"),
    _rule("/api/webhooks/", r"/api/webhooks/ (?P<secret> \d++/[\w-]++)"),
    _rule("telegram.org", r"telegram\.org/bot (?P<secret> \d++:[\w-]++)"),
    _rule("://", r"""://[^\s/:'"]*+: (?P<secret> [^\s/'"]+) @"""),
    _rule("://", r"://(?P<secret> [\w-]{20,}+) (?::[\w-]*+)? @"),
    _rule(
        "sig=, signature=", r"[?&;] (?:x-[a-z]{1,8}-)? sig(?:nature)?= (?P<secret> [\w%+/=~-]++)"
    ),
    _rule(
        "authorization",
        r"""authorization \\?["']? \]? [ \t]*+ [:=] [ \t]*+ (?:f?\\?["'])?+
        (?:(?:bearer|basic|token|apikey|oauth|negotiate) [ \t]++)?+ (?P<secret> [^\s"'\\]++)""",
    ),
    _rule("bearer", r"bearer [ \t]++ (?P<secret> [\w.~+/=-]{16,}+)"),
    _rule("cookie:", r"""cookie: [ \t]*+ (?P<secret> [^\n"'\\]++)"""),
    _rule("sshpass", rf"\bsshpass [ \t]++ (?:-v[ \t]++)? -p [ \t]*+ {_VALUE}"),
    _rule("wandb.login", rf"""wandb\.login\( (?:key=)? (?=["']) {_VALUE}"""),
)

# Programs that take a secret in an option that means something else to others. Matched as written.
_OPTIONS = (
    _rule(
        "curl, lftp",
        rf"""\s (?:-[a-zA-Z]{{0,6}}[uU] | --(?:proxy-)?user) [ \t=]*+
        (?: (?=["']) | [^\s:,"']*+ [:,] ) {_VALUE}""",
    ),
    _rule("mysql, mariadb", rf"\s -p {_VALUE}"),
    _rule("docker login, podman login, registry login, remote login", rf"\s -p \s*+ {_VALUE}"),
    _rule("wandb login", rf"(?<!--host) (?<!wandb) (?<![\s>]) \s++ (?![-#]|\d?>) {_VALUE}"),
)
# One command, to its end. Continued lines and quoted separators are part of it.
_COMMAND = re.compile(r"""(?:[^\n;&|\\"']++|\\[\s\S]|"[^"\n]*+"|'[^'\n]*+'|["'])*+""")

_NAME_CUES = ["pass", "pwd", "secret", "token", "key", "auth", "credential"]
# A name from its cue on, and what parts it from its value.
_NAME = re.compile(
    rf"""(?P<name> (?:{"|".join(_NAME_CUES)}) [\w-]*+ )
    (?: (?P<sign> \\?["']? \]? [ \t]*+ (?: :[=-] | =(?!=) | :(?![?+]) ) [ \t]*+ )
      | (?P<gap> [ \t]++ (?:\\\n[ \t]*+)? | ["'],[ \t]*+ ) )?""",
    re.VERBOSE,
)
# Read from its end, with what marks it as a reference, a path, or set as csh and `aws` do it.
_NAME_BACKWARDS = re.compile(rf"[\w.-]*+(?:[$/]| {'setenv'[::-1]}| {'set'[::-1]})?")
_VALUE_AT = re.compile(_VALUE, re.VERBOSE).match
_REST = re.compile(r"(?P<secret>.+)", re.DOTALL)

# The next three judge `name=value`. Harmless are references and paths, a language model's tokens,
# names that say where a secret is, and values that are no text.
_HARMLESS = re.compile(
    r"""[$/] | (?:[^=]*[ _.-])? (?:
        (?:no|ask|use|max|min|num|n|per|eos|bos|pad|unk|sep|cls|mask|stop) [_-] (?:pass|token)\w*=
      | \w*(?:file|path|dir|name|url|stdin|type)= | (?:pass|token)=\d{1,7}$ | (?:old)?pwd=/
    ) | [^=]*=(?:[Tt]rue|[Ff]alse|None|null|[{\[])$""",
    re.VERBOSE,
)
_SECRET = re.compile(
    r"""[^=]*? (?: pass(?:word|wd|phrase|code) | secret(?![a-z]) | (?:pwd|token)\d*=
      | (?:api|access|secret|private|account|license|encryption|wandb) [_.-]? key
      | (?:^ | (?:db|sql|ftp|smtp|mail|user|admin|proxy|ssh) [_.-]?) pass= )""",
    re.VERBOSE,
)
# `--key=2` sorts and `--pass 2` encodes, so these names count only with a random-looking value.
_LIKELY = re.compile(
    r"""[^=]*? (?:key|token|auth|pass|credentials?) (?![a-z]) [^=]*+ =
    (?=[^\s,]{16}) (?![/~.]) (?!.*\.[a-z]{1,5}$) (?>.*?\d[a-zA-Z]) .*?\d[a-zA-Z]""",
    re.VERBOSE,
)
_REFERENCE = re.compile(r"\$[{(]|\$[A-Z_0-9]++(?![a-z])|\$[a-z_]+$|`|\{\w+\}?$|os\.(?:get)?env")

# Programs and their settings give a name its value in more ways than a shell does.
_STRING = r"""[fbru]{0,2}+ (?P<secret>
    "{3}(?:[^"]++|"(?!""))*+(?:"{3})? | '{3}(?:[^']++|'(?!''))*+(?:'{3})?
  | "(?:[^"\\\n]|\\.)*+"? | '[^'\n]*+'? )"""
_SECRET_NAME = r"""(?: pass(?:word|wd|phrase) | pwd | secret | (?:api|access|secret)[_.-]?key
  | token (?<![eb]os_token) (?<!pad_token) )"""
_IN_CODE = [
    _rule("pass, pwd, secret, key, token", _SECRET_NAME + rest)
    for rest in (
        rf"""(?: ["']?\]? (?:[ ]*+:[ ]*+[\w\[\]|. ]{{1,40}}+(?==))?
                \s{{0,40}}+ (?:=>?|<<?-|:) [\s(]{{0,40}}+
          | ["'], [^\n()]{{0,80}}? default= | ["'], \s{{0,40}}+ (?=["'][^"'\n]{{1,200}}+["']\))
        ) {_STRING}""",
        # YAML's value on the next line, and XML.
        r"""(?: :[ ]*+(?:[|>][-+]?)?\r?\n[ ]*+ (?![^\n]{0,200}:\s) | > )
        (?P<secret> [^\s<"'][^\n<]*+ )""",
    )
] + [_rule("auth", rf"""auth (?:[ ]?=[ ]?)? \( [^\n(),]{{1,80}}+ , \s{{0,40}}+ {_STRING}""")]

_CUES = [*(cue for cues, _ in (*_SHAPES, *_OPTIONS) for cue in cues), *_NAME_CUES]
# On a few words, one search for all the cues is several times quicker than a search for each.
_ANY_CUE = re.compile("|".join(map(re.escape, _CUES)))
FEW_WORDS_CHARS = 300


def scrub(text: str) -> str:
    """`text` with each secret replaced by REDACTED. Scrubbing it again changes nothing."""
    if len(text) <= FEW_WORDS_CHARS and not _ANY_CUE.search(_lowered(text)):
        return text
    for _ in range(MAX_PASSES):
        scrubbed = _redact(text, sorted(_secrets(text)))
        if scrubbed == text:
            return text
        text = scrubbed
    return REDACTED


def scrub_code(text: str) -> str:
    """The same for a program or its settings."""
    matches = _shaped(text, _lowered(text), _IN_CODE)
    spans = sorted(_unquoted(match) for match in matches)
    return scrub(_redact(text, [(start, end) for start, end in spans if start < end]))


def _unquoted(match: re.Match[str]) -> Span:
    value, (start, end) = match["secret"], match.span("secret")
    return end - len(value.lstrip("\"'")), start + len(value.rstrip("\"'\r"))


def _lowered(text: str) -> str:
    return text.encode("ascii", "replace").lower().decode()  # str.lower() may shift offsets


def _secrets(text: str) -> Iterator[Span]:
    lowered = _lowered(text)
    for finder in (_shaped, _in_options, _named):
        for match in finder(text, lowered):
            start, end = _bare(text, match)
            if start < end and not _REFERENCE.match(text[start:end]):
                yield start, end


def _shaped(_: str, lowered: str, rules: Sequence[Rule] = _SHAPES) -> Iterator[re.Match[str]]:
    for cues, pattern in rules:
        if any(map(lowered.__contains__, cues)):
            yield from pattern.finditer(lowered)


def _in_options(text: str, lowered: str) -> Iterator[re.Match[str]]:
    for programs, pattern in _OPTIONS:
        for program in programs:
            end = 0
            while (start := lowered.find(program, end)) >= 0:
                end = _end_of(_COMMAND, text, start)
                yield from pattern.finditer(text, start, end)


def _named(text: str, lowered: str) -> Iterator[re.Match[str]]:
    """The values of variables, flags and keys whose names give them away."""
    if not any(map(lowered.__contains__, _NAME_CUES)):
        return
    position = 0
    for _ in range(MAX_NAMES):
        if not (match := _NAME.search(lowered, position)):
            return
        position = match.end()
        if _names_a_secret(text, match) and (value := _VALUE_AT(text, position)):
            position = value.end()
            yield value
    if match := _NAME.search(lowered, position):
        yield from _REST.finditer(text, match.start())


def _names_a_secret(text: str, match: re.Match[str]) -> bool:
    glimpse = _VALUE_AT(text, match.end(), match.end() + JUDGED_CHARS)
    if not glimpse or match.lastgroup == "name":
        return False
    backwards = match.string[max(0, match.end("name") - JUDGED_CHARS) : match.end("name")][::-1]
    name = backwards[: _end_of(_NAME_BACKWARDS, backwards, 0)][::-1]
    value = text[slice(*_bare(text, glimpse))]
    if match["gap"] and (value.startswith("-") or not name.startswith(("-", "set ", "setenv "))):
        return False
    pair = f"{name}={value}"
    if not (_SECRET.match(pair) or _LIKELY.match(pair)):
        return False
    return not (_HARMLESS.match(pair) or _REFERENCE.match(value))


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _bare(text: str, match: re.Match[str]) -> Span:
    """Where the secret is, without its quotes or the brackets that close after it."""
    start, end = match.span("secret")
    for quote in ('\\"', '"', "'"):
        if text.startswith(quote, start, end):
            inside = start + len(quote)
            if text.endswith(quote, inside, end):
                return inside, end - len(quote)
            if text.find(quote, inside, end) < 0:  # else it goes on after its quotes, as in "a"b
                return inside, end
    return start, start + len(text[start:end].rstrip(",)]}\n"))


def _redact(text: str, spans: list[Span]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in spans:
        if start >= position:
            pieces += text[position:start], REDACTED
        position = max(position, end)
    return "".join(pieces) + text[position:]
