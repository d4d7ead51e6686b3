"""Finds the command, and runs it."""

import os
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from predictor import PredictorError
from slurm_plugins import __version__
from slurm_plugins.cli.main import WITHOUT_TYPER
from slurm_plugins.cli.options import Globals
from slurm_plugins.errors import SfitError

# Each module has a function `command`, or a Typer `app` if it has commands of its own.
# `CONTEXT`, if there is one, holds its context settings.
COMMANDS: dict[str, str] = {
    "sandbox": "sandbox",
    "serve": "serve",
    "sweep": "sweep",
    "sync": "sync",
    "predict": "predict",
    "explain": "explain",
    "override": "override",
    "mode": "mode",
    "status": "status",
    "stopped": "stopped",
    "report": "report",
    "replay": "replay",
    "import": "import_",
    "history": "history",
    "train": "train",
    "model": "model",
    "upkeep": "upkeep",
    "prune": "prune",
    "forget": "forget",
    "backup": "backup",
    "restore": "restore",
    "feed": "feed",
    "completion": "completion",
    "manual": "manual",
}
PASS_ALL_ON = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "help_option_names": [],
    "ignore_unknown_options": True,
}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"slurmfit {__version__}")
        raise typer.Exit


def sfit(
    ctx: typer.Context,
    state: Annotated[
        Path | None,
        typer.Option(envvar="SFIT_STATE", metavar="DIR", help="Where history and models are kept."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(envvar="SFIT_CONFIG", metavar="FILE", help="slurmfit.toml.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the release.")
    ] = False,
) -> None:
    """Right-size the memory requests of Slurm jobs."""
    ctx.obj = Globals(config, state)
    if ctx.invoked_subcommand != "stage":  # whose environment is the user's program's
        # OpenMP's threads would spin while they wait for one another, on cores that others need.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _pass_on(ctx: typer.Context) -> int:
    module = import_module(f"slurm_plugins.cli.{ctx.info_name}")
    return int(module.run(ctx.args, ctx.obj.config_path))


def _app_with(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback()(sfit)
    for name in names:
        module = import_module(f"slurm_plugins.cli.{COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


@cache
def whole_app() -> typer.Typer:
    app = _app_with(COMMANDS)
    for name in WITHOUT_TYPER:
        about = import_module(f"slurm_plugins.cli.{name}").parser().description
        app.command(name, help=about, context_settings=PASS_ALL_ON)(_pass_on)
    return app


def run(arguments: list[str]) -> int:
    try:
        # To load every command would double the time that a short one takes.
        app = _app_with(arguments[:1]) if COMMANDS.keys() & arguments[:1] else whole_app()
        return app(args=arguments or ["--help"], prog_name="sfit", standalone_mode=False) or 0
    except PredictorError as error:
        raise SfitError(str(error)) from None
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        # Typer's usage errors have no public base class in all the versions that we accept.
        if not hasattr(error, "format_message"):
            raise
        raise SfitError(error.format_message()) from None
