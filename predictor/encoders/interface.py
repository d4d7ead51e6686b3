"""What the predictor needs of an encoder."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


class Encoder(Protocol):
    """Turns scripts into vectors, so that similar scripts have a large dot product."""

    @property
    def name(self) -> str:
        """What `load_encoder` takes to open this encoder again."""

    @property
    def dimensions(self) -> int:
        """The length of a vector."""

    @property
    def inline(self) -> bool:
        """Whether it is cheap enough for the submit path."""

    def encode(self, scripts: Sequence[str]) -> Vectors:
        """One row of unit length a script, the same in every process."""
