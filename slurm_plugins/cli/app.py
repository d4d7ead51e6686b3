"""Finds the command, and runs it."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from predictor import PredictorError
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
    "stage": "stage",
    "feed": "feed",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def sfit(
    ctx: typer.Context,
    state: Annotated[
        Path | None,
        typer.Option(envvar="SFIT_STATE", metavar="DIR", help="Where history and models are kept."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(envvar="SFIT_CONFIG", metavar="FILE", help="slurmfit.toml.")
    ] = None,
) -> None:
    """Right-size the memory requests of Slurm jobs."""
    ctx.obj = Globals(config, state)


def _register_commands() -> None:
    for name, module_name in COMMANDS.items():
        module = import_module(f"slurm_plugins.cli.{module_name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)


def run(arguments: list[str]) -> int:
    _register_commands()
    try:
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
