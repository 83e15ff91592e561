"""Replies and scores from a trained model and its facts. It needs no launcher and no DeepSpeed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import Identity
from kgdist.config import as_tree, build_config
from kgdist.data.dataset import MANIFEST, Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.search import Searcher
from kgdist.knowledge.fact_cache import index_facts
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import build_index
from kgdist.models.export import load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation, Fact, RawConversation, Reply
from kgdist.reranking.generation import n_best_row, with_reverse_scores
from kgdist.reranking.rerank import Weights, read_weights, reply_of

Facts = str | Path | Iterable[str | Path] | Iterable[Fact]
_UNTUNED_LAMBDA = 0.5  # for a reverse model that comes without weights
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Answer:
    text: str
    log_prob: float  # log P(R | S, F)
    entities: list[str]  # those linked, the latest mention first
    facts: list[str]  # those retrieved, the nearest first; none means that the reply is not grounded
    fact_weights: list[float]  # how much the model drew on each; empty if it reads no facts


def _row(context: str | Sequence[str], entities: Sequence[str] | None, facts: Sequence[str] | None) -> Conversation:
    def listed(value: Any) -> Any:
        return value if value is None or isinstance(value, str) else list(value)

    return RawConversation(listed(context), entities=listed(entities), facts=listed(facts)).clean()


class Responder:
    def __init__(
        self,
        model: str | Path,
        facts: Facts = (),
        *,
        reverse: str | Path | None = None,
        weights: str | Path | None = None,
        settings: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        device: str | None = None,
    ) -> None:
        """`model` and `reverse` are runs or exports. `settings` are config keys, such as `{"decode.beam_size": 50}`.

        Linking and retrieval default to what the model's data was prepared with, and the beam to 10.
        """
        where = device or claim_device(Identity())
        self.export = load_export(model, where).require_direction(reverse=False)
        self._reverse = load_export(reverse, where).require_direction(reverse=True) if reverse else None
        card = self.export.card
        defaults = {
            "knowledge": as_tree(card.knowledge),
            "decode": {"beam_size": 10, "length_bonus": card.length_bonus},
        }
        self.config = build_config(defaults, *([settings] if isinstance(settings, Mapping) else settings))
        untuned = Weights(lambda_=_UNTUNED_LAMBDA if reverse else 0.0, gamma=self.config.decode.length_bonus)
        self._weights = read_weights(weights) if weights else untuned
        self._weights.check(self.export.fingerprint, self._reverse.fingerprint if self._reverse else "", model)
        self._searcher = Searcher(self.export.model, self.export.tokenizer, self.config.decode, self.config.seed)
        self.use_facts(facts)

    def use_facts(self, facts: Facts) -> None:
        """Answer from these from now on: `Fact`s, facts files, or a prepared folder. No retraining is needed."""
        given: list[Any] = [facts] if isinstance(facts, str | Path) else list(facts)
        if all(isinstance(fact, Fact) for fact in given):
            index = build_index(given, self.config.knowledge)
        elif len(given) == 1 and (Path(given[0]) / MANIFEST).is_file():
            index = Dataset(given[0]).fact_index()
        else:
            index = index_facts(given, self.config.knowledge, self.config.reader)
        self._grounder = Grounder(index, self.config.knowledge)

    def link(self, context: str | Sequence[str]) -> list[str]:
        """The entities that a context mentions, the latest first."""
        return self._grounder.names(self._grounder.entities(_row(context, None, None)))

    def _answer(self, rows: Sequence[Conversation]) -> Iterator[tuple[Reply, float]]:
        grounded = list(map(self._grounder.ground, rows))
        reranks = self._weights.lambda_ or self._weights.gamma
        lists: Iterator[Any] = map(n_best_row, grounded, self._searcher.search(grounded, None if reranks else 1))
        for row in with_reverse_scores(self._reverse, lists) if self._reverse else lists:
            best = self._weights.choose(row)
            yield reply_of(row, best.text), best.log_prob

    def replies(self, rows: Iterable[Conversation]) -> Iterator[Reply]:
        """A reply to each row, in order, searched in batches. A row without an id gets its number."""
        remaining, number = iter(rows), itertools.count()
        while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            for (reply, _), place in zip(self._answer(batch), number):
                reply.id = place if reply.id == "" else reply.id
                yield reply

    def reply(
        self, context: str | Sequence[str], *, entities: Sequence[str] | None = None, facts: Sequence[str] | None = None
    ) -> Answer:
        """Answer one context, oldest turn first. `entities` stand in for linking, and `facts` for retrieval."""
        [(reply, log_prob)] = self._answer([_row(context, entities, facts)])
        said = encode_rows([Conversation(reply.context, reply.reply, facts=reply.facts)], self.export.tokenizer)
        return Answer(reply.reply, log_prob, reply.entities, reply.facts, self.export.model.fact_weights(said)[0])

    def scores(
        self,
        context: str | Sequence[str],
        replies: Sequence[str],
        *,
        entities: Sequence[str] | None = None,
        facts: Sequence[str] | None = None,
    ) -> list[float]:
        """log P(R | S, F) of each of several replies to one context."""
        row = self._grounder.ground(_row(context, entities, facts))
        rows = [
            Conversation(row.context, reply, facts=row.facts)
            for reply in ([replies] if isinstance(replies, str) else replies)
        ]
        return score_examples(self.export.model, encode_rows(rows, self.export.tokenizer)).tolist()
