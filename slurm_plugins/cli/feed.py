"""`sfit feed`. It is the only code that imports the feed, and only once a command runs."""

import json
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from slurm_plugins.cli.options import Json
from slurm_plugins.cli.progress import progress_bar
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable

app = typer.Typer(help="Sample and shrink training data where it is stored.", rich_markup_mode=None)


@app.command()
def pack(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="An .npz, a folder of .npy, or a saved PyG Data."),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Make a folder that can be served, from arrays named x, y, edge_index and so on."""
    from staging import feed

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    with progress_bar("Packing") as progress:
        packed = feed.pack(source, folder, progress=progress)
    if as_json:
        print(json.dumps(packed))
        return
    graph = "no graph" if packed["edges"] is None else f"{packed['edges']:,} edges"
    print(f"Packed {packed['rows']:,} rows and {graph} into {folder}.")
    for kind in ("row_arrays", "edge_arrays", "subsets"):
        if packed[kind]:
            print(f"  {kind.replace('_', ' ')}: {', '.join(packed[kind])}")
    for name, reason in packed["left_out"].items():
        print(f"  left out: {printable(name)}, which {reason}")


@app.command()
def serve(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `sfit feed pack` made.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any that is free.")
    ] = "127.0.0.1:6841",
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Made if it is missing. By default $SFIT_FEED_TOKEN_FILE, "
            "or else ~/.config/slurmfit/feed.token.",
        ),
    ] = None,
    max_batch_mb: Annotated[
        int, typer.Option(min=1, metavar="MB", help="A larger batch is refused.")
    ] = 1024,
    max_connections: Annotated[
        int, typer.Option(min=1, metavar="N", help="Each worker of each loader takes one.")
    ] = 128,
    as_json: Json = False,
) -> None:
    """Serve mini-batches of DIR to those who hold the token. Prints a line when ready."""
    from staging.feed.errors import require_extra

    require_extra()
    from staging.feed.link import parse_address
    from staging.feed.server import Server
    from staging.feed.store import Store
    from staging.feed.tokens import make_token, read_token, token_path

    if (address := parse_address(listen)) is None:
        raise SfitError(
            f"--listen {listen}: give a host and a port, as 10.0.0.5:6841 or [::1]:6841"
        )
    store, path = Store(folder), token_path(token_file)
    make_token(path)
    limits = {"max_batch_mb": max_batch_mb, "max_connections": max_connections}
    server = Server(store, read_token(path), address, **limits)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # a full disk takes the log too
    if as_json:
        print(json.dumps({"address": server.address, "token_file": str(path)}), flush=True)
    else:
        print(f"Serving {folder} on {server.address}, with the token in {path}.", flush=True)
    server.run()  # It writes nothing, so SIGTERM keeps its default, which needs no thread to wake.
