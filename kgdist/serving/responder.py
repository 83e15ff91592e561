"""Replies and scores from facts, by a trained model or by quoting. It needs no launcher and no DeepSpeed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from kgdist.config import BY_WORDS, CROSS_ENCODER, Config
from kgdist.data.dataset import MANIFEST, Dataset
from kgdist.errors import KgdistError
from kgdist.extras import has_modules
from kgdist.files import fingerprint
from kgdist.inputs.json_rows import converted
from kgdist.inputs.readers import given_facts
from kgdist.knowledge.fact_cache import index_facts
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.store import FactStore, build_store
from kgdist.knowledge.subjects import Subjects
from kgdist.models.card import read_card, with_check
from kgdist.models.checker.judge import checker_fingerprint
from kgdist.progress import notice
from kgdist.records import NO_HABITS, Citation, Conversation, Fact, RawConversation, Reply
from kgdist.reranking.checking import Checker
from kgdist.reranking.choice import Chooser, listed
from kgdist.reranking.nbest import Hypothesis, NBestRow
from kgdist.reranking.weights import NEVER, Weights, read_weights
from kgdist.serving import tokens
from kgdist.settings import Layer, as_tree, build_config
from kgdist.text import count_words, well_formed

if TYPE_CHECKING:
    from kgdist.serving.proposer import Proposer

Facts = str | Path | Iterable[str | Path] | Iterable[Fact]
_UNTUNED_LAMBDA = 0.5  # for a reverse model that comes without weights
_INDEX_SETTINGS = ("retriever", "language", "encoder")
_PASSAGE_WORDS = 180  # without a model, facts are cut to what a small encoder reads whole
_CHOICES = 4  # passages that the check ranks, even for a model that reads fewer
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Answer:
    text: str
    log_prob: float  # log P(R | S, F); 0 without a model
    entities: list[str]  # those linked, the latest mention first
    facts: list[str]  # those retrieved, the nearest first; none means that the reply is not grounded
    fact_weights: list[float]  # how much the model drew on each; empty if it reads no facts
    declined: bool = False  # the text is then `decode.fallback`, and `log_prob` that of the reply withheld
    citations: list[Citation] = field(default_factory=list)


def _checked(row: Conversation) -> Conversation:
    """Rows from a program get the checks and the cleaning that rows from a file do."""
    given = {name: well_formed(getattr(row, name)) for name in RawConversation.__struct_fields__}
    return converted(given, RawConversation, "a conversation").clean()


def _row(
    context: str | Sequence[str], entities: Sequence[str] | None, facts: Sequence[str] | None, system: str | None = None
) -> Conversation:
    def as_list(value: Any) -> Any:
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value

    return _checked(Conversation(as_list(context), entities=as_list(entities), facts=as_list(facts), system=system))


def _quoting_config(layers: Sequence[Layer]) -> Config:
    """With a dense retriever and a cross-encoder, if their extra is installed and the facts are in English."""
    asked = build_config(*layers)
    by_meaning = has_modules("sentence_transformers") and asked.knowledge.language.lower() == "english"
    if not (by_meaning or asked.decode.checker):
        notice("matching words alone, which answers fewer questions; for English, the extra `pretrained` does better")
    config = build_config(
        {"knowledge": {"retriever": "dense" if by_meaning else "lexical", "top_k": _CHOICES}}, *layers
    )
    checker = CROSS_ENCODER if by_meaning else BY_WORDS
    return replace(config, decode=with_check(replace(config.decode, check=True), True, checker, "english"))


def _model_config(model: str | Path, layers: Sequence[Layer]) -> Config:
    card = read_card(model)
    config = build_config({"knowledge": as_tree(card.knowledge), "decode.beam_size": 10}, card.defaults, *layers)
    return replace(config, decode=replace(card, knowledge=config.knowledge).decoding(config.decode))


def _is_a_passage(text: str) -> bool:
    return len(text) <= 10 * _PASSAGE_WORDS and count_words(text) <= _PASSAGE_WORDS


def _best_facts(row: Conversation, own: NBestRow, count: int) -> tuple[Conversation, NBestRow]:
    """The check has ranked the facts that a search of all found. A subject's keep the order that a model knows."""
    if row.entities or not (row.origins and own.evidence):
        return row, own
    order = list(dict.fromkeys([*own.evidence.facts, *range(len(own.facts))]))[:count]
    by_fact = {name: getattr(own, name) for name in ("facts", "fact_entities", "origins")}
    ordered: dict[str, Any] = {name: [values[n] for n in order] for name, values in by_fact.items() if values}
    parts = [[order.index(place) for place in part if place in order] for part in own.evidence.parts]
    evidence = replace(own.evidence, facts=list(range(len(own.evidence.facts[:count]))), parts=parts)
    return replace(row, **ordered), replace(own, evidence=evidence, **ordered)


