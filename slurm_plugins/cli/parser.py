"""argparse, with one-line errors and with commands that are loaded only when they are named."""

import argparse
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.errors import SfitError

Run = Callable[[CommandLine], int | None]


class Parser(argparse.ArgumentParser):
    """The options of one command, and either the function that it runs or its subcommands."""

    def __init__(self, prog: str, about: str | None) -> None:
        summary, _, rest = (about or "").partition("\n")  # inspect.cleandoc takes 7 ms to import
        self.about = f"{summary}\n{textwrap.dedent(rest)}".strip()
        super().__init__(
            prog,
            description=self.about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self.add_argument("-h", "--help", action="help", help="Show this help.")
        self.commands: dict[str, Callable[[str], Parser]] = {}
        self.groups: Mapping[str, Sequence[str]] = {}
        self.passes_unknown_options = False

    @property
    def summary(self) -> str:
        return self.about.partition("\n")[0]

    def runs(self, run: Run, *, json: bool = True) -> None:
        self.set_defaults(run=run)
        if json:
            self.switch("--json", "Print JSON instead of text.")

    def command(self, name: str, run: Run, *, json: bool = True) -> "Parser":
        """Adds a subcommand, whose help is the docstring of `run`."""
        command = Parser(f"{self.prog} {name}", run.__doc__)
        command.runs(run, json=json)
        self.commands[name] = lambda _: command
        return command

    def option(self, name: str, metavar: str | None, about: str, **details: Any) -> None:
        """Adds an option that takes a value, or a positional argument if `name` has no dashes."""
        if details.get("default"):
            about += " [default: %(default)s]"
        self.add_argument(name, metavar=metavar, help=about, **details)

    def switch(self, flag: str, about: str) -> None:
        self.add_argument(flag, action="store_true", help=about)

    def pass_on(self, metavar: str, about: str) -> None:
        """Gathers the other arguments, and all that follows `--`, in `passed_on`."""
        self.option("passed_on", metavar, about, nargs="*", default=[])

    def parse(self, words: list[str], args: CommandLine) -> None:
        if self.commands:
            self._parse_command(words, args)
        elif self.get_default("passed_on") is not None:
            self._parse_passing_on(words, args)
        elif any(action.nargs == "*" for action in self._actions):
            self.parse_intermixed_args(words, args)
        else:
            self.parse_args(words, args)

    def _parse_command(self, words: list[str], args: CommandLine) -> None:
        self.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
        self.parse_args(words, args)
        if not (words := args.words[args.words[:1] == ["--"] :]):
            self.error("name a command")
        name, *rest = words
        if name not in self.commands:
            from difflib import get_close_matches

            near = get_close_matches(name, self.commands, n=1)
            self.error(f"there is no command {name!r}" + (f" (try {near[0]})" if near else ""))
        args.names.append(name)
        self.commands[name](name).parse(rest, args)

    def _parse_passing_on(self, words: list[str], args: CommandLine) -> None:
        """argparse would drop a second `--`, and put unknown options out of order."""
        end = words.index("--") if "--" in words else len(words)
        if self.passes_unknown_options:
            ours = self._option_string_actions.keys() - {"-h"}  # which a script may take
            self.parse_args([word for word in words[:end] if word in ours], args)
            args.passed_on = [word for word in words[:end] if word not in ours]
        else:
            self.parse_intermixed_args(words[:end], args)
        args.passed_on = args.passed_on + words[end + 1 :]

    def error(self, message: str) -> NoReturn:
        raise SfitError(f"{message}; see {self.prog} --help")

    @property
    def synopsis(self) -> str:
        """What may follow the command's name."""
        words = ["[OPTIONS]"]
        for action in self._actions:
            name = str(action.metavar or "|".join(action.choices or ()))
            if action.option_strings:
                words += [f"{action.option_strings[0]} {name}"] * action.required
            elif name:
                words.append(f"[{name}]" if action.nargs == "?" else name)
        return " ".join(words + ["COMMAND"] * bool(self.commands))

    def format_help(self) -> str:
        self.usage = f"{self.prog} {self.synopsis}"
        lines = [super().format_help().rstrip()]
        width = max(map(len, self.commands), default=0)
        for title, names in (self.groups or {"commands": list(self.commands)}).items():
            lines += [f"\n{title}:"] * bool(names)
            lines += [f"  {name:{width}}  {self.commands[name](name).summary}" for name in names]
        return "\n".join(lines) + "\n"


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def size_mb(text: str) -> int:
    from staging.plan import megabytes

    if (size := megabytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 20G")
    return size
