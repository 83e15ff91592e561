"""Which entities a conversation is about."""

import functools
from collections.abc import Collection, Sequence

from kgdist.config import KnowledgeConfig
from kgdist.knowledge.linking import Linker, Mention, entities_of
from kgdist.knowledge.store import FactStore
from kgdist.knowledge.turns import reader_of
from kgdist.knowledge.words import language_of
from kgdist.records import Conversation
from kgdist.text import entity_key

_FACTS_READ_FOR_A_NAME = 200


class Subjects:
    def __init__(self, store: FactStore, config: KnowledgeConfig, ordinary: Collection[str] = frozenset()) -> None:
        self.store, self.config, self._ordinary = store, config, ordinary

    @functools.cached_property
    def linker(self) -> Linker:
        names = ((name, entity) for entity, names in enumerate(self.store.names) for name in names)
        handles_only = self.config.match == "handles"
        if self.config.turns != "latest":
            return Linker(names, handles_only)
        return Linker(names, handles_only, True, self._ordinary, language_of(self.config.language).stop_words)

    def entities(self, row: Conversation) -> list[int]:
        """Those that the row is given and that have facts; if it is given none, those that its context mentions."""
        if row.entities is not None:
            known = (self.store.entities.get(entity_key(name)) for name in row.entities if name.strip())
            return list(dict.fromkeys(entity for entity in known if entity is not None))
        if row.facts:
            return []
        if self.config.turns == "latest":
            mentions = self._latest(row.context)
        else:
            turns = row.context[:1] if self.config.turns == "first" else row.context
            mentions = [mention for turn in turns for mention in self.linker.mentions(turn)]
        return entities_of(reversed(mentions))

    def _is_told_of(self, mention: Mention, subject: Mention) -> bool:
        """Whether the subject's own facts have that name: a street in its address, say."""
        if subject.entities[0] in mention.entities:
            return False
        return self.store.names[mention.entities[0]][0] in self._told(subject)

    def _told(self, subject: Mention) -> str:
        return self.store.joined_text(self.store.facts_of(subject.entities[0])[:_FACTS_READ_FOR_A_NAME])

    def _names_a_stranger(self, turn: str, subjects: list[Mention]) -> bool:
        """Whether it turns to something that has no facts, whose questions the subject's facts must not answer."""
        known = (text for one in subjects[:3] for text in (*self.store.names[one.entities[0]], self._told(one)))
        reader = reader_of(self.config.language)
        return any(reader.questions(turn) for _ in reader.unknown_names(turn, known)[:1])

    def _latest(self, turns: Sequence[str]) -> list[Mention]:
        """The mentions of the last turn that has any, but for names that only repeat a fact about the subject."""
        subjects: list[Mention] = []
        for number, turn in enumerate(turns):
            own: list[Mention] = []
            is_users = (len(turns) - number) % 2  # the last turn is the user's, who may ask about anything
            for mention in self.linker.mentions(turn):
                if is_users or not any(self._is_told_of(mention, other) for other in (*subjects[:3], *own[:3])):
                    own.append(mention)
            if own or (is_users and subjects and self._names_a_stranger(turn, subjects)):
                subjects = own
        return subjects

    def names(self, entities: Sequence[int]) -> list[str]:
        return [self.store.names[entity][0] for entity in entities]

    def without_names(self, turn: str, entities: Collection[int]) -> str:
        """A name would otherwise favour the facts that repeat it over those on what is asked."""
        return self.linker.without(turn, entities)
