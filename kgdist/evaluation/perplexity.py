"""Perplexity on held-out rows, and the controls that show whether a model uses its facts."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import UNK
from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import interval, resampled_sums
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


def exp_or_inf(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def with_wrong_facts(rows: Sequence[Conversation], seed: int) -> list[Conversation]:
    """Give each row that has facts those of a random row about other entities."""
    donors = [row for row in rows if row.facts]
    order = np.random.default_rng(seed).permutation(len(donors)).tolist()
    swapped = []
    for number, row in enumerate(rows):
        if row.facts:
            own = set(row.entities or ())
            others = (donors[order[(number + step) % len(order)]] for step in range(len(order)))
            fitting = (d for d in others if own.isdisjoint(d.entities or ()) and set(d.facts or ()) != set(row.facts))
            if (donor := next(fitting, None)) is None:
                raise KgdistError(f"wrong facts need rows about another entity, and row {row.id} has no such partner")
            row = replace(row, facts=donor.facts)
        swapped.append(row)
    return swapped


def apply_control(rows: Sequence[Conversation], control: str, seed: int) -> list[Conversation]:
    if control == "wrong-facts":
        return with_wrong_facts(rows, seed)
    return [replace(row, facts=[]) for row in rows] if control == "no-facts" else list(rows)


def perplexity(export: Export, rows: Sequence[Conversation], control: str = "none", seed: int = 0) -> Perplexity:
    rows = apply_control([row for row in rows if row.response and row.response.strip()], control, seed)
    if not rows:
        raise KgdistError("no row of this split has a response to score")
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
