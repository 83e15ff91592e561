"""From a conversation to its facts: link, then retrieve. `prepare`, `respond` and `chat` all come here."""

import functools

from msgspec.structs import replace

from kgdist.config import KnowledgeConfig
from kgdist.knowledge.index import FactIndex, build_index
from kgdist.knowledge.linking import Linker
from kgdist.records import Conversation, Fact
from kgdist.text import entity_key, sentences


@functools.lru_cache(maxsize=8)  # the rows of one dialogue follow each other and share their facts
def _own_index(texts: tuple[str, ...]) -> FactIndex:
    return build_index((Fact("", text) for text in texts), KnowledgeConfig())


class Grounder:
    def __init__(self, index: FactIndex, config: KnowledgeConfig) -> None:
        self.index = index
        self.config = config

    @functools.cached_property
    def linker(self) -> Linker:
        names = ((name, entity) for entity, names in enumerate(self.index.names) for name in names)
        return Linker(names, handles_only=self.config.match == "handles")

    def entities(self, row: Conversation) -> list[int]:
        """Those that the row names and that have facts; if it names none, those that its context mentions."""
        if row.entities is not None:
            known = (self.index.entities.get(entity_key(name)) for name in row.entities)
            return list(dict.fromkeys(entity for entity in known if entity is not None))
        if row.facts:
            return []
        return self.linker.link(row.context[:1] if self.config.turns == "first" else row.context)

    def names(self, entities: list[int]) -> list[str]:
        return [self.index.names[entity][0] for entity in entities]

    def ground(self, row: Conversation) -> Conversation:
        """The row with its entities and its best facts. The response is never looked at."""
        entities, k = self.entities(row), self.config.top_k
        query = " ".join(row.context[-1:] if self.config.query == "last" else row.context)
        index, searched, facts = self.index, entities, row.facts or []
        if self.config.split_sentences:
            facts = [sentence for fact in facts for sentence in sentences(fact)]
        if len(facts) > k:
            index, searched, facts = _own_index(tuple(facts)), [0], []
        if searched and not facts:
            facts = [index.text(fact) for fact in index.search(searched, query, k)[0].tolist()]
        return replace(row, entities=self.names(entities), facts=facts)
