"""From a conversation to its facts: link, then retrieve. `prepare`, `respond`, `chat` and the API all come here."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from kgdist.knowledge.dense import DenseRetriever
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.knowledge.retrieval import Ranking
from kgdist.knowledge.subjects import Subjects
from kgdist.knowledge.turns import reader_of
from kgdist.records import Conversation, Origin
from kgdist.text import entity_key, sentences

_ALIKE, _LOOKED_AT = 3, 6  # how many facts of one form come before all others; among how many times k
# Of the last turn and the two before it: in a search for a follow-up, and for a turn that only may be one.
_FOLLOW_UP_WEIGHTS, _TOPIC_WEIGHTS = (1.0, 0.6, 0.9), (1.0, 0.5, 0.3)
_TOPIC_CHARACTERS = 400  # of each of those two
_SPELT_ALIKE = 0.3  # a FAQ entry that the retriever has passed over needs a wording so like the question


@dataclass
class _Asked:
    row: Conversation
    entities: list[int]
    text: str
    topic: list[Any]  # earlier turns, and then their queries
    query: Any = None
    widened: Any = None


class Grounder:
    def __init__(
        self,
        index: FactIndex,
        subjects: Subjects,
        fits: Callable[[str], bool] | None = None,
        hedges: bool = False,
        choices: int = 0,
    ) -> None:
        """`fits` says whether the model can read a fact whole. A row's own facts are cut into pieces that do.

        One that `hedges` searches each turn both with its topic and without, for a check to choose among the results.
        Without a subject it finds at least so many `choices`, for the same end.
        """
        self._hedges, self._reader = hedges, reader_of(subjects.config.language)
        self.index, self.subjects, self._config, self._fits = index, subjects, subjects.config, fits
        self._choices = max(choices, self._config.top_k)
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

    def _related(self, query: Any, span: range, k: int) -> Ranking:
        found = self.index.retriever.search(query, [span], k)
        related = found.scores > self.index.retriever.unrelated
        return Ranking(found.facts[related], found.scores[related])

    def _of_entities(self, query: Any, entities: list[int]) -> Ranking:
        """Each of a few entities gets an equal share of the places. Facts of no entity compete with them all."""
        retriever, k = self.index.retriever, self._config.top_k
        spans = list(map(self.index.store.facts_of, entities))
        if len(spans) <= k and not self._is_papers:
            rankings = [self._varied(query, span, -(-k // len(spans))) for span in spans]
        else:
            rankings = [retriever.search(query, spans, k)]
        if self._of_no_entity:  # "What does it cost?" is likelier to be about the subject than about shipping
            found = self._related(query, self._of_no_entity, k)
            rankings.append(Ranking(found.facts, (found.scores + retriever.unrelated) / 2))
        if len(rankings) == 1:
            return rankings[0]
        facts, scores = zip(*((one.facts, one.scores) for one in rankings))
        return Ranking.best(np.concatenate(facts), np.concatenate(scores), k)

    def _topic(self, row: Conversation) -> list[str]:
        """The turns before the last that it is also to be searched with, the latest first."""
        is_wanted = len(row.context) > 1 and self._config.query == "last" and not self._is_papers
        is_wanted = is_wanted and (self._hedges or self._reader.follows_up(row.context[-1]))
        return [turn[:_TOPIC_CHARACTERS] for turn in row.context[-2:-4:-1]] if is_wanted else []

    def _without_subject(self, row: Conversation, query: Any, topic: Sequence[Any], span: range) -> dict[int, float]:
        """The facts with their scores, the best first."""
        queries = [query]
        if topic:
            follows_up = self._reader.follows_up(row.context[-1])
            weights = (_FOLLOW_UP_WEIGHTS if follows_up else _TOPIC_WEIGHTS)[: 1 + len(topic)]
            queries = [self.index.retriever.mixed([query, *topic], weights)]
            if self._hedges:
                queries.insert(follows_up, query)
        found: dict[int, float] = {}
        rankings = [self._related(one, span, self._choices) for one in queries] if span else []
        for in_turn in itertools.zip_longest(*(zip(one.facts.tolist(), one.scores.tolist()) for one in rankings)):
            for fact, score in filter(None, in_turn):
                found[fact] = max(score, found.get(fact, score))
        return found

    def _origin(self, number: int, score: float | None, asked_for: dict[str, float]) -> Origin:
        fact, retriever, closeness = self.index.store.fact(number), self.index.retriever, None
        if isinstance(retriever, DenseRetriever) and score is not None:
            closeness = round(float(retriever.closeness(np.array(score))), 4)
        return Origin(fact.source, fact.heading, fact.lead, bool(fact.questions and fact.heading), closeness, asked_for)

    def _grounded(self, asked: _Asked, hidden: Collection[int], origins: bool) -> Conversation:
        store, names, row, entities = self.index.store, self.subjects.names, asked.row, asked.entities
        if origins and row.context:
            named = self.subjects.entities(Conversation(row.context[-1:])) if row.facts and not entities else entities
            question = self.subjects.without_names(row.context[-1], set(named)) if named else row.context[-1]
            row = replace(row, question=None if question == row.context[-1] else question)
        if row.facts:
            own = self._own_facts(row.facts, asked.widened)
            return replace(row, entities=names(entities), facts=own, fact_entities=None, origins=None)
        everywhere = not entities and row.entities is None and not self._is_papers
        spans = [range(len(store)) if everywhere else self._of_no_entity, *map(store.facts_of, entities)]
        if entities:
            ranking = self._of_entities(asked.widened, entities)
            found = dict(zip(ranking.facts.tolist(), ranking.scores.tolist()))
        else:
            found = self._without_subject(row, asked.query, asked.topic, spans[0])
        entry = self.index.entries.best(asked.text, asked.query, spans) if len(self.index.entries) else None
        if entry and asked.topic and self._reader.follows_up(asked.text) and entry[0] != next(iter(found), None):
            entry = None  # "What does that cost?" is worded like every entry on a price
        is_near = entry and (entry[0] in found or entry[1]["spelling"] > _SPELT_ALIKE)
        facts = list(dict.fromkeys([entry[0], *found] if entry and is_near else found))
        facts = facts[: self._config.top_k if entities else self._choices]
        if everywhere and hidden:
            facts = [fact for fact, owner in zip(facts, store.owners(np.array(facts))) if owner not in hidden]
        owners = store.owners(np.array(facts)) if everywhere or len(entities) > 1 or self._config.name_facts else []
        if len(entities) > self._config.top_k:  # the branches of a chain: only those whose facts were taken
            entities = list(dict.fromkeys(owner for owner in owners if store.names[owner][0]))
        labels = names(owners) if self._config.name_facts or not self._is_papers else []
        signs = dict([entry] if entry else [])
        return replace(
            row,
            entities=names(entities),
            facts=list(map(store.text, facts)),
            fact_entities=labels if any(labels) else None,
            origins=[self._origin(fact, found.get(fact), signs.get(fact, {})) for fact in facts] if origins else None,
        )

    def ground_all(
        self, rows: Sequence[Conversation], hidden: Collection[int] = (), origins: bool = True
    ) -> list[Conversation]:
        """The rows with their entities and their best facts. Responses and gold facts are never looked at.

        A search of all facts leaves out those of the `hidden` entities. Rows to train on need no `origins`.
        """
        asked, retriever = [], self.index.retriever
        for row in rows:  # in one pass, while the linker still remembers the row's turns
            entities = self.subjects.entities(row)
            topic = [] if entities or row.facts else self._topic(row)
            asked.append(_Asked(row, entities, self._query(row, entities), topic))
        encoded = iter(retriever.encode([text for one in asked for text in (one.text, *one.topic)]))
        for one in asked:
            one.query, *one.topic = itertools.islice(encoded, 1 + len(one.topic))
        narrow = [one for one in asked if one.entities or one.row.facts]  # among few facts, like words must do
        for one, widened in zip(narrow, retriever.widened([one.query for one in narrow])):
            one.widened = widened
        return [self._grounded(one, hidden, origins) for one in asked]

    def ground(self, row: Conversation) -> Conversation:
        return self.ground_all([row])[0]

    def gold_counts(self, row: Conversation) -> tuple[int, int]:
        """How many of a grounded row's gold facts are in its facts, if only in part; and how many it has."""
        found, gold = {entity_key(fact) for fact in row.facts or ()}, dict.fromkeys(row.gold_facts or ())
        keys = ([entity_key(piece) for piece in self.pieces([fact])] for fact in gold)
        return sum(any(key in fact for key in own for fact in found) for own in keys), len(gold)
