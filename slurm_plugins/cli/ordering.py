"""Takes an admin's order to the store, for whoever may write to it, or else to the service."""

import os

from slurm_plugins import api
from slurm_plugins.cli.options import Globals


def is_on_the_controller(options: Globals) -> bool:
    return os.access(options.state_dir, os.W_OK)


def give(options: Globals, **order: object) -> api.Message:
    order["sudo_user"] = os.environ.get("SUDO_USER", "")[:64]
    if not is_on_the_controller(options):
        return api.ask(options.config.endpoint, {"order": order})

    from slurm_plugins.controller.hand import carry_out
    from slurm_plugins.controller.override_store import OverrideStore

    return carry_out(order, os.geteuid(), OverrideStore(options.state_dir), options.config.mode)
