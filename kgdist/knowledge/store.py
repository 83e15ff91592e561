"""The world's facts, grouped by entity."""

import functools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from kgdist.config import KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.knowledge.pieces import fact_pieces, fact_sentences
from kgdist.knowledge.stored import Stored
from kgdist.records import MAX_FACTS_PER_ENTITY, Fact
from kgdist.text import entity_key

SOURCE_FILES = "source_"  # how the names of the files start that only say where facts came from
NUMBERED_SOURCE = re.compile(r"(?<=, )(line|row|page|paragraph) ([1-9][0-9]{0,8})\Z")
_none = functools.partial(np.zeros, 0, np.uint8)


def offsets(counts: Iterable[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(np.asarray(counts, np.int64))])


def _item(content: np.ndarray, starts: np.ndarray, number: int) -> memoryview:
    return content.data[starts.item(number) : starts.item(number + 1)]


def _joined(items: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
    content, sizes = bytearray(), array("q")
    for item in items:
        sizes.append(len(item))
        content += item
    return offsets(sizes), np.frombuffer(content, np.uint8)


@dataclass(frozen=True)
class FactStore(Stored):
    """Facts are numbered entity after entity. Those of no entity are kept under the name ""."""

    names: list[list[str]]  # by entity: its name, then its aliases
    dropped: dict[str, int]  # the facts left out, by reason
    first_fact: np.ndarray  # [entities + 1]
    text_offsets: np.ndarray  # [facts + 1]
    text_bytes: np.ndarray  # UTF-8
    parts: np.ndarray = field(default_factory=_none)  # [facts, 3]: `heading`, `lead`, and which of the questions
    question_offsets: np.ndarray = field(default_factory=_none)
    question_bytes: np.ndarray = field(default_factory=_none)  # a JSON list for each FAQ entry
    source_places: np.ndarray = field(default_factory=_none)  # [facts, 2]: which source, and its line or the like, or 0
    source_offsets: np.ndarray = field(default_factory=_none)
    source_bytes: np.ndarray = field(default_factory=_none)  # each distinct source once, up to that number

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
        return str(_item(self.text_bytes, self.text_offsets, fact), "utf-8")

    def fact(self, number: int) -> Fact:
        name, *aliases = self.names[self.owners(np.array([number]))[0]]
        if not len(self.parts):
            return Fact(name, self.text(number), tuple(aliases))
        (heading, lead, entry), (origin, place) = self.parts[number].tolist(), self.source_places[number].tolist()
        source = str(_item(self.source_bytes, self.source_offsets, origin), "utf-8", "replace") + str(place or "")
        questions = msgspec.json.decode(_item(self.question_bytes, self.question_offsets, entry))
        return Fact(name, self.text(number), tuple(aliases), source, heading, lead, tuple(questions))

    def joined_text(self, facts: range) -> str:
        return str(self.text_bytes.data[self.text_offsets[facts.start] : self.text_offsets[facts.stop]], "utf-8")

    def texts(self) -> Iterable[str]:
        return map(self.text, range(len(self)))

    def cut_to_fit(self, fits: Callable[[str], bool], entries: bool = True) -> "FactStore":
        """With each fact that is too long in pieces, unless it is a FAQ's and `entries` stay whole."""
        long = {number for number, text in enumerate(self.texts()) if not fits(text)}
        long = {number for number in long if entries or not self.fact(number).questions}
        if not long:
            return self
        packer, said = _Packer(), set[tuple[str, str]]()
        for key, entity in self.entities.items():
            for number in self.facts_of(entity):
                fact = self.fact(number)
                packer.add(key, fact_pieces(fact, fits, said) if number in long else [fact])
        return packer.store(self.names, self.dropped)


class _Packer:
    """Takes facts in any order of entities, and keeps no object but its text for each."""

    def __init__(self) -> None:
        self.texts: dict[str, list[bytes]] = defaultdict(list)
        self.numbers: dict[str, array] = defaultdict(lambda: array("I"))  # five for each fact
        self._sources: dict[str, int] = {}
        self._entries: dict[tuple[str, ...], int] = {}

    def add(self, key: str, facts: Iterable[Fact]) -> None:
        for fact in facts:
            found = NUMBERED_SOURCE.search(fact.source, max(len(fact.source) - 20, 0))
            source, place = (fact.source[: found.start(2)], int(found[2])) if found else (fact.source, 0)
            origin = self._sources.setdefault(source, len(self._sources))
            entry = self._entries.setdefault(fact.questions, len(self._entries))
            self.texts[key].append(fact.text.encode())
            self.numbers[key].extend((fact.heading, fact.lead, entry, origin, place))

    def store(self, names: list[list[str]], dropped: dict[str, int]) -> FactStore:
        numbers = np.frombuffer(b"".join(self.numbers[key] for key in self.texts), np.uint32).reshape(-1, 5)
        return FactStore(
            names,
            dropped,
            offsets([len(texts) for texts in self.texts.values()]),
            *_joined(text for texts in self.texts.values() for text in texts),
            numbers[:, :3].copy(),
            *_joined(map(msgspec.json.encode, self._entries)),
            numbers[:, 3:].copy(),
            *_joined(source.encode(errors="surrogateescape") for source in self._sources),  # as file names may be
        )


def build_store(facts: Iterable[Fact], config: KnowledgeConfig) -> FactStore:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    packer, dropped = _Packer(), Counter[str]()
    texts = packer.texts
    for fact in facts:
        if not fact.text.strip():
            dropped["blank text"] += 1
            continue
        key = entity_key(fact.entity)
        names[key].update(dict.fromkeys((fact.entity, *fact.aliases) if key else ("",)))
        packer.add(key, fact_sentences(fact) if config.split_sentences else [fact])
        if key and len(texts[key]) > MAX_FACTS_PER_ENTITY:
            raise KgdistError(f"the entity {fact.entity!r} has more than {MAX_FACTS_PER_ENTITY:,} facts, the limit")
    for key in [key for key in texts if key and len(texts[key]) < config.min_facts]:
        dropped[f"entity has fewer than {config.min_facts} facts"] += len(texts.pop(key))
    return packer.store([list(names[key]) for key in texts], dict(dropped))
