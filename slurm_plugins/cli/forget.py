"""Delete all that is stored about one user.

That is their jobs, scripts and decisions. No sync or import brings them back.
"""

import time
from dataclasses import asdict

from slurm_plugins.cli.options import CommandLine, warn_if_unknown
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable


def define(parser: Parser) -> None:
    parser.option("user", "USER", "The user's name, as sacct prints it.")


def run(args: CommandLine) -> None:
    from slurm_plugins.upkeep import outcomes
    from slurm_plugins.upkeep.prune import forget
    from slurm_plugins.upkeep.state_folder import with_history

    if not (user := args.user).strip():
        raise SfitError("the user's name is empty")
    removed = forget(with_history(args.state_dir), user, int(time.time()))
    if any(asdict(removed).values()):
        lines = [
            f"Forgot {printable(user)}: {outcomes.of_pruning(removed)}.",
            "The next model is trained without them. Backups keep them until they are replaced.",
        ]
    else:
        warn_if_unknown(user)
        lines = [f"Nothing is stored about {printable(user)}. Their past jobs will never be added."]
    args.show(asdict(removed), lines)
