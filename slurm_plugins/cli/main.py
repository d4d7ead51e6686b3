"""The entry point: finds the command, and turns known errors into one line."""

import os
import signal
import sys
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
    "replay": "replay",
    "import": "import_",
    "history": "history",
    "train": "train",
    "model": "model",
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


def _fail(message: str) -> int:
    print(f"sfit: {' '.join(message.splitlines())}", file=sys.stderr)
    return 2


def main() -> int:
    _register_commands()
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="sfit", standalone_mode=False)
        sys.stdout.flush()
    except (SfitError, PredictorError) as error:
        return _fail(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except Exception as error:
        # Typer's usage errors have no public base class in all the versions that we accept.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message())
    return status or 0
