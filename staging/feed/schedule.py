"""Which seeds each rank takes in each batch. Ranks compute it without communicating."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from staging.feed.messages import Array


@dataclass(frozen=True)
class Schedule:
    """One rank's batches for any epoch."""

    inputs: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        """The same for every rank, or those with more would wait for ever in an all-reduce."""
        whole, rest = divmod(self.inputs, self.world_size * self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def batches(self, epoch: int) -> Iterator[tuple[Array, int]]:
        """Each batch's places among the inputs, and the key that draws its neighbours."""
        count, size = len(self), self.batch_size
        order = np.arange(self.inputs)
        if self.shuffle:
            entropy = np.random.SeedSequence(self.seed, spawn_key=[epoch])
            np.random.default_rng(entropy).shuffle(order)
        share = order[self.rank :: self.world_size]
        if len(share) < count:  # it cannot fill its batches without repeating another rank's seed
            share = np.append(share, order[0])
        for number in range(count):
            # A rank with one seed fewer than the others must keep a seed for its last batch.
            start = min(number * size, len(share) - (count - number))
            end = min((number + 1) * size, len(share) - (count - number - 1))
            entropy = np.random.SeedSequence(self.seed, spawn_key=[epoch, self.rank, number])
            yield share[start:end].copy(), int(entropy.generate_state(1, np.uint64)[0])
