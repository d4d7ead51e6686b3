"""Delete old jobs and scripts from the history.

keep_jobs_days and keep_scripts_days in slurmfit.toml say how old.
"""

import time
from dataclasses import asdict

from slurm_plugins.cli.options import CommandLine


def run(args: CommandLine) -> None:
    from slurm_plugins.upkeep import outcomes
    from slurm_plugins.upkeep.prune import prune
    from slurm_plugins.upkeep.state_folder import with_history

    removed = prune(with_history(args.state_dir), args.config, int(time.time()))
    args.show(asdict(removed), f"{outcomes.of_pruning(removed).capitalize()}.")
