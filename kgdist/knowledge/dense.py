"""The `dense` retriever: cosines of sentence-transformers embeddings."""

import functools
import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kgdist.errors import KgdistError, first_line
from kgdist.extras import require_extra
from kgdist.knowledge import feedback
from kgdist.knowledge.retrieval import Ranking, bounds, joined_ranges
from kgdist.knowledge.stored import Stored
from kgdist.progress import progress_bar

_TEXTS_AT_ONCE = 4096
_EXACT_UP_TO = 20_000  # facts
_SHORTLIST = 2_000
_FEEDBACK_FACTS = 100


class Encoder:
    def __init__(self, name: str) -> None:
        """On the GPU, where there is one. Only safetensors load, and no code of the model's runs."""
        require_extra("pretrained", "knowledge.retriever=dense", "sentence_transformers")
        import transformers
        from sentence_transformers import SentenceTransformer

        transformers.logging.disable_progress_bar()
        try:
            self._model = SentenceTransformer(name, trust_remote_code=False, model_kwargs={"use_safetensors": True})
        except Exception as error:  # the hub's, the network's or the loader's
            raise KgdistError(f"knowledge.encoder: cannot load {name} ({first_line(error)})") from None
        self._lock = threading.Lock()  # its tokenizer has state

    def __call__(self, texts: Sequence[str], are_queries: bool) -> np.ndarray:
        encode = self._model.encode_query if are_queries else self._model.encode_document
        with self._lock:
            return np.asarray(encode(list(texts), batch_size=64, normalize_embeddings=True, show_progress_bar=False))


encoder_of = functools.lru_cache(maxsize=1)(Encoder)


def _signs(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """[vectors, words of 64 bits]."""
    bits = np.packbits(np.pad(vectors > centre, ((0, 0), (0, -len(centre) % 64))), axis=1)
    return bits.view(np.uint64)


@dataclass(frozen=True)
class Embeddings(Stored):
    vectors: np.ndarray  # [facts, size], fp16
    centre: np.ndarray  # [size]
    signs: np.ndarray  # [words, facts]: a bit for each dimension, set where a vector lies above the centre

    @staticmethod
    def of(vectors: np.ndarray) -> "Embeddings":
        centre = vectors[:: 1 + len(vectors) // 50_000].mean(0, np.float32)
        blocks = (vectors[start : start + 50_000] for start in range(0, len(vectors), 50_000))
        return Embeddings(vectors, centre, np.concatenate([_signs(block, centre) for block in blocks]).T.copy())

    @staticmethod
    def build(texts: Iterable[str], count: int, encoder: Encoder) -> "Embeddings":
        vectors, texts = np.zeros((max(count, 1), encoder([""], False).shape[1]), np.float16), iter(texts)
        with progress_bar("encoding facts", "facts", count) as bar:
            for start in range(0, count, _TEXTS_AT_ONCE):
                batch = list(itertools.islice(texts, _TEXTS_AT_ONCE))
                vectors[start : start + len(batch)] = encoder(batch, False)
                bar.update(len(batch))
        return Embeddings.of(vectors)


class DenseRetriever:
    unrelated = 0.2

    def __init__(self, embeddings: Embeddings, encoder: str) -> None:
        self._embeddings, self._encoder = embeddings, encoder
        self._own_vectors = functools.lru_cache(8)(lambda texts: encoder_of(encoder)(texts, False))

    def save(self, folder: Path) -> None:
        self._embeddings.save(folder)

    def encode(self, queries: Sequence[str]) -> list[np.ndarray]:
        vectors: np.ndarray = encoder_of(self._encoder)(queries, True) if queries else np.empty((0, 0))
        if len(vectors) and vectors.shape[1] != len(self._embeddings.centre):
            raise KgdistError(f"knowledge.encoder: {self._encoder} is not the model that encoded these facts")
        return [self.widened(vector) for vector in vectors]

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        vectors = self._embeddings.vectors
        return vectors[:: -(-len(vectors) // feedback.SAMPLE)].astype(np.float32)

    def widened(self, query: np.ndarray) -> np.ndarray:
        """Moved towards its nearest facts, as `feedback` tells. Its best score stays, for `unrelated`."""
        if len(self._embeddings.vectors) < feedback.FROM_FACTS:
            return query
        nearest = self._sample[np.argpartition(self._sample @ query, -_FEEDBACK_FACTS)[-_FEEDBACK_FACTS:]]
        towards = nearest.mean(0) - self._embeddings.centre
        wide = query + towards / max(float(np.linalg.norm(towards)), 1e-6)
        return wide * max(float((nearest @ query).max()), 1e-6) / max(float((nearest @ wide).max()), 1e-6)

    def score(self, query: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        return self._own_vectors(tuple(texts)) @ query

    def _shortlist(self, query: np.ndarray, span: range, size: int) -> np.ndarray:
        """The facts whose signs differ least from the query's. That reads a sixteenth of the vectors' bytes."""
        embeddings, distances = self._embeddings, np.zeros(len(span), np.uint16)
        for signs, word in zip(embeddings.signs, _signs(query[None], embeddings.centre)[0]):
            distances += np.bitwise_count(signs[span.start : span.stop] ^ word)
        sampled = np.partition(distances[::16], size // 16)[size // 16]
        near = np.flatnonzero(distances <= sampled)
        return span.start + np.sort(near[np.argsort(distances[near], kind="stable")[: 2 * size]])

    def search(self, query: np.ndarray, spans: Sequence[range], k: int) -> Ranking:
        import torch

        if len(spans) == 1 and len(spans[0]) > max(_EXACT_UP_TO, 20 * k):
            facts = self._shortlist(query, spans[0], max(_SHORTLIST, 10 * k))
        else:
            starts, stops = bounds(spans)
            facts = joined_ranges(starts, stops - starts)
        vectors = torch.from_numpy(self._embeddings.vectors[facts]).float()  # numpy is slow to widen fp16
        return Ranking.best(facts, (vectors @ torch.from_numpy(query).float()).numpy(), k)
