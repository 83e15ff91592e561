"""Dev loss of each task of a run, and figures of its replies, shared out over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from kgdist.cluster.group import Group
from kgdist.config import Config, DecodeConfig, EvaluateConfig, Variant
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Examples, encode_rows
from kgdist.decoding.search import Searcher
from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import spread
from kgdist.evaluation.metrics import measure
from kgdist.models.card import ModelCard
from kgdist.models.protocol import Model
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation, Reply
from kgdist.reranking.checking import Checker
from kgdist.reranking.choice import Chooser, listed, with_hypotheses
from kgdist.reranking.weights import Weights
from kgdist.training.batches.claims import ClaimMaker
from kgdist.training.engines.protocol import Engine

_SAMPLES = 4
_USUAL_DECODE_ROWS = 200
_LOGGED = (
    "accuracy",
    "wrong",
    "true_declines",
    "false_declines",
    "bleu",
    "knowledge_f1",
    "faithfulness",
    "number_recall",
    "number_precision",
    "declined",
    "length",
)
_GREEDY = DecodeConfig(method="greedy", precision="fp32")


@dataclass(frozen=True)
class DevLoss:
    loss: float
    tokens: int


@dataclass(frozen=True)
class Sample:
    row: Conversation
    reply: str
    fact_weights: list[float]


@contextmanager
def _evaluating(engine: Engine) -> Iterator[Model]:
    """All ranks enter together, each with any amount of work, and exchange their results afterwards."""
    try:
        with engine.gathering():
            yield engine.model.eval()
    finally:
        engine.model.train()


def _figures(replies: list[Reply], language: str) -> dict[str, float]:
    values = measure(replies, EvaluateConfig(resamples=0), language=language, overlaps=False).values if replies else {}
    return {name: values[name] for name in _LOGGED if name in values}


def _require_figure(name: str, rows: list[Conversation], language: str) -> None:
    """If even the dev responses cannot be scored by it, no step could be told from another."""
    chooser = Chooser(Weights(), "", language)
    people = [replace(chooser.reply(listed(row)), reply=row.response or "", declined=False) for row in rows]
    if name != "perplexity" and name not in _figures(people, language):
        raise KgdistError(f"train.best_by is {name}, but the dev rows lack the responses, facts or numbers for it")


class Validator:
    def __init__(self, dataset: Dataset, variant: Variant, config: Config, group: Group) -> None:
        self._group, self._tokenizer = group, dataset.tokenizer
        self._shares: dict[str, Examples] = {}
        self._shown: list[Conversation] = []
        self._decoded: list[Conversation] = []
        self._greedy = replace(_GREEDY, check=config.decode.check, checker=config.decode.checker)
        self._language = dataset.manifest.knowledge.language
        for mix in variant.mix:
            dev = dataset.rows(mix.corpus, "dev") if dataset.has(mix.corpus, "dev") else []
            dev = [row for row in dev if row.response or row.answerable is False]
            rows = [row for row in dev if row.answerable is not False]
            examples = encode_rows(rows, self._tokenizer)
            if size := examples.task_size(mix.task):
                chosen = np.random.default_rng(config.seed).permutation(size)[: config.train.validation_rows]
                mine = chosen[group.me.rank :: group.me.size]
                self._shares[mix.stream] = examples.for_task(mix.task, mine, config.model.reverse_target)
                if config.model.judges:  # dev rows lend each other their replies
                    claims = ClaimMaker(examples, self._tokenizer, self._language)
                    self._shares[mix.stream] = (
                        claims(self._shares[mix.stream], mine) if len(mine) else examples.take(mine)
                    )
            if mix.stream == variant.stop_on and not config.model.judges:
                if mix.task == "reverse":
                    dev = rows = [Conversation([row.response or ""], " ".join(row.context[-1:])) for row in rows]
                is_wanted = config.train.best_by != "perplexity" or len(rows) < len(dev)
                self._decoded = spread(dev, config.train.decode_rows or _USUAL_DECODE_ROWS * is_wanted)
                self._shown = spread(rows, _SAMPLES)
        _require_figure(config.train.best_by, self._decoded, self._language)

    def losses(self, engine: Engine) -> dict[str, DevLoss]:
        """By stream; those without dev rows are absent. All ranks call this together."""
        results = {}
        for stream, share in self._shares.items():
            with _evaluating(engine) as model:
                own = -float(score_examples(model, share).sum())
            total, tokens = self._group.sum(own, len(share.target.values) + len(share))
            results[stream] = DevLoss(total / tokens, round(tokens))
        return results

    def figures(self, engine: Engine, card: ModelCard) -> dict[str, float]:
        """Of greedy replies to some dev rows, if that is asked for. All ranks call this together."""
        if not self._decoded:
            return {}
        mine, config = self._decoded[self._group.me.rank :: self._group.me.size], card.decoding(self._greedy)
        with _evaluating(engine) as model:
            searcher = Searcher(model, self._tokenizer, config)
            lists = [with_hypotheses(listed(row), own, searcher) for row, own in zip(mine, searcher.search(mine))]
        if config.check:
            lists = Checker(config.checker, self._language, str(self._group.device), card.habits)(lists)
        own = list(map(Chooser(Weights(), config.fallback, self._language).reply, lists))
        return _figures([reply for replies in self._group.gather(own) for reply in replies], self._language)

    def samples(self, engine: Engine) -> list[Sample]:
        """Rank 0 makes them, unless each token would gather the whole model again. All ranks call this together."""
        if engine.own_slices():
            return []
        with _evaluating(engine) as model:
            if not (self._shown and self._group.leader):
                return []
            found = list(Searcher(model, self._tokenizer, _GREEDY).search(self._shown))
            answered = [replace(row, response=best[0].text) for row, best in zip(self._shown, found)]
            weights = model.fact_weights(encode_rows(answered, self._tokenizer))
        return [Sample(row, best[0].text, own) for row, best, own in zip(self._shown, found, weights)]
