"""Turns a sample into a batch on the trainer's device."""

from typing import Any

import numpy as np
import torch

from staging.feed.batch import Batch
from staging.feed.buffers import Buffers
from staging.feed.errors import FeedError
from staging.feed.messages import INT64, Array, Sample


class Delivery:
    """To the CPU, where a batch's tensors are the buffers themselves."""

    def __init__(self, max_idle_buffers: int) -> None:
        self.allocate = Buffers(self._new_block, max_idle_buffers).allocate

    def prepare(self, sample: Sample, input_id: Array) -> Batch:
        """In a worker thread."""
        arrays = sample.arrays | {"input_id": input_id}
        if arrays["n_id"].dtype != INT64:
            arrays["n_id"] = self.allocate(arrays["n_id"].shape, INT64)
            arrays["n_id"][:] = sample.arrays["n_id"]
        if "sources" in arrays:
            arrays["edge_index"] = self._edge_index(arrays.pop("sources"), arrays.pop("in_degrees"))
        counts: dict[str, Any] = {"batch_size": len(input_id)}
        if sample.edges_per_hop:
            counts["num_sampled_nodes"] = sample.nodes_per_hop
            counts["num_sampled_edges"] = sample.edges_per_hop
        return Batch(**self._tensors(arrays, sample.narrowed_from), **counts)

    def hand_over(self, batch: Batch) -> Batch:
        """In the training loop's thread."""
        return batch

    def _new_block(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def _edge_index(self, sources: Array, in_degrees: Array) -> Array:
        edge_index = self.allocate((2, len(sources)), INT64)
        edge_index[0] = sources
        edge_index[1] = np.repeat(np.arange(len(in_degrees), dtype=np.int32), in_degrees)
        return edge_index

    def _tensors(self, arrays: dict[str, Array], widen_to: str | None) -> dict[str, torch.Tensor]:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if widen_to:
            wide = self.allocate(arrays["x"].shape, np.dtype(widen_to))
            tensors["x"] = torch.from_numpy(wide).copy_(tensors["x"])
        return tensors


class CudaDelivery(Delivery):
    """From pinned buffers, on a side stream, so that a copy overlaps the training step."""

    def __init__(self, max_idle_buffers: int, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise FeedError(f"device is {device}, but torch finds no CUDA device")
        super().__init__(max_idle_buffers)
        # The current device is each thread's own, so a bare "cuda" is settled here.
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def hand_over(self, batch: Batch) -> Batch:
        # The memory is the side stream's. Unless told of this other user, torch would give it to
        # the next copy as soon as the loop drops the batch, while the step is still reading it.
        stream = torch.cuda.current_stream(self._device)
        for value in batch.to_dict().values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)
        return batch

    def _new_block(self, size: int) -> Array:
        with torch.cuda.device(self._device):  # or each rank would open a context on GPU 0
            return np.asarray(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())

    def _tensors(self, arrays: dict[str, Array], widen_to: str | None) -> dict[str, torch.Tensor]:
        arrived = torch.cuda.Event(blocking=True)  # to sleep on, not to spin
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                tensors = {
                    name: torch.from_numpy(array).to(self._device, non_blocking=True)
                    for name, array in arrays.items()
                }
                if widen_to:  # after the copy, which is then half the size
                    tensors["x"] = tensors["x"].to(getattr(torch, widen_to))
            finally:
                # `arrays` holds the buffers until this wait ends, so none is used again while it
                # is in flight. The batch is then whole, and no other stream need wait for it.
                arrived.record(self._stream)
                arrived.synchronize()
        return tensors


def delivery_to(device: str | int | torch.device | None, max_idle_buffers: int) -> Delivery:
    try:
        target = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise FeedError(f"device is {device!r}; name one as 'cpu', 'cuda' or 'cuda:1'") from None
    if target.type == "cuda":
        return CudaDelivery(max_idle_buffers, target)
    if target.type != "cpu":
        raise FeedError(f"device is {target}; leave it out, and call batch.to(device) in the loop")
    return Delivery(max_idle_buffers)
