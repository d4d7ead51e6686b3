"""Makes frozen records quickly, where there are millions of them."""

from dataclasses import field, fields, make_dataclass
from typing import Any, TypeVar, cast

Record = TypeVar("Record")


def quick(record: type[Record]) -> type[Record]:
    """A stand-in for the constructor of a frozen dataclass with slots, four times as fast.

    It fills the same slots in an object that is not frozen, and then changes its class.
    """

    def freeze(draft: Any) -> None:
        draft.__class__ = record

    slots = [(one.name, one.type, field(default=one.default)) for one in fields(cast(Any, record))]
    methods = {"__post_init__": freeze}
    return make_dataclass("Draft", slots, namespace=methods, slots=True, kw_only=True)
