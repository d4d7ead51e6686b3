"""The requests of `sfit override` and `sfit mode`, whether they come by the API or directly."""

import time
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from slurm_plugins.api import Message
from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.overrides import Override
from slurm_plugins.slurm.site import Site, user_name
from slurm_plugins.store.overrides import OverrideStore


class AdminRequest(BaseModel):
    """A change to the overrides or the mode, or a question about them."""

    action: Literal["add", "remove", "list", "log", "mode"]
    override: dict[str, object] = {}
    id: int = Field(default=0, ge=0, lt=2**62)
    mode: Mode | Literal["default"] | None = None
    reason: str = Field(default="", max_length=1024)
    most: int = Field(default=100, ge=1, le=10**9)
    sudo_user: str = Field(default="", max_length=64)
    """Not checked: only an admin can send it."""


def carry_out(message: object, uid: int, store: OverrideStore, default: Mode) -> Message:
    """`default` is the configuration's mode."""
    try:
        order = AdminRequest.model_validate(message)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise SfitError(f"{(mistake['loc'] or ['order'])[0]}: {mistake['msg'].lower()}") from None
    author, now = user_name(uid), int(time.time())
    if order.sudo_user:
        author = f"{order.sudo_user} as {author}"
    match order.action:
        case "add":
            return store.add(Override.checked(order.override), author, now).as_json()
        case "remove":
            store.remove(order.id, author, order.reason, now)
            return {"removed": order.id}
        case "list":
            return {"overrides": [override.as_json() for override in store.in_force(now)]}
        case "log":
            return {"log": store.audit(order.most)}
    if order.mode:
        store.set_mode(
            order.mode if isinstance(order.mode, Mode) else None, author, order.reason, now
        )
    return {"mode": mode_in_force(store.mode(), default), "configured": default}


def unknown_names(site: Site, names: Mapping[str, object]) -> list[str]:
    """Those of `partition`, `account` and `qos` whose name in `names` the cluster does not have."""
    known = {
        "partition": set(site.partitions),
        "account": {account for account, _ in site.limits.by_association},
        "qos": set(site.limits.by_qos),
    }
    return [kind for kind, name in names.items() if known.get(kind) and name not in known[kind]]


def mode_in_force(by_hand: Mode | None, configured: Mode) -> Mode:
    """`off` wins, wherever it is written."""
    return configured if configured is Mode.OFF else by_hand or configured
