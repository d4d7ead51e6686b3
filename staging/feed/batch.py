"""What a training loop gets."""

from collections.abc import Iterator
from typing import Any

import torch


class Batch:
    """A mini-batch, with the attributes that one from PyG's `NeighborLoader` has.

    `x`, `y` and the other arrays have a row for each of `n_id`, whose first `batch_size` are the
    seeds. Each column of `edge_index` is a neighbour and the node that it was drawn for, as places
    in `n_id`. `x, y = batch` works too, as with a plain `DataLoader`.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        if name in ("y", "edge_index", "edge_attr", "edge_weight"):  # as in PyG
            return None
        raise AttributeError(f"this batch has no {name!r}, only {', '.join(vars(self))}")

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[name] for name in ("x", "y") if name in self)

    def __repr__(self) -> str:
        shown = vars(self) | {name: list(one.shape) for name, one in self._tensors().items()}
        return f"Batch({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @property
    def num_nodes(self) -> int:
        return len(self.n_id)

    @property
    def num_edges(self) -> int:
        return 0 if self.edge_index is None else int(self.edge_index.shape[1])

    def to(self, device: Any, *names: str, non_blocking: bool = False) -> "Batch":
        """Moves all tensors, or those named, in place."""
        for name, tensor in self._tensors().items():
            if name in names or not names:
                setattr(self, name, tensor.to(device=device, non_blocking=non_blocking))
        return self

    def cpu(self) -> "Batch":
        return self.to("cpu")

    def cuda(self, device: Any = None, *, non_blocking: bool = False) -> "Batch":
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def to_dict(self) -> dict[str, Any]:
        """`Data(**batch.to_dict())` is the same batch as PyG's own type."""
        return dict(vars(self))

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in vars(self).items() if isinstance(one, torch.Tensor)}
