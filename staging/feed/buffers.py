"""Memory for batches, used again once nothing refers to it.

Fresh memory costs a page fault every 4 KB, which is more than filling it does, and pinning it costs
more still. A loop that keeps a batch, or any view of one, keeps its buffer: it is never written to.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from staging.feed.messages import Array

SMALL_BYTES = 2**16  # malloc keeps these at hand anyway
HEADROOM = 1.125  # batches differ in size by a few percent
MAX_WASTE = 2  # so that labels that are kept do not hold a buffer made for features


class Buffers:
    def __init__(self, new_block: Callable[[int], Array], max_idle: int) -> None:
        self._new_block, self._max_idle = new_block, max_idle
        self._lock = threading.Lock()
        self._idle: list[Array] = []
        # The garbage collector returns blocks, even in a thread that holds the lock.
        self._returned: deque[Array] = deque(maxlen=max_idle)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < SMALL_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size)
        # Made from a memoryview, this array is the base of all views of it, and outlives them.
        lease = np.frombuffer(block.data, dtype, count)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return lease.reshape(shape)

    def _take(self, size: int) -> Array:
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            for place in reversed(range(len(self._idle))):
                if size <= len(self._idle[place]) <= MAX_WASTE * size:
                    return self._idle.pop(place)
            # One that is just too small makes way for its successor.
            self._idle = [one for one in self._idle if not size / MAX_WASTE < len(one) < size]
            del self._idle[: -self._max_idle]
        return self._new_block(math.ceil(size * HEADROOM))
