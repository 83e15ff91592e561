"""Replies and scores from a trained model and its facts. It needs no launcher and no DeepSpeed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import Identity
from kgdist.data.dataset import MANIFEST, Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.search import Searcher
from kgdist.files import fingerprint
from kgdist.inputs.json_rows import converted
from kgdist.inputs.readers import given_facts
from kgdist.knowledge.fact_cache import index_facts
from kgdist.knowledge.grounding import Grounder, Subjects
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.store import FactStore, build_store
from kgdist.models.export import load_export
from kgdist.models.scoring import score_examples
from kgdist.progress import notice
from kgdist.records import Conversation, Fact, RawConversation, Reply
from kgdist.reranking.generation import n_best_row, with_reverse_scores
from kgdist.reranking.rerank import Weights, read_weights, reply_of
from kgdist.serving import tokens
from kgdist.settings import as_tree, build_config
from kgdist.text import well_formed

Facts = str | Path | Iterable[str | Path] | Iterable[Fact]
_UNTUNED_LAMBDA = 0.5  # for a reverse model that comes without weights
_INDEX_SETTINGS = ("retriever", "language", "encoder")
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Answer:
    text: str
    log_prob: float  # log P(R | S, F)
    entities: list[str]  # those linked, the latest mention first
    facts: list[str]  # those retrieved, the nearest first; none means that the reply is not grounded
    fact_weights: list[float]  # how much the model drew on each; empty if it reads no facts
    declined: bool = False  # the text is then `decode.fallback`, and `log_prob` that of the reply withheld


def _checked(row: Conversation) -> Conversation:
    """Rows from a program get the checks and the cleaning that rows from a file do."""
    fields = {name: well_formed(getattr(row, name)) for name in RawConversation.__struct_fields__}
    return converted(fields, RawConversation, "a conversation").clean()


def _row(context: str | Sequence[str], entities: Sequence[str] | None, facts: Sequence[str] | None) -> Conversation:
    def listed(value: Any) -> Any:
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value

    return _checked(Conversation(listed(context), entities=listed(entities), facts=listed(facts)))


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

        Linking and retrieval default to what the model's data was prepared with, and the beam to its own or 10.
        """
        layers = [settings] if isinstance(settings, Mapping) else settings
        where = device or claim_device(Identity(), build_config(*layers).device)
        self.export = load_export(model, where).require_direction(reverse=False)
        self._reverse = load_export(reverse, where).require_direction(reverse=True) if reverse else None
        card = self.export.card
        self.config = build_config(
            {"knowledge": as_tree(card.knowledge), "decode.beam_size": 10}, card.defaults, *layers
        )
        untuned = Weights(lambda_=_UNTUNED_LAMBDA if reverse else 0.0, gamma=self.config.decode.length_bonus)
        self._weights = read_weights(weights) if weights else untuned
        self._weights.check(self.export.fingerprint, self._reverse.fingerprint if self._reverse else "", model)
        decode, self._fits = card.decoding(self.config.decode), self.export.tokenizer.fits_fact
        self._searcher = Searcher(self.export.model, self.export.tokenizer, decode, self.config.seed)
        self._has_cut = False
        self.use_facts(facts)

    def _note_cutting(self) -> None:
        if not self._has_cut:
            self._has_cut, limit = True, self.export.tokenizer.config.max_fact_tokens
            notice(f"facts of over {limit} tokens (tokenizer.max_fact_tokens) are cut into pieces; nothing is lost")

    def _index(self, store: FactStore) -> FactIndex:
        if len(index := FactIndex.build(store, self.config.knowledge, self._fits)) > len(store):
            self._note_cutting()
        return index

    def _prepared_index(self, dataset: Dataset) -> FactIndex:
        """As it is stored, if it was made for this tokenizer and this retriever."""
        manifest, index, knowledge = dataset.manifest, dataset.fact_index(), self.config.knowledge
        same = all(getattr(manifest.knowledge, key) == getattr(knowledge, key) for key in _INDEX_SETTINGS)
        is_cut_to_fit = manifest.facts_fit and manifest.fingerprint == self.export.card.data
        return index if same and is_cut_to_fit else self._index(index.store)

    def use_facts(self, facts: Facts) -> None:
        """Answer from these from now on: `Fact`s, facts files, or a prepared folder. No retraining is needed."""
        given: list[Any] = [facts] if isinstance(facts, str | Path) else list(facts)
        knowledge, tokenizer = self.config.knowledge, self.export.tokenizer
        if all(isinstance(fact, Fact) for fact in given):
            index = self._index(build_store(given_facts(given), knowledge))
        elif len(given) == 1 and (Path(given[0]) / MANIFEST).is_file():
            index = self._prepared_index(Dataset(given[0]))
        else:
            model = f"{tokenizer.fingerprint} {tokenizer.config.max_fact_tokens}"
            index = index_facts(given, knowledge, self.config.reader, self._index, model)
        subjects = Subjects(index.store, knowledge, frozenset(self.export.card.ordinary_words.split()))
        self._grounder = Grounder(index, subjects, self._fits)

    @property
    def fingerprint(self) -> str:
        """Of all that its replies depend on."""
        store, config = self._grounder.index.store, self.config
        facts = store.names, store.first_fact.data, store.text_offsets.data, store.text_bytes.data
        models = self.export.fingerprint, self._reverse and self._reverse.fingerprint, self._weights
        return fingerprint([facts, models, config.knowledge, self._searcher.config, config.seed])

    def link(self, context: str | Sequence[str]) -> list[str]:
        """The entities that a context is about, the latest mention first."""
        subjects = self._grounder.subjects
        return subjects.names(subjects.entities(_row(context, None, None)))

    def _ground(self, rows: Sequence[Conversation]) -> list[Conversation]:
        if not all(self._fits(fact) for row in rows for fact in row.facts or ()):
            self._note_cutting()
        pairs = zip(rows, self._grounder.ground_all(rows))
        return [replace(found, facts=[], fact_entities=None) if row.facts == [] else found for row, found in pairs]

    def _answer(self, grounded: Sequence[Conversation]) -> Iterator[tuple[Reply, float]]:
        decode, reranks = self.config.decode, self._weights.lambda_ or self._weights.gamma
        found = list(self._searcher.search(grounded, None if reranks else 1))
        lists: Iterator[Any] = map(n_best_row, grounded, found, itertools.repeat(decode.decline_above))
        lists = with_reverse_scores(self._reverse, lists) if self._reverse else lists
        for given, own, row in zip(grounded, found, lists):
            reply = reply_of(row, best := self._weights.choose(row), decode.fallback)
            reply.fact_entities = given.fact_entities or []
            reply.cut_short = any(one.text == reply.reply and self._searcher.is_at_limit(one) for one in own)
            yield reply, best.log_prob

    def count_tokens(self, text: str) -> int:
        return tokens.count_tokens(self.export, text)

    def first_tokens(self, text: str, count: int) -> str:
        return tokens.first_tokens(self.export, text, count)

    def prompt_tokens(self, reply: Reply) -> int:
        return tokens.prompt_tokens(self.export, reply)

    def replies(self, rows: Iterable[Conversation]) -> Iterator[Reply]:
        """A reply to each row, in order, searched in batches. A row without an id gets its number."""
        remaining, number = map(_checked, rows), itertools.count()
        while batch := list(itertools.islice(remaining, ROWS_AT_ONCE)):
            for (reply, _), place in zip(self._answer(self._ground(batch)), number):
                reply.id = place if reply.id == "" else reply.id
                yield reply

    def reply(
        self, context: str | Sequence[str], *, entities: Sequence[str] | None = None, facts: Sequence[str] | None = None
    ) -> Answer:
        """Answer one context, oldest turn first. `entities` stand in for linking, and `facts` for retrieval."""
        [row] = self._ground([_row(context, entities, facts)])
        [(reply, log_prob)] = self._answer([row])
        said = encode_rows([replace(row, response="" if reply.declined else reply.reply)], self.export.tokenizer)
        weights = self.export.model.fact_weights(said)[0]
        return Answer(reply.reply, log_prob, reply.entities, reply.facts, weights, reply.declined)

    def scores(
        self,
        context: str | Sequence[str],
        replies: Sequence[str],
        *,
        entities: Sequence[str] | None = None,
        facts: Sequence[str] | None = None,
    ) -> list[float]:
        """log P(R | S, F) of each of several replies to one context."""
        [row] = self._ground([_row(context, entities, facts)])
        rows = [replace(row, response=well_formed(one)) for one in ([replies] if isinstance(replies, str) else replies)]
        return score_examples(self.export.model, encode_rows(rows, self.export.tokenizer)).tolist()
