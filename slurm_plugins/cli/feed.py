"""Serve mini-batches of training data from where it is stored.

The server samples and shrinks the data, so that less of it crosses the network.
"""

import logging
import signal
from pathlib import Path

from slurm_plugins.cli.options import CommandLine, progress_bar
from slurm_plugins.cli.parser import Parser, positive
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable

# No other part of slurmfit imports the feed, and this one only when a command runs.


def define(parser: Parser) -> None:
    add = parser.command("pack", pack).option
    add("source", "SOURCE", "An .npz file, a folder of .npy files, or a saved PyG Data.", type=Path)
    add("folder", "DIR", "A new or empty folder.", type=Path)

    add = parser.command("serve", serve).option
    add("folder", "DIR", "A folder that sfit feed pack made.", type=Path)
    add(
        "--listen",
        "HOST:PORT",
        "Where to listen. Port 0 is any free port.",
        default="127.0.0.1:6841",
    )
    about = (
        "The secret that clients need. It is made if it is missing. "
        "By default $SFIT_FEED_TOKEN_FILE, or else ~/.config/slurmfit/feed.token."
    )
    add("--token-file", "FILE", about, type=Path)
    add("--max-batch-mb", "MB", "Refuse a batch that is larger.", type=positive, default=1024)
    about = "Each worker of each data loader needs one connection."
    add("--max-connections", "N", about, type=positive, default=128)


def pack(args: CommandLine) -> None:
    """Convert a data set to a folder that can be served.

    Its arrays have PyG's names: x, y, edge_index and so on.
    """
    from staging import feed

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the unfinished folder is removed
    with progress_bar("Packing") as progress:
        packed = feed.pack(args.source, args.folder, progress=progress)
    graph = "no graph" if packed["edges"] is None else f"{packed['edges']:,} edges"
    lines = [f"Packed {packed['rows']:,} rows and {graph} into {args.folder}."]
    for kind in ("row_arrays", "edge_arrays", "subsets"):
        if packed[kind]:
            lines.append(f"  {kind.replace('_', ' ')}: {', '.join(packed[kind])}")
    for name, reason in packed["left_out"].items():
        lines.append(f"  left out: {printable(name)}, which {reason}")
    args.show(packed, lines)


def serve(args: CommandLine) -> None:
    """Serve mini-batches of DIR to clients that have the token.

    It prints a line when it is ready.
    """
    from staging.feed.errors import require_extra

    require_extra()
    from staging.feed.link import parse_address
    from staging.feed.server import Server
    from staging.feed.store import Store
    from staging.feed.tokens import make_token, read_token, token_path

    if (address := parse_address(args.listen)) is None:
        raise SfitError(
            f"--listen {args.listen}: give a host and a port, as 10.0.0.5:6841 or [::1]:6841"
        )
    store, path = Store(args.folder), token_path(args.token_file)
    make_token(path)
    limits = {"max_batch_mb": args.max_batch_mb, "max_connections": args.max_connections}
    server = Server(store, read_token(path), address, **limits)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # keep serving if the log's disk is full
    ready = f"Serving {args.folder} on {server.address}, with the token in {path}."
    args.show({"address": server.address, "token_file": str(path)}, ready)
    server.run()  # It writes nothing, so SIGTERM keeps its default, which needs no thread to wake.
