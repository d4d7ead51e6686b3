"""`sfit stage`. Compute nodes have the same command as `sfit-node stage`."""

import typer

CONTEXT = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "help_option_names": [],
    "ignore_unknown_options": True,
}


def command(ctx: typer.Context) -> int:
    """Run a command on node-local copies of its directories, and save its results back."""
    from slurm_plugins.node import stage_command

    return stage_command.run(ctx.args, ctx.obj.config_path)
