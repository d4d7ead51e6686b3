"""`sfit sandbox`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.files import Enforcement

app = typer.Typer(
    help="A throw-away real Slurm cluster, to try slurmfit on.", rich_markup_mode=None
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that holds the cluster.")]


@app.command()
def up(
    folder: Folder,
    stock: Annotated[bool, typer.Option("--stock", help="Leave slurmfit out.")] = False,
    over_memory_kill: Annotated[
        bool,
        typer.Option(
            "--over-memory-kill", help="Have Slurm kill a job at its booking, so none can grow."
        ),
    ] = False,
) -> None:
    """Start munge, MariaDB, slurmdbd, slurmctld, two nodes and slurmfit, all under DIR."""
    enforcement = Enforcement.OVER_MEMORY_KILL if over_memory_kill else Enforcement.NONE
    Sandbox(folder).up(stock=stock, enforcement=enforcement)
    print(f"Up. Try: sfit sandbox run {folder} -- sinfo")


@app.command()
def down(folder: Folder) -> None:
    """Stop all that runs in the cluster. Its files stay, and `up` resumes from them."""
    print("Down." if Sandbox(folder).down() else f"Nothing is up in {folder}.")


@app.command()
def run(
    folder: Folder,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD")],
    admin: Annotated[
        bool, typer.Option("--admin", help="As the admin, not the test user.")
    ] = False,
) -> None:
    """Run CMD in the cluster, in DIR/home, with sfit on the PATH."""
    sandbox = Sandbox(folder)
    argv = sandbox.command(*command, user=sandbox.admin if admin else sandbox.user)
    os.execvp(argv[0], argv)
