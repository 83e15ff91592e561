"""Perplexity on held-out rows, and the controls that show whether a model uses its facts."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import UNK
from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import interval, resampled_sums
from kgdist.evaluation.controls import apply_control
from kgdist.models.export import Export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from kgdist.text import count_words

_RESAMPLES = 1_000


class Perplexity(msgspec.Struct):
    perplexity: float  # per token, EOS included
    interval: tuple[float, float]  # 95%, by resampling rows
    word_perplexity: float  # per word, EOS included; comparable across tokenizers if no token is unknown
    unknown_rate: float  # per cent of tokens
    loss: float
    examples: int
    tokens: int
    words: int
    control: str
    own_data: bool = True  # whether the rows were held out from the model's own training data


def exp_or_inf(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def perplexity(export: Export, rows: Sequence[Conversation], control: str = "none", seed: int = 0) -> Perplexity:
    if not (rows := [row for row in rows if row.answerable is not False and row.response and row.response.strip()]):
        raise KgdistError("no row of this split has a response to score")
    rows = export.fitted(apply_control(rows, control, seed, export.card.knowledge.language))
    reverse, whole = export.card.reverse, export.card.model.reverse_target == "history"
    examples = encode_rows(rows, export.tokenizer)
    if reverse:
        examples = examples.for_task("reverse", np.arange(len(rows)), export.card.model.reverse_target)
    targets = [" ".join(row.context[None if whole else -1 :]) if reverse else row.response or "" for row in rows]
    losses = -score_examples(export.model, examples)
    sums = resampled_sums(np.column_stack([losses, examples.target.lengths + 1]), _RESAMPLES, seed)
    low, high = map(exp_or_inf, interval(sums[:, 0] / sums[:, 1]))
    total = float(losses.sum())
    tokens, words = len(examples.target.values) + len(rows), sum(map(count_words, targets)) + len(rows)
    unknown = 100 * int((examples.target.values == UNK).sum()) / tokens
    return Perplexity(
        exp_or_inf(total / tokens),
        (low, high),
        exp_or_inf(total / words),
        unknown,
        total / tokens,
        len(rows),
        tokens,
        words,
        control,
    )
