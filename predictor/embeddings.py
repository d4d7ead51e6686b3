"""Each script's vector, made once: on the spot, or by a worker if the encoder is slow."""

from collections.abc import Mapping

from predictor.encoders import EmbeddingWorker, Encoder
from predictor.encoders.interface import Vectors
from predictor.past.kinship import Profile, text_to_embed
from predictor.recent import Recent

# As many as a training learns from. At 384 dimensions, 35 MB.
MOST_VECTORS = 20_000


class Embeddings:
    def __init__(
        self, source: Encoder | EmbeddingWorker, known: Mapping[str, Vectors] | None = None
    ) -> None:
        self.name = source.name
        self.vectors = Recent[str, Vectors](MOST_VECTORS)
        self.vectors.update(known or {})
        self._source = source

    def of(self, asked: Profile) -> Vectors | None:
        """None if the job's script is not at hand, or if the worker has yet to answer."""
        key = asked.text_key
        if key in self.vectors:
            self.vectors.move_to_end(key)
        elif asked.has_script and not asked.job.script:
            return None
        elif isinstance(self._source, EmbeddingWorker):
            self._source.ask(key, text_to_embed(asked.job))
        else:
            self.vectors.put(key, self._source.encode([text_to_embed(asked.job)])[0])
        return self.vectors.get(key)

    def collect(self) -> list[tuple[str, Vectors]]:
        """Take in what the worker has finished."""
        arrived = self._source.collect() if isinstance(self._source, EmbeddingWorker) else []
        for key, vector in arrived:
            self.vectors.put(key, vector)
        return arrived

    def close(self) -> None:
        if isinstance(self._source, EmbeddingWorker):
            self._source.close()
