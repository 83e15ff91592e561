"""The world's facts, grouped by entity, with tf-idf postings for each entity."""

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kgdist.config import KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.records import MAX_FACTS_PER_ENTITY, Fact
from kgdist.text import entity_key, sentences, terms


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


@dataclass(frozen=True)
class FactIndex:
    """Weights are scikit-learn's defaults: raw counts, smoothed idf, unit length.

    A posting is one (term, fact) pair. An entity's postings are contiguous and sorted by term, so a search
    touches only the query's terms within the linked entities, however large the collection is.
    """

    names: list[list[str]]  # by entity: its name, then its aliases
    vocabulary: dict[str, int]
    dropped: dict[str, int]  # the facts left out, by reason
    idf: np.ndarray  # [terms]
    first_fact: np.ndarray  # [entities + 1]
    first_posting: np.ndarray  # [entities + 1]
    term: np.ndarray  # [postings]
    fact: np.ndarray  # [postings], counted from the entity's first fact
    count: np.ndarray  # [postings]
    weight: np.ndarray  # [postings]
    text_offsets: np.ndarray  # [facts + 1]
    text_bytes: np.ndarray  # UTF-8

    def __len__(self) -> int:
        return len(self.text_offsets) - 1

    @functools.cached_property
    def entities(self) -> dict[str, int]:
        return {entity_key(names[0]): entity for entity, names in enumerate(self.names)}

    def text(self, fact: int) -> str:
        return self.text_bytes[self.text_offsets[fact] : self.text_offsets[fact + 1]].tobytes().decode()

    def postings(self, entity: int, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entity's postings for the query's terms, and which of those terms each one is for."""
        first = self.first_posting[entity]
        own = self.term[first : self.first_posting[entity + 1]]
        starts = own.searchsorted(query)
        sizes = own.searchsorted(query, side="right") - starts
        which = np.arange(len(query)).repeat(sizes)
        return np.arange(len(which)) + (first + starts + sizes - sizes.cumsum())[which], which

    def search(self, entities: Sequence[int], query: str, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The k facts of these entities nearest the query, with their cosines. Ties keep the order given."""
        counts = Counter(self.vocabulary[term] for term in terms(query) if term in self.vocabulary)
        ids = np.array(list(counts), np.int32)
        weights = np.array(list(counts.values())) * self.idf[ids]
        weights /= np.sqrt(weights @ weights) or 1.0
        facts: list[np.ndarray] = [np.empty(0, np.int64)]
        cosines: list[np.ndarray] = [np.empty(0)]
        for entity in entities:
            facts.append(np.arange(self.first_fact[entity], self.first_fact[entity + 1]))
            postings, which = self.postings(entity, ids)
            cosines.append(np.bincount(self.fact[postings], self.weight[postings] * weights[which], len(facts[-1])))
        cosine = np.concatenate(cosines)
        floor = np.partition(cosine, -k)[-k] if len(cosine) > k else 0.0
        contenders = np.flatnonzero(cosine >= floor)
        best = contenders[np.argsort(-cosine[contenders], kind="stable")[:k]]
        return np.concatenate(facts)[best], cosine[best]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                np.save(folder / f"{name}.npy", value)
            else:
                (folder / f"{name}.json").write_bytes(msgspec.json.encode(value))

    @classmethod
    def load(cls, folder: Path) -> "FactIndex":
        """The arrays are mapped, not read, so all processes of a machine share one copy."""
        values: dict[str, Any] = {path.stem: msgspec.json.decode(path.read_bytes()) for path in folder.glob("*.json")}
        values |= {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        return cls(**values)


def _group(facts: Iterable[Fact], config: KnowledgeConfig) -> tuple[list[list[str]], list[list[str]], Counter[str]]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    texts: dict[str, list[str]] = defaultdict(list)
    dropped: Counter[str] = Counter()
    for fact in facts:
        if not fact.text.strip():
            dropped["blank text"] += 1
            continue
        key = entity_key(fact.entity)
        names[key].update(dict.fromkeys((fact.entity, *fact.aliases)))
        texts[key] += sentences(fact.text) if config.split_sentences else [fact.text]
        if len(texts[key]) > MAX_FACTS_PER_ENTITY:
            raise KgdistError(f"the entity {fact.entity!r} has more than {MAX_FACTS_PER_ENTITY:,} facts, the limit")
    for key in [key for key in texts if len(texts[key]) < config.min_facts]:
        dropped[f"entity has fewer than {config.min_facts} facts"] += len(texts.pop(key))
    return [list(names[key]) for key in texts], list(texts.values()), dropped


def build_index(facts: Iterable[Fact], config: KnowledgeConfig) -> FactIndex:
    from scipy.sparse import csr_array

    names, grouped, dropped = _group(facts, config)
    vocabulary: dict[str, int] = defaultdict(lambda: len(vocabulary))
    ids, ends, content, sizes = array("i"), array("q", [0]), bytearray(), array("q")
    for texts in grouped:
        for text in texts:
            ids.extend(map(vocabulary.__getitem__, terms(text)))
            ends.append(len(ids))
            sizes.append(len(encoded := text.encode()))
            content += encoded
    first_fact = _offsets(np.array([len(texts) for texts in grouped]))
    del grouped

    counts = csr_array((np.ones(len(ids), np.int32), np.asarray(ids), np.asarray(ends)), (len(sizes), len(vocabulary)))
    counts.sum_duplicates()
    term = counts.indices.astype(np.int32)
    fact = np.arange(len(sizes), dtype=np.int32).repeat(np.diff(counts.indptr))
    idf = np.log((1 + len(sizes)) / (1 + np.bincount(term, minlength=len(vocabulary)))) + 1
    weight = counts.data * idf[term]
    weight = (weight / np.sqrt(np.bincount(fact, weight**2, len(sizes)))[fact]).astype(np.float32)

    first_posting = counts.indptr[first_fact].astype(np.int64)
    entity = np.arange(len(names)).repeat(np.diff(first_posting))
    fact -= first_fact[entity]
    order = np.argsort(entity * len(vocabulary) + term, kind="stable")
    return FactIndex(
        names=names,
        vocabulary=dict(vocabulary),
        dropped=dict(dropped),
        idf=idf,
        first_fact=first_fact,
        first_posting=first_posting,
        term=term[order],
        fact=fact[order],
        count=counts.data[order],
        weight=weight[order],
        text_offsets=_offsets(np.asarray(sizes)),
        text_bytes=np.frombuffer(content, np.uint8),
    )
