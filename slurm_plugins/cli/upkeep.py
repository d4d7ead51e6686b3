"""Do the nightly work: sync, prune, train and back up."""

import signal
from dataclasses import asdict

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.exits import say


def run(args: CommandLine) -> int:
    from slurm_plugins.upkeep import nightly
    from slurm_plugins.upkeep.state_folder import Busy, config_file

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    steps = []
    try:
        for step in nightly.run(args.state_dir, args.config, config_file(args.config_path)):
            steps.append(step)
            if step.failed:
                say(f"{step.name} failed: {step.outcome}")
            elif not args.json:
                print(f"{step.name}: {step.outcome}", flush=True)
    except Busy as busy:  # another run is at work; say so, in case it is stuck
        say(str(busy))
    args.show([asdict(step) for step in steps], [])
    return int(any(step.failed for step in steps))
