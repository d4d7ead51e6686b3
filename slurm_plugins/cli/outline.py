"""The command line as plain values, read from its parsers, for the man page and for completion."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, EnumType
from importlib import import_module
from typing import Any, get_args, get_type_hints

import typer

from slurm_plugins.cli.main import WITHOUT_TYPER
from slurm_plugins.setup.host import HostRole


@dataclass(frozen=True)
class Parameter:
    flags: tuple[str, ...]
    """An argument has none."""
    value: str
    """As `DIR`. A switch has none."""
    about: str
    choices: tuple[str, ...] = ()
    is_optional: bool = True


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    about: str
    parameters: tuple[Parameter, ...]
    commands: tuple["Command", ...]

    @property
    def name(self) -> str:
        return " ".join(self.words)

    @property
    def summary(self) -> str:
        return self.about.partition(". ")[0].partition("\n")[0].rstrip(".")

    @property
    def options(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.flags]

    @property
    def arguments(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if not parameter.flags]

    def walk(self) -> Iterator["Command"]:
        yield self
        for command in self.commands:
            yield from command.walk()


def of_sfit() -> Command:
    from slurm_plugins.cli.app import whole_app

    return _from_typer(("sfit",), typer.main.get_command(whole_app()))


def _from_typer(words: tuple[str, ...], command: Any) -> Command:
    if len(words) == 2 and words[1] in WITHOUT_TYPER:
        return _from_argparse(words, import_module(f"slurm_plugins.cli.{words[1]}").parser())
    below = getattr(command, "commands", {})
    hints = get_type_hints(command.callback) if command.callback else {}
    return Command(
        words,
        command.help or "",
        tuple(_parameter(one, hints.get(one.name)) for one in command.params if not one.hidden),
        tuple(_from_typer((*words, name), one) for name, one in below.items() if not one.hidden),
    )


def _parameter(parameter: Any, hint: Any) -> Parameter:
    is_option = parameter.param_type_name == "option"
    choices = tuple(_choices(hint))
    value = parameter.metavar or "|".join(choices) or parameter.name.upper()
    return Parameter(
        flags=(*parameter.opts, *parameter.secondary_opts) if is_option else (),
        value="" if is_option and parameter.is_flag else value,
        about=parameter.help or "",
        choices=choices,
        is_optional=not parameter.required,
    )


def _choices(hint: Any) -> list[str]:
    """From the annotation, since Typer's releases keep them in different places."""
    if isinstance(hint, EnumType):
        return [str(member.value) for member in list[Enum](hint)]
    return [hint] if isinstance(hint, str) else [c for one in get_args(hint) for c in _choices(one)]


def _from_argparse(words: tuple[str, ...], parser: argparse.ArgumentParser) -> Command:
    parameters, commands = [], []
    for action in parser._actions:
        if isinstance(action.choices, dict):
            commands += [
                _from_argparse((*words, name), one) for name, one in action.choices.items()
            ]
        elif action.dest != "help":
            about = (action.help or "") % vars(action)
            parameters.append(
                Parameter(
                    flags=tuple(action.option_strings),
                    value="" if action.nargs == 0 else str(action.metavar or action.dest.upper()),
                    about=about and f"{about[0].upper()}{about[1:]}.",
                    choices=tuple(HostRole if action.dest == "roles" else action.choices or ()),
                    is_optional=bool(action.option_strings) or action.nargs in ("?", "*"),
                )
            )
    return Command(words, parser.description or "", tuple(parameters), tuple(commands))
