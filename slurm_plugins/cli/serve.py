"""`sfit serve`."""

import logging
import os
import signal

import typer

from slurm_plugins.config import load_config


def command(ctx: typer.Context) -> None:
    """Run the controller's service, in the foreground, as SlurmUser."""
    from slurm_plugins.controller.service import Service

    # The journal stamps each line itself.
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=f"{stamp}%(levelname)s %(message)s")
    logging.raiseExceptions = False  # a full disk takes the log too
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    Service(ctx.obj.state_dir, lambda: load_config(ctx.obj.config_path)).run()
