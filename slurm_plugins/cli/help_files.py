"""The man page and the completion scripts, made from the parsers.

The scripts hold every command and option, so that pressing Tab starts no Python.
"""

import shlex
from argparse import Action
from collections.abc import Iterator

from slurm_plugins import __version__
from slurm_plugins.cli import main
from slurm_plugins.cli.options import ROLES
from slurm_plugins.cli.parser import Parser

DESCRIPTION = """\
slurmfit predicts a batch job's peak memory when it is submitted, and has Slurm book only about
that much. This is called a cut. A job that needs more grows in place, up to what it asked for.
Where jobs cannot grow, only those that may be rerun are cut. One that runs out of memory is then
requeued with its own request, under the same id. This is called a rescue.

slurmfit can also stage files: it copies them to the node's own storage, and saves the results back
before the job ends.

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
        "1": "doctor or a dry run found a problem, upkeep failed, or uninstall has not finished.",
        "2": "An error. One line on stderr says what it is.",
        "74": "Staged output could not be saved. The local copy is kept.",
    },
    "FILES": {
        "/etc/slurmfit/slurmfit.toml": "The configuration. It explains each key.",
        "/etc/slurmfit/installed.json": "What sfit install did on this host.",
        "/var/lib/slurmfit": "History, models and decisions, on the controller.",
        "/var/spool/slurmfit": "What a compute node records about its jobs.",
    },
}
# Sets `offered` to what may follow the words in "$@", or leaves it empty where a path may.
# It is the same in bash and zsh.
OFFERS = """\
_sfit_offer() {{
    local at=sfit word last= typed=$1
    shift
    for word in "$@"; do
        case "$at $word" in
        {commands}) at="$at $word" ;;
        *" --") return ;;
        esac
        last=$word
    done
    case "$at $last" in
{values}
    esac
    case "$at/$typed" in
{words}
    esac
}}
"""
BASH = """
_sfit() {
    local offered= typed=${COMP_WORDS[COMP_CWORD]}
    _sfit_offer "$typed" "${COMP_WORDS[@]:1:COMP_CWORD-1}"
    mapfile -t COMPREPLY < <(compgen -W "$offered" -- "$typed")
}
complete -o default -F _sfit sfit
"""
ZSH = """
local offered=
_sfit_offer "$PREFIX" "${(@)words[2,CURRENT-1]}"
if [[ -n $offered ]]; then compadd -- ${=offered}; else _files; fi
"""
FISH = """\
function __sfit_at
    set -l at sfit
    for word in (commandline -opc)[2..]
        test "$word" = --; and return 1
        contains -- "$at $word" {commands}; and set at "$at $word"
    end
    test "$at" = "$argv"
end
"""


def walk(command: Parser) -> Iterator[Parser]:
    yield command
    for name, load in command.commands.items():
        yield from walk(load(name))


def _options(command: Parser) -> list[Action]:
    return [one for one in command._actions if one.option_strings and one.dest != "help"]


def _arguments(command: Parser) -> list[Action]:
    return [one for one in command._actions if not one.option_strings]


def _choices(*actions: Action) -> str:
    lists = (ROLES if one.dest == "roles" else one.choices or () for one in actions)
    return " ".join(choice for choices in lists for choice in choices)


def _about(action: Action) -> str:
    return (action.help or "") % vars(action)


def man_page() -> str:
    sfit = main.parser()
    lines = [
        f'.TH SFIT 1 "" "slurmfit {__version__}" "slurmfit"',
        *(".nh", ".ad l", ".SH NAME", rf"sfit \- {_roff(sfit.summary.rstrip('.'))}"),
        *(".SH SYNOPSIS", _usage(sfit), ".SH DESCRIPTION", _roff(DESCRIPTION)),
        *(".SH OPTIONS", "These come before the command.", *_parameters(sfit)),
    ]
    for title, names in sfit.groups.items():
        lines.append(f".SH {title.upper()}")
        for one in (one for name in names for one in walk(sfit.commands[name](name))):
            if not one.commands:
                lines += [f".SS {_roff(one.prog)}", _usage(one), ".PP", _roff(one.about)]
                lines += _parameters(one)
    for title, entries in LISTS.items():
        lines.append(f".SH {title}")
        for term, meaning in entries.items():
            lines += [".TP", _bold(term), _roff(meaning)]
    lines += [".SH SEE ALSO", ".BR sbatch (1),", ".BR sacct (1),", ".BR slurm.conf (5)"]
    return "\n".join(filter(None, lines)) + "\n"


def _usage(command: Parser) -> str:
    return f"{_bold(command.prog)} {_roff(command.synopsis)}"


def _parameters(command: Parser) -> Iterator[str]:
    for one in (*_arguments(command), *_options(command)):
        value = str(one.metavar or "|".join(one.choices or ()))
        term = ", ".join(map(_bold, one.option_strings))
        term += rf" \fI{_roff(value)}\fR" if value else ""
        yield from (".TP", term.strip(), _roff(_about(one)))


def _bold(text: str) -> str:
    return rf"\fB{_roff(text)}\fR"


def _roff(text: str) -> str:
    """A line that starts with a dot or a quote would be a request to roff."""
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("`", ""), ("'", r"\(aq")):
        text = text.replace(plain, escaped)
    text = "".join(char if char.isascii() else rf"\[u{ord(char):04X}]" for char in text)
    lines = text.splitlines()  # roff keeps an indented line on a line of its own
    return "\n".join(rf"\&{line}" if line[:1] == "." else line or ".PP" for line in lines)


def for_bash() -> str:
    return _offers() + BASH


def for_zsh() -> str:
    return f"#compdef sfit\n{_offers()}{ZSH}"


def for_fish() -> str:
    commands = list(walk(main.parser()))
    lines = [FISH.format(commands=shlex.join(one.prog for one in commands))]
    for one in commands:
        offers = [
            ["-f", "-a", name, "-d", load(name).summary] for name, load in one.commands.items()
        ]
        if choices := _choices(*_arguments(one)):
            offers.append(["-f", "-a", choices])
        for option in _options(one):
            value = ["-x", "-a", _choices(option)] if option.choices else ["-r"]
            details = [*(value if option.nargs != 0 else []), "-d", _about(option)]
            offers += [["-l", flag.lstrip("-"), *details] for flag in option.option_strings]
        start = ["complete", "-c", "sfit", "-n", f"__sfit_at {one.prog}"]
        lines += [shlex.join([*start, *offer]) for offer in offers]
    return "\n".join(lines) + "\n"


def _offers() -> str:
    commands, values, words = list(walk(main.parser())), [], []
    for one in commands:
        for option in (option for option in _options(one) if option.nargs != 0):
            after = " | ".join(f'"{one.prog} {flag}"' for flag in option.option_strings)
            values.append(f'    {after}) offered="{_choices(option)}"; return ;;')
        flags = [flag for option in _options(one) for flag in option.option_strings]
        words.append(f'    "{one.prog}"/-*) offered="{" ".join([*flags, "--help"])}" ;;')
        if plain := " ".join(one.commands) or _choices(*_arguments(one)):
            words.append(f'    "{one.prog}"/*) offered="{plain}" ;;')
    names = " | ".join(f'"{one.prog}"' for one in commands)
    return OFFERS.format(commands=names, values="\n".join(values), words="\n".join(words))
