"""Each script's vector, made once: on the spot, or by a worker if the encoder is slow."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from predictor.encoders import EmbeddingWorker, Encoder
from predictor.model.scale import Vectors
from predictor.past.similarity import Profile, text_to_embed
from predictor.recent import Recent

# As many as a training learns from. At 384 dimensions, 35 MB.
MOST_VECTORS = 20_000
# Its vector is saved with the others, and shows whether a folder still holds the same model.
PROBE = "python train.py --epochs 3"


class Embeddings:
    """A cache of scripts' vectors, filled by an encoder or by a worker."""

    def __init__(
        self, source: Encoder | EmbeddingWorker, saved: Mapping[str, Vectors] | None = None
    ) -> None:
        self.name = source.name
        self._source = source
        self._probe = saved.get(PROBE) if saved else None
        self._vectors = Recent[str, Vectors](MOST_VECTORS)
        self._vectors.update(saved or {})

    @classmethod
    def resumed(cls, encoder: Encoder, saved: Mapping[str, Vectors]) -> Self:
        """With what `to_save` gave earlier, if this encoder would give the same."""
        probe, before = encoder.encode([PROBE])[0], saved.get(PROBE)
        same = (
            before is not None and len(before) == len(probe) and np.allclose(before, probe, 0, 1e-4)
        )
        return cls(encoder, saved if same else {PROBE: probe})

    def to_save(self) -> dict[str, Vectors]:
        return {} if self._probe is None else {**self._vectors, PROBE: self._probe}

    def of(self, asked: Profile) -> Vectors | None:
        """None if the job's script is not at hand, or if the worker has yet to answer."""
        key = asked.text_key
        if key in self._vectors:
            self._vectors.move_to_end(key)
        elif asked.has_script and not asked.job.script:
            return None
        elif isinstance(self._source, EmbeddingWorker):
            self._source.ask(key, text_to_embed(asked.job))
        else:
            self._vectors.put(key, self._source.encode([text_to_embed(asked.job)])[0])
        return self._vectors.get(key)

    def prepare(self, jobs: Iterable[Profile]) -> None:
        """Encodes these jobs together, which is quicker than one at a time."""
        if not isinstance(self._source, EmbeddingWorker):
            at_hand = (one for one in jobs if one.job.script or not one.has_script)
            new = {one.text_key: one.job for one in at_hand if one.text_key not in self._vectors}
            vectors = self._source.encode([*map(text_to_embed, new.values())]) if new else ()
            for key, vector in zip(new, vectors, strict=True):
                self._vectors.put(key, vector.copy())

    def collect(self) -> list[tuple[str, Vectors]]:
        """Take in what the worker has finished, unless its model was swapped for another shape."""
        arrived = self._source.collect() if isinstance(self._source, EmbeddingWorker) else []
        if self._probe is not None:
            arrived = [(key, vector) for key, vector in arrived if len(vector) == len(self._probe)]
        for key, vector in arrived:
            self._vectors.put(key, vector)
        return arrived

    def close(self) -> None:
        if isinstance(self._source, EmbeddingWorker):
            self._source.close()
