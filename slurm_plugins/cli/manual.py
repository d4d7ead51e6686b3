"""`sfit manual`: the man page, made from the command line itself."""

import sys
from collections.abc import Iterator

from slurm_plugins import __version__
from slurm_plugins.cli import outline
from slurm_plugins.cli.outline import Command, Parameter

DESCRIPTION = """\
slurmfit predicts a batch job's peak memory as it is submitted, and cuts its request to a safe size.
A job that it cut too far is rerun at its own request, under the same id.
It also stages data to node-local storage, and saves the results back before the job ends.

To keep a job as you wrote it, put the line "#SFIT off" in its script.
Every command takes --help."""
LISTS = {
    "ENVIRONMENT": {
        "SFIT": "With the value off, jobs submitted from this environment are left alone.",
        "SFIT_CONFIG, SFIT_STATE": "The same as --config and --state.",
        "SLURM_CONF": "Slurm's configuration, as for its own commands.",
        "CC": "The compiler with which sfit install builds the SPANK plugin.",
    },
    "EXIT STATUS": {
        "0": "Success. sfit stage run and sfit sandbox run exit as their command did.",
        "1": "sfit doctor found a problem, a dry run an obstacle, or an uninstall is unfinished.",
        "2": "A mistake or an obstacle, which one line on stderr names.",
        "74": "Staged output could not be saved. The local copy is kept.",
    },
    "FILES": {
        "/etc/slurmfit/slurmfit.toml": "The configuration. It explains each key.",
        "/etc/slurmfit/installed.json": "What sfit install did on this host.",
        "/var/lib/slurmfit": "History, models and decisions, on the controller.",
        "/var/spool/slurmfit": "A compute node's notes of its jobs.",
    },
}


def command() -> None:
    """Print the man page. To read it: sfit manual | man -l -"""
    sys.stdout.write(as_roff(outline.of_sfit()))


def as_roff(sfit: Command) -> str:
    lines = [
        f'.TH SFIT 1 "" "slurmfit {__version__}" "slurmfit"',
        *(".nh", ".ad l", ".SH NAME", rf"sfit \- {_text(sfit.summary)}"),
        *(".SH SYNOPSIS", _usage(sfit), ".SH DESCRIPTION", _text(DESCRIPTION)),
        *(".SH OPTIONS", "These come before the command.", *_parameters(sfit), ".SH COMMANDS"),
    ]
    for one in sfit.walk():
        if not one.commands:
            lines += [f".SS {_text(one.name)}", _usage(one), ".PP", _text(one.about)]
            lines += _parameters(one)
    for title, entries in LISTS.items():
        lines.append(f".SH {title}")
        for term, meaning in entries.items():
            lines += [".TP", _bold(term), _text(meaning)]
    lines += [".SH SEE ALSO", ".BR sbatch (1),", ".BR sacct (1),", ".BR slurm.conf (5)"]
    return "\n".join(filter(None, lines)) + "\n"


def _usage(one: Command) -> str:
    words = ["[OPTIONS]"] * bool(one.options) + ["COMMAND"] * bool(one.commands)
    words += [f"[{each.value}]" if each.is_optional else each.value for each in one.arguments]
    return " ".join([_bold(one.name), *map(_text, words)])


def _parameters(one: Command) -> Iterator[str]:
    for parameter in (*one.arguments, *one.options):
        if parameter.about or parameter.flags:
            yield from (".TP", _term(parameter), _text(parameter.about))


def _term(parameter: Parameter) -> str:
    value = rf" \fI{_text(parameter.value)}\fR" if parameter.value else ""
    return f"{', '.join(map(_bold, parameter.flags))}{value}".strip()


def _bold(text: str) -> str:
    return rf"\fB{_text(text)}\fR"


def _text(text: str) -> str:
    """A line that starts with a dot or a quote would be a request to roff."""
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("`", ""), ("'", r"\(aq")):
        text = text.replace(plain, escaped)
    text = "".join(char if char.isascii() else rf"\[u{ord(char):04X}]" for char in text)
    lines = [line.strip() for line in text.splitlines()]
    return "\n".join(rf"\&{line}" if line[:1] == "." else line or ".PP" for line in lines)
