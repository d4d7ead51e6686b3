"""The models' array types, and their scale: the log2 of MiB, so that an error is a ratio."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Vectors = NDArray[np.float32]
Flags = NDArray[np.bool_]

# Added before the logarithm, so that 3 MB against 9 MB is not an error of three times.
SOFTENING_MB = 64


def to_log(size_mb: Floats | float) -> Any:
    return np.log2(size_mb + SOFTENING_MB)


def to_mb(log_size: Floats) -> Floats:
    sizes_mb: Floats = np.maximum(2**log_size - SOFTENING_MB, 1)
    return sizes_mb