class Responder:
    def __init__(
        self,
        model: str | Path | None = None,
        facts: Facts = (),
        *,
        reverse: str | Path | None = None,
        weights: str | Path | None = None,
        settings: Layer | Sequence[Layer] = (),
        device: str | None = None,
    ) -> None:
        """`model` and `reverse` are runs or exports. `settings` are config keys, such as `{"decode.beam_size": 50}`.

        Linking and retrieval default to what the model's data was prepared with, and the beam to its own or 10.
        Without a model, replies are quotes.
        """
        layers = [settings] if isinstance(settings, Mapping) else settings
        if reverse and not model:
            raise KgdistError("a reverse model reranks what another model says, so it needs --model")
        self.config = config = _model_config(model, layers) if model else _quoting_config(layers)
        self._device, decode = str(device or config.device), config.decode
        self._proposer: Proposer | None = None
        if model:
            from kgdist.serving import proposer  # quoting by words needs no torch

            self._proposer = proposer.Proposer(model, reverse, decode, config.seed, self._device)
        self.export = self._proposer.export if self._proposer else None
        self._fits = self.export.tokenizer.fits_fact if self.export else _is_a_passage
        untuned = Weights(lambda_=_UNTUNED_LAMBDA if reverse else 0.0, gamma=decode.length_bonus)
        own = read_weights(weights) if weights else untuned
        own.require_fit(*self.models, self.checker, model or "quoting")
        if not model and build_config(*layers).decode.check is False:
            own = replace(own, threshold=-NEVER)
        self.chooser = Chooser(own, decode.fallback, config.knowledge.language)
        habits = self.export.card.habits if self.export else NO_HABITS
        self._checker = (
            Checker(decode.checker, config.knowledge.language, self._device, habits) if decode.check else None
        )
        self._has_cut = False
        self.use_facts(facts)

    @property
    def models(self) -> tuple[str, str]:
        """The fingerprints of the model and of the reverse one."""
        return self._proposer.fingerprints if self._proposer else ("", "")

    @property
    def checker(self) -> str:
        """Its name, or a trained one's fingerprint."""
        return checker_fingerprint(self.config.decode.checker) or self.config.decode.checker

    def _note_cutting(self) -> None:
        if self.export and not self._has_cut:
            self._has_cut, limit = True, self.export.tokenizer.config.max_fact_tokens
            notice(f"facts of over {limit} tokens (tokenizer.max_fact_tokens) are cut into pieces; nothing is lost")

    def _index(self, store: FactStore) -> FactIndex:
        if len(fitting := store.cut_to_fit(self._fits, entries=bool(self.export))) > len(store):
            self._note_cutting()
        return FactIndex.build(fitting, self.config.knowledge, device=self._device)

    def _prepared_index(self, dataset: Dataset) -> FactIndex:
        """As it is stored, if it was made for this tokenizer and this retriever."""
        manifest, index, knowledge = dataset.manifest, dataset.fact_index(self._device), self.config.knowledge
        same = all(getattr(manifest.knowledge, key) == getattr(knowledge, key) for key in _INDEX_SETTINGS)
        is_cut_to_fit = manifest.facts_fit and (not self.export or manifest.fingerprint == self.export.card.data)
        return index if same and is_cut_to_fit else self._index(index.store)

    def use_facts(self, facts: Facts) -> None:
        """Answer from these from now on: `Fact`s, facts files, or a prepared folder. No retraining is needed."""
        given: list[Any] = [facts] if isinstance(facts, str | Path) else list(facts)
        knowledge, export = self.config.knowledge, self.export
        if all(isinstance(fact, Fact) for fact in given):
            index = self._index(build_store(given_facts(given), knowledge))
        elif len(given) == 1 and (Path(given[0]) / MANIFEST).is_file():
            index = self._prepared_index(Dataset(given[0]))
        else:
            cut = f"{export.tokenizer.fingerprint} {export.tokenizer.config.max_fact_tokens}" if export else "passages"
            index = index_facts(given, knowledge, self.config.reader, self._index, cut, self._device)
        ordinary = frozenset(export.card.ordinary_words.split() if export else ())
        choices = _CHOICES if export and self._checker else 0
        self._grounder = Grounder(index, Subjects(index.store, knowledge, ordinary), self._fits, not export, choices)

    def passages(self) -> Iterator[Fact]:
        """Its facts, as they were cut for it."""
        store = self._grounder.index.store
        return map(store.fact, range(len(store)))

    @property
    def fingerprint(self) -> str:
        """Of all that its replies depend on."""
        store, config = self._grounder.index.store, self.config
        arrays = (getattr(store, one.name) for one in fields(store))
        facts = [store.names, *(array.ravel().data for array in arrays if isinstance(array, np.ndarray))]
        decode = self._proposer.config if self._proposer else config.decode
        decode = replace(decode, checker=self.checker)
        return fingerprint([facts, self.models, self.chooser.weights, config.knowledge, decode, config.seed])

    def link(self, context: str | Sequence[str]) -> list[str]:
        """The entities that a context is about, the latest mention first."""
        subjects = self._grounder.subjects
        return subjects.names(subjects.entities(_row(context, None, None)))

    def _ground(self, rows: Sequence[Conversation]) -> list[Conversation]:
        if not all(self._fits(fact) for row in rows for fact in row.facts or ()):
            self._note_cutting()
        none: dict[str, Any] = {"facts": [], "fact_entities": None, "origins": None}
        pairs = zip(rows, self._grounder.ground_all(rows))
        grounded = [replace(found, **none) if row.facts == [] else found for row, found in pairs]
        return self.export.fitted(grounded) if self.export else grounded

    def _lists(self, rows: Sequence[Conversation]) -> list[NBestRow]:
        """Link, retrieve, rank the facts, search, and work out the features."""
        grounded = self._ground(rows)
        lists = list(map(listed, grounded))
        if self._checker:
            ranked = map(
                _best_facts, grounded, self._checker.with_evidence(lists), itertools.repeat(self.config.knowledge.top_k)
            )
            grounded, lists = map(list, zip(*ranked))
        if self._proposer:
            needs_all = self._checker or self.chooser.weights.lambda_ or self.chooser.weights.gamma
            lists = self._proposer.filled(lists, grounded, None if needs_all else 1)
        return list(map(self._checker.with_support, lists)) if self._checker else lists

    def lists(self, rows: Iterable[Conversation]) -> Iterator[NBestRow]:
        """Each row's candidates with their features, in order, found in batches. One without an id gets its number."""
        remaining, number = map(_checked, rows), itertools.count()
        while batch := list(itertools.islice(remaining, ROWS_AT_ONCE)):
            for row, place in zip(self._lists(batch), number):
                yield replace(row, id=place) if row.id == "" else row

    def with_candidate(self, row: NBestRow, reply: str) -> NBestRow:
        """One of `lists`, with a reply from elsewhere as its only candidate, checked as a model's is."""
        row = replace(row, hypotheses=[Hypothesis(reply, 0.0, count_words(reply))])
        return self._checker.with_support(row) if self._checker else row

    def replies(self, rows: Iterable[Conversation]) -> Iterator[Reply]:
        """A reply to each row, in order, searched in batches. A row without an id gets its number."""
        return map(self.chooser.reply, self.lists(rows))

    def reply(
        self,
        context: str | Sequence[str],
        *,
        entities: Sequence[str] | None = None,
        facts: Sequence[str] | None = None,
        system: str | None = None,
    ) -> Answer:
        """Answer one context, oldest turn first. `entities` stand in for linking, and `facts` for retrieval."""
        [row] = self._lists([_row(context, entities, facts, system)])
        reply, log_prob, weights = self.chooser.reply(row), 0.0, list[float]()
        if self._proposer:
            log_prob = self.chooser.weights.best(self.chooser.candidates(row) or row.hypotheses).log_prob
            weights = self._proposer.fact_weights(reply)
        return Answer(reply.reply, log_prob, reply.entities, reply.facts, weights, reply.declined, reply.citations)

    def scores(
        self,
        context: str | Sequence[str],
        replies: Sequence[str],
        *,
        entities: Sequence[str] | None = None,
        facts: Sequence[str] | None = None,
        system: str | None = None,
    ) -> list[float]:
        """log P(R | S, F) of each of several replies to one context."""
        if not self._proposer:
            raise KgdistError("scores are a model's, and this responder has none")
        [row] = self._ground([_row(context, entities, facts, system)])
        if self._checker and not row.entities:
            row, _ = _best_facts(row, self._checker.with_evidence([listed(row)])[0], self.config.knowledge.top_k)
        return self._proposer.scores(row, well_formed([replies] if isinstance(replies, str) else list(replies)))

    def count_tokens(self, text: str) -> int:
        return tokens.count_tokens(self.export, text)

    def first_tokens(self, text: str, count: int) -> str:
        return tokens.first_tokens(self.export, text, count)

    def prompt_tokens(self, reply: Reply) -> int:
        return tokens.prompt_tokens(self.export, reply)
