"""What a script's own text shows: its commands, its opt-out, and whether it can hide a failure."""

import re

OPT_OUT = re.compile(r"^[ \t]*#[ \t]*SFIT[ \t=]+off\b", re.IGNORECASE | re.MULTILINE)
COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
SRUN = re.compile(r"(?<![\w.-])srun(?![\w.-])")
# stderr to a file, or into a pipe that is not tee's, or elsewhere by srun's own options.
REDIRECTS = re.compile(
    r"2>(?!&1)|&>|>&[^12]|>[^&].*2>&1|(2>&1 *\||\|&)(?! *tee\b)"
    r"|\bsrun\b.*\s(-[eo]|--(error|output))"
)
STOPS_AT_ERRORS = re.compile(r"^(#!.*\s|\s*set\s+)-\w*e|\bset\s+-o\s+errexit", re.MULTILINE)
LOSES_STATUS = re.compile(r"\||&\s*$|^\s*(if|while|until|exec|!)\s", re.MULTILINE)


def commands_in(script: str, arguments: str) -> str:
    return f"{COMMENT_LINE.sub('', script)}\n{arguments}"


def unseen_commands(script: str, discards_errors: bool) -> list[str]:
    """The lines whose errors do not reach the job's own output."""
    return [line for line in _lines(script) if discards_errors or REDIRECTS.search(line)]


def may_hide_failure(script: str, commands: list[str]) -> bool:
    """Whether the script could exit 0 although one of these lines of it had failed."""
    if any(map(LOSES_STATUS.search, commands)):
        return True
    ends_with_them = commands == _lines(script)[-1:] and ";" not in "".join(commands)
    return bool(commands) and not (ends_with_them or STOPS_AT_ERRORS.search(script))


def _lines(script: str) -> list[str]:
    commands = COMMENT_LINE.sub("", script).replace("\\\n", " ").partition("\nexit\n")[0]
    return [line for line in commands.splitlines() if line.strip()]
