"""`sfit serve`."""

import typer

from slurm_plugins.config import load_config


def command(ctx: typer.Context) -> None:
    """Run the controller's service, in the foreground, as SlurmUser."""
    from slurm_plugins import logs
    from slurm_plugins.controller.service import Service

    logs.to_stderr()
    Service(ctx.obj.state_dir, lambda: load_config(ctx.obj.config_path)).run()
