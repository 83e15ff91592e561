"""From a conversation to its facts: link, then retrieve. `prepare`, `respond`, `chat` and the API all come here."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from kgdist.config import KnowledgeConfig
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.linking import Linker, Mention, entities_of
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.knowledge.retrieval import Ranking
from kgdist.knowledge.store import FactStore
from kgdist.knowledge.words import language_of
from kgdist.records import Conversation
from kgdist.text import entity_key, sentences

_FACTS_READ_FOR_A_NAME = 200
_ALIKE, _LOOKED_AT = 3, 6  # how many facts of one form come before all others; among how many times k


class Subjects:
    """Which entities a row is about."""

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
        facts = self.store.facts_of(subject.entities[0])[:_FACTS_READ_FOR_A_NAME]
        return self.store.names[mention.entities[0]][0] in self.store.joined_text(facts)

    def _latest(self, turns: Sequence[str]) -> list[Mention]:
        """The mentions of the last turn that has any, but for names that only repeat a fact about the subject."""
        subjects: list[Mention] = []
        for number, turn in enumerate(turns):
            own: list[Mention] = []
            is_users = (len(turns) - number) % 2  # the last turn is the user's, who may ask about anything
            for mention in self.linker.mentions(turn):
                if is_users or not any(self._is_told_of(mention, other) for other in (*subjects[:3], *own[:3])):
                    own.append(mention)
            subjects = own or subjects
        return subjects

    def names(self, entities: Sequence[int]) -> list[str]:
        return [self.store.names[entity][0] for entity in entities]

    def without_names(self, turn: str, entities: Collection[int]) -> str:
        """A name would otherwise favour the facts that repeat it over those on what is asked."""
        return self.linker.without(turn, entities)


class Grounder:
    def __init__(self, index: FactIndex, subjects: Subjects, fits: Callable[[str], bool] | None = None) -> None:
        """`fits` says whether the model can read a fact whole. A row's own facts are cut into pieces that do."""
        self.index, self.subjects, self._config, self._fits = index, subjects, subjects.config, fits
        self._is_papers = self._config.retriever == "tfidf"
        self._is_repetitive = functools.lru_cache(1 << 17)(self._has_many_alike)
        self._of_no_entity = index.store.facts_of(index.store.entities.get(""))

    def pieces(self, facts: Sequence[str]) -> list[str]:
        """Facts as the index would hold them."""
        if self._config.split_sentences:
            facts = [sentence for fact in facts for sentence in sentences(fact)]
        fits = self._fits
        return [piece for fact in facts for piece in (cut_to_fit(fact, fits) if fits and not fits(fact) else [fact])]

    def _query(self, row: Conversation, entities: list[int]) -> str:
        turns = row.context[-1:] if self._config.query == "last" else row.context
        named = set(entities)
        return " ".join(turns if self._is_papers else (self.subjects.without_names(turn, named) for turn in turns))

    def _own_facts(self, facts: list[str], query: Any) -> list[str]:
        facts, k = self.pieces(facts), self._config.top_k
        if len(facts) == 1 or (len(facts) <= k and not self._config.rank_own_facts):
            return facts
        ranking = Ranking.best(np.arange(len(facts)), self.index.retriever.score(query, facts), k)
        return [facts[number] for number in ranking.facts]

    def _form(self, fact: int) -> bytes:
        return self.index.store.text(fact).encode().translate(None, b"0123456789")

    def _has_many_alike(self, span: range) -> bool:
        return max(Counter(map(self._form, span)).values(), default=0) > _ALIKE

    def _varied(self, query: Any, span: range, k: int) -> Ranking:
        """Facts that differ only in their numbers, such as a hotel's 20 room prices, do not take every place."""
        if len(span) <= k or not self._is_repetitive(span):
            return self.index.retriever.search(query, [span], k)
        ranking = self.index.retriever.search(query, [span], _LOOKED_AT * k)
        seen: dict[bytes, int] = {}
        order: list[int] = []
        passed_over: list[int] = []
        for place, fact in enumerate(ranking.facts.tolist()):
            form = self._form(fact)
            seen[form] = seen.get(form, 0) + 1
            (order if seen[form] <= _ALIKE else passed_over).append(place)
            if len(order) == k:
                break
        chosen = sorted([*order, *passed_over][:k])
        return Ranking(ranking.facts[chosen], ranking.scores[chosen])

    def _search(self, query: Any, entities: list[int], everywhere: bool) -> np.ndarray:
        """Each of a few entities gets an equal share of the places. Facts of no entity compete with them all."""
        retriever, k = self.index.retriever, self._config.top_k
        spans = list(map(self.index.store.facts_of, entities))
        if len(spans) <= k and not self._is_papers:
            rankings = [self._varied(query, span, -(-k // len(spans))) for span in spans]
        else:
            rankings = [retriever.search(query, spans, k)] if spans else []
        if others := range(len(self.index)) if everywhere else self._of_no_entity:
            found = retriever.search(query, [others], k)
            related = found.scores > retriever.unrelated
            scores = found.scores[related]
            if spans:  # "What does it cost?" is likelier to be about the subject than about shipping
                scores = (scores + retriever.unrelated) / 2
            rankings.append(Ranking(found.facts[related], scores))
        if len(rankings) < 2:
            return rankings[0].facts if rankings else np.empty(0, np.int64)
        facts, scores = (
            np.concatenate([one.facts for one in rankings]),
            np.concatenate([one.scores for one in rankings]),
        )
        return Ranking.best(facts, scores, k).facts

    def _grounded(self, row: Conversation, entities: list[int], query: Any, hidden: Collection[int]) -> Conversation:
        store, names = self.index.store, self.subjects.names
        if row.facts:
            return replace(row, entities=names(entities), facts=self._own_facts(row.facts, query), fact_entities=None)
        everywhere = not entities and row.entities is None and not self._is_papers
        facts = self._search(query, entities, everywhere)
        if everywhere and hidden:
            facts = facts[[owner not in hidden for owner in store.owners(facts)]]
        owners = store.owners(facts) if everywhere or len(entities) > 1 or self._config.name_facts else []
        if len(entities) > self._config.top_k:  # the branches of a chain: only those whose facts were taken
            entities = list(dict.fromkeys(owner for owner in owners if store.names[owner][0]))
        labels = names(owners) if self._config.name_facts or not self._is_papers else []
        texts = list(map(store.text, facts.tolist()))
        return replace(row, entities=names(entities), facts=texts, fact_entities=labels if any(labels) else None)

    def ground_all(self, rows: Sequence[Conversation], hidden: Collection[int] = ()) -> list[Conversation]:
        """The rows with their entities and their best facts. Responses and gold facts are never looked at.

        A search of all facts leaves out those of the `hidden` entities.
        """
        entities, asked = [], []
        for row in rows:  # in one pass, while the linker still remembers the row's turns
            entities.append(self.subjects.entities(row))
            asked.append(self._query(row, entities[-1]))
        queries = self.index.retriever.encode(asked)
        return [self._grounded(*each, hidden) for each in zip(rows, entities, queries)]

    def ground(self, row: Conversation) -> Conversation:
        return self.ground_all([row])[0]

    def gold_counts(self, row: Conversation) -> tuple[int, int]:
        """How many of a grounded row's gold facts are among its facts, if only in part; and how many it has."""
        found, gold = {entity_key(fact) for fact in row.facts or ()}, dict.fromkeys(row.gold_facts or ())
        return sum(any(entity_key(piece) in found for piece in self.pieces([fact])) for fact in gold), len(gold)
