"""The world's facts, grouped by entity."""

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from kgdist.config import KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.knowledge.stored import Stored
from kgdist.records import MAX_FACTS_PER_ENTITY, Fact
from kgdist.text import entity_key, sentences


def offsets(counts: Iterable[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(np.asarray(counts, np.int64))])


@dataclass(frozen=True)
class FactStore(Stored):
    """Facts are numbered entity after entity. Those of no entity are kept under the name ""."""

    names: list[list[str]]  # by entity: its name, then its aliases
    dropped: dict[str, int]  # the facts left out, by reason
    first_fact: np.ndarray  # [entities + 1]
    text_offsets: np.ndarray  # [facts + 1]
    text_bytes: np.ndarray  # UTF-8

    def __len__(self) -> int:
        return len(self.text_offsets) - 1

    @functools.cached_property
    def entities(self) -> dict[str, int]:
        return {entity_key(names[0]): entity for entity, names in enumerate(self.names)}

    def facts_of(self, entity: int | None) -> range:
        return range(0) if entity is None else range(self.first_fact[entity], self.first_fact[entity + 1])

    def owners(self, facts: np.ndarray) -> list[int]:
        return (self.first_fact.searchsorted(facts, side="right") - 1).tolist()

    def text(self, fact: int) -> str:
        return str(self.text_bytes.data[self.text_offsets.item(fact) : self.text_offsets.item(fact + 1)], "utf-8")

    def joined_text(self, facts: range) -> str:
        return str(self.text_bytes.data[self.text_offsets[facts.start] : self.text_offsets[facts.stop]], "utf-8")

    def texts(self) -> Iterable[str]:
        return map(self.text, range(len(self)))

    def cut_to_fit(self, fits: Callable[[str], bool]) -> "FactStore":
        """With each fact that is too long in pieces. The entities keep their numbers."""
        long = {fact: cut_to_fit(text, fits) for fact, text in enumerate(self.texts()) if not fits(text)}
        if not long:
            return self
        grouped = (
            [piece for fact in self.facts_of(entity) for piece in long.get(fact) or [self.text(fact)]]
            for entity in range(len(self.names))
        )
        return _packed(self.names, self.dropped, grouped)


def _packed(names: list[list[str]], dropped: dict[str, int], grouped: Iterable[list[str]]) -> FactStore:
    content, sizes, counts = bytearray(), array("q"), array("q")
    for texts in grouped:
        counts.append(len(texts))
        for text in texts:
            sizes.append(len(encoded := text.encode()))
            content += encoded
    return FactStore(names, dropped, offsets(counts), offsets(sizes), np.frombuffer(content, np.uint8))


def build_store(facts: Iterable[Fact], config: KnowledgeConfig) -> FactStore:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    texts: dict[str, list[str]] = defaultdict(list)
    dropped: Counter[str] = Counter()
    for fact in facts:
        if not fact.text.strip():
            dropped["blank text"] += 1
            continue
        key = entity_key(fact.entity)
        names[key].update(dict.fromkeys((fact.entity, *fact.aliases) if key else ("",)))
        texts[key] += sentences(fact.text) if config.split_sentences else [fact.text]
        if key and len(texts[key]) > MAX_FACTS_PER_ENTITY:
            raise KgdistError(f"the entity {fact.entity!r} has more than {MAX_FACTS_PER_ENTITY:,} facts, the limit")
    for key in [key for key in texts if key and len(texts[key]) < config.min_facts]:
        dropped[f"entity has fewer than {config.min_facts} facts"] += len(texts.pop(key))
    return _packed([list(names[key]) for key in texts], dict(dropped), texts.values())
