"""`sfit completion`: scripts that hold every command and option, so that Tab starts no Python."""

import shlex
import sys
from enum import StrEnum
from typing import Annotated

import typer

from slurm_plugins.cli import outline
from slurm_plugins.cli.outline import Command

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


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def command(shell: Annotated[Shell, typer.Argument(help="The shell to complete in.")]) -> None:
    """Print a shell's completion script. sfit install puts each where its shell finds it."""
    write = {Shell.BASH: for_bash, Shell.ZSH: for_zsh, Shell.FISH: for_fish}[shell]
    sys.stdout.write(write(outline.of_sfit()))


def for_bash(sfit: Command) -> str:
    return _offers(sfit) + BASH


def for_zsh(sfit: Command) -> str:
    return f"#compdef sfit\n{_offers(sfit)}{ZSH}"


def for_fish(sfit: Command) -> str:
    lines = [FISH.format(commands=shlex.join(one.name for one in sfit.walk()))]
    for one in sfit.walk():
        offers = [["-f", "-a", below.words[-1], "-d", below.summary] for below in one.commands]
        offers += [["-f", "-a", " ".join(each.choices)] for each in one.arguments if each.choices]
        for option in one.options:
            value = ["-x", "-a", " ".join(option.choices)] if option.choices else ["-r"]
            for flag in option.flags:
                name = ["-l" if flag.startswith("--") else "-s", flag.lstrip("-")]
                offers.append([*name, *(value if option.value else []), "-d", option.about])
        start = ["complete", "-c", "sfit", "-n", f"__sfit_at {one.name}"]
        lines += [shlex.join([*start, *offer]) for offer in offers]
    return "\n".join(lines) + "\n"


def _offers(sfit: Command) -> str:
    values, words = [], []
    for one in sfit.walk():
        for option in (option for option in one.options if option.value):
            after = " | ".join(f'"{one.name} {flag}"' for flag in option.flags)
            values.append(f'    {after}) offered="{" ".join(option.choices)}"; return ;;')
        flags = [flag for option in one.options for flag in option.flags]
        words.append(f'    "{one.name}"/-*) offered="{" ".join([*flags, "--help"])}" ;;')
        plain = [below.words[-1] for below in one.commands]
        if plain := plain + [choice for each in one.arguments for choice in each.choices]:
            words.append(f'    "{one.name}"/*) offered="{" ".join(plain)}" ;;')
    commands = " | ".join(f'"{one.name}"' for one in sfit.walk())
    return OFFERS.format(commands=commands, values="\n".join(values), words="\n".join(words))
