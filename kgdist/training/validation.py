"""Dev loss of each task of a run, shared out over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from torch import nn

from kgdist.cluster.group import Group
from kgdist.config import Config, DecodeConfig, Variant
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Examples, encode_rows
from kgdist.decoding.search import Searcher
from kgdist.models.protocol import Model
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation

_SAMPLES = 4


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
def _evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        yield
    finally:
        model.train()


class Validator:
    def __init__(self, dataset: Dataset, variant: Variant, config: Config, group: Group) -> None:
        self._group, self._tokenizer = group, dataset.tokenizer
        self._shares: dict[str, Examples] = {}
        self._shown: list[Conversation] = []
        for mix in variant.mix:
            rows = (
                [row for row in dataset.rows(mix.corpus, "dev") if row.response]
                if dataset.has(mix.corpus, "dev")
                else []
            )
            examples = encode_rows(rows, self._tokenizer)
            if size := examples.task_size(mix.task):
                chosen = np.random.default_rng(config.seed).permutation(size)[: config.train.validation_rows]
                mine = chosen[group.me.rank :: group.me.size]
                self._shares[mix.stream] = examples.for_task(mix.task, mine, config.model.reverse_target)
            if mix.stream == variant.stop_on:
                shown = rows[:: max(1, len(rows) // _SAMPLES)][:_SAMPLES]
                swapped = [Conversation([row.response or ""], " ".join(row.context[-1:])) for row in shown]
                self._shown = swapped if mix.task == "reverse" else shown

    def losses(self, model: Model) -> dict[str, DevLoss]:
        """By stream; those without dev rows are absent. All ranks call this together."""
        results = {}
        with _evaluating(model):
            for stream, share in self._shares.items():
                total, tokens = self._group.sum(
                    -float(score_examples(model, share).sum()), len(share.target.values) + len(share)
                )
                results[stream] = DevLoss(total / tokens, round(tokens))
        return results

    def samples(self, model: Model) -> list[Sample]:
        if not self._shown:
            return []
        with _evaluating(model):
            found = list(
                Searcher(model, self._tokenizer, DecodeConfig(method="greedy", precision="fp32")).search(self._shown)
            )
            answered = [replace(row, response=best[0].text) for row, best in zip(self._shown, found)]
            weights = model.fact_weights(encode_rows(answered, self._tokenizer))
        return [Sample(row, best[0].text, own) for row, best, own in zip(self._shown, found, weights)]
