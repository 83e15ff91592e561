"""The `dense` retriever: cosines of sentence-transformers embeddings."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kgdist.errors import KgdistError
from kgdist.extras import require_extra
from kgdist.knowledge import feedback
from kgdist.knowledge.retrieval import Ranking, bounds, joined_ranges
from kgdist.knowledge.stored import Stored
from kgdist.progress import progress_bar

_TEXTS_AT_ONCE = 4096
_EXACT_UP_TO = 20_000  # facts
_SHORTLIST = 2_000
_FEEDBACK_FACTS = 100
_CENTRED = 0.1  # an encoder that gives unrelated texts less, on average, is taken to give them 0
_RELATED_FROM = 0.2  # of the way from an encoder's cosine of unrelated texts to 1
# What these families were trained to read before a query and before a passage, though their files do not say so.
_PREFIXES = {
    r"\be5\b": ("query: ", "passage: "),
    r"\bbge\b.*\ben\b": ("Represent this sentence for searching relevant passages: ", ""),
    "nomic-embed": ("search_query: ", "search_document: "),
}
_UNRELATED_QUESTIONS = ("How do volcanoes form?", "Is there a fee for parking?", "Who wrote the first opera?")
_UNRELATED_FACTS = ("Knead the dough for ten minutes.", "The battery lasts two days.", "Our team has won the final.")


class Encoder:
    """Threads may share it, and none waits for another."""

    def __init__(self, name: str, device: str) -> None:
        require_extra("pretrained", "knowledge.retriever=dense", "sentence_transformers")
        from sentence_transformers import SentenceTransformer

        from kgdist.knowledge.hub import NO_CODE, helper_device, loading

        with loading("knowledge.encoder", name):
            where = helper_device(device)
            self._model = SentenceTransformer(name, device=where, model_kwargs={"use_safetensors": True}, **NO_CODE)
        if not any(self._model.prompts.values()):
            known = (own for family, own in _PREFIXES.items() if re.search(family, Path(name).name.lower()))
            self._model.prompts |= dict(zip(("query", "document"), next(known, ())))
        # Only the first call changes the tokenizer's state.
        cosines = self(_UNRELATED_QUESTIONS, True) @ self(_UNRELATED_FACTS, False).T
        self.floor = float(cosines.max()) if cosines.mean() > _CENTRED else 0.0  # 0 for MiniLM, and 0.73 for e5

    def __call__(self, texts: Sequence[str], are_queries: bool) -> np.ndarray:
        encode = self._model.encode_query if are_queries else self._model.encode_document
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
    wordings: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # of a FAQ's questions

    @staticmethod
    def of(vectors: np.ndarray) -> "Embeddings":
        centre = vectors[:: 1 + len(vectors) // 50_000].mean(0, np.float32)
        blocks = (vectors[start : start + 50_000] for start in range(0, len(vectors), 50_000))
        return Embeddings(vectors, centre, np.concatenate([_signs(block, centre) for block in blocks]).T.copy())

    @staticmethod
    def build(texts: Iterable[str], count: int, wordings: Sequence[str], encoder: Encoder) -> "Embeddings":
        vectors, texts = np.zeros((max(count, 1), encoder([""], False).shape[1]), np.float16), iter(texts)
        with progress_bar("encoding facts", "facts", count) as bar:
            for start in range(0, count, _TEXTS_AT_ONCE):
                batch = list(itertools.islice(texts, _TEXTS_AT_ONCE))
                vectors[start : start + len(batch)] = encoder(batch, False)
                bar.update(len(batch))
        embeddings = Embeddings.of(vectors)
        return replace(embeddings, wordings=encoder(wordings, True)) if wordings else embeddings


class DenseRetriever:
    def __init__(self, embeddings: Embeddings, encoder: str, device: str = "auto") -> None:
        self._embeddings, self._name, self._device = embeddings, encoder, device
        self._own_vectors = functools.lru_cache(8)(lambda texts: self._encoder(texts, False))

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return encoder_of(self._name, self._device)

    @property
    def unrelated(self) -> float:
        return self._encoder.floor + _RELATED_FROM * (1 - self._encoder.floor)

    def closeness(self, cosines: np.ndarray) -> np.ndarray:
        """On one scale for all encoders: about 0 for unrelated texts, and 1 for equal ones."""
        return (cosines - self._encoder.floor) / (1 - self._encoder.floor)

    def wordings_near(self, query: np.ndarray) -> np.ndarray:
        return self.closeness(self._embeddings.wordings @ query)

    def wordings_alike(self, chosen: np.ndarray) -> np.ndarray:
        return self.closeness(self._embeddings.wordings[chosen] @ self._embeddings.wordings[chosen].T)

    def save(self, folder: Path) -> None:
        self._embeddings.save(folder)

    def encode(self, queries: Sequence[str]) -> list[np.ndarray]:
        vectors: np.ndarray = self._encoder(queries, True) if queries else np.empty((0, 0))
        if len(vectors) and vectors.shape[1] != len(self._embeddings.centre):
            raise KgdistError(f"knowledge.encoder: {self._name} is not the model that encoded these facts")
        return list(vectors)

    def mixed(self, queries: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
        total = np.asarray(weights, np.float32) @ np.stack(queries)
        return total / np.linalg.norm(total)

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        vectors = self._embeddings.vectors
        return vectors[:: -(-len(vectors) // feedback.SAMPLE)].astype(np.float32)

    def widened(self, queries: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return queries if len(self._embeddings.vectors) < feedback.FROM_FACTS else list(map(self._widened, queries))

    def _widened(self, query: np.ndarray) -> np.ndarray:
        """Moved towards its nearest facts. Its best score stays, for `unrelated`."""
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
