"""Memory for batches, which is reused once nothing refers to it.

New memory costs a page fault every 4 KB, which takes longer than filling it. Pinning it takes
longer still. A buffer is never overwritten while the loop keeps its batch, or any view of it.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from staging.feed.messages import Array

SMALL_BYTES = 2**16  # malloc already reuses blocks this small
HEADROOM = 1.125  # batches differ in size by a few percent
MAX_WASTE = 2  # so that labels that are kept do not hold a buffer made for features


class Buffers:
    """A pool of memory blocks, shared by a loader's workers."""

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
        array = np.frombuffer(block.data, dtype, count)
        weakref.finalize(array, self._returned.append, block).atexit = False
        return array.reshape(shape)

    def _take(self, size: int) -> Array:
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            for place in reversed(range(len(self._idle))):
                if size <= len(self._idle[place]) <= MAX_WASTE * size:
                    return self._idle.pop(place)
            # Free the blocks that are slightly too small, since the new one replaces them.
            self._idle = [one for one in self._idle if not size / MAX_WASTE < len(one) < size]
            del self._idle[: -self._max_idle]
        return self._new_block(math.ceil(size * HEADROOM))
