"""Takes an admin's order to the store, for whoever may write to it, or else to the service."""

import os
from contextlib import suppress

from slurm_plugins import api
from slurm_plugins.cli.options import Globals
from slurm_plugins.errors import SfitError

# A service that does not answer finds the order in the store, as soon as it runs again.
NUDGE_TIMEOUT_S = 2


def is_on_the_controller(options: Globals) -> bool:
    return os.access(options.state_dir, os.W_OK)


def give(options: Globals, **order: object) -> api.Message:
    order["sudo_user"] = os.environ.get("SUDO_USER", "")[:64]
    if not is_on_the_controller(options):
        return api.ask(options.config.endpoint, {"order": order})

    from slurm_plugins.controller.api_server import carry_out
    from slurm_plugins.store.overrides import OverrideStore

    answer = carry_out(order, os.geteuid(), OverrideStore(options.state_dir), options.config.mode)
    if order["action"] in ("add", "remove") or order.get("mode"):
        with suppress(SfitError):  # it rereads the store for any order, so the next job obeys ours
            api.ask(options.config.endpoint, {"order": {"action": "mode"}}, NUDGE_TIMEOUT_S)
    return answer
