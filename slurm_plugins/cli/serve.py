"""Run the service that sizes jobs as they are submitted.

Run it on the controller, as SlurmUser. It stays in the foreground.
"""

from slurm_plugins.cli.options import CommandLine


def run(args: CommandLine) -> None:
    from slurm_plugins import logs
    from slurm_plugins.config import load_config
    from slurm_plugins.controller.service import start_service

    logs.to_stderr()
    start_service(args.state_dir, lambda: load_config(args.config_path)).run()
