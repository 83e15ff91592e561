"""All automatic figures of a system's replies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import regex

from kgdist.config import EvaluateConfig
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import ORDER, Bleu, bleu_of, ngrams, nist_of
from kgdist.evaluation.bootstrap import interval, p_value, resampled_sums
from kgdist.progress import notice
from kgdist.records import Reply
from kgdist.text import count_words, fold, numbers, space_out

_WORD = regex.compile(r"\w+")
_ARTICLES = {"a", "an", "the"}

Additive = dict[str, tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]]


class Comparison(msgspec.Struct):
    baseline: float
    difference: float
    interval: tuple[float, float]
    p_value: float


class Figures(msgspec.Struct, kw_only=True):
    """Shares are from 0 to 100. A figure is None if the replies lack what it needs."""

    replies: int
    with_references: int | None = None  # the replies that BLEU and NIST rest on
    bleu: float | None = None
    nist: float | None = None
    distinct_1: float
    distinct_2: float
    entropy: float
    length: float
    knowledge_f1: float | None = None
    faithfulness: float | None = None
    numbers_said: int | None = None  # the numbers that faithfulness rests on
    number_recall: float | None = None
    number_precision: float | None = None
    declined: float | None = None
    bleu_signature: str
    intervals: dict[str, tuple[float, float]]
    against_baseline: dict[str, Comparison]


def _bag(text: str) -> Counter[str]:
    return Counter(word for word in _WORD.findall(space_out(fold(text))) if word not in _ARTICLES)


def knowledge_f1(reply: str, facts: Sequence[str]) -> float:
    """Word-overlap F1 with the nearest fact, ignoring case, punctuation and articles."""
    said = _bag(reply)
    return max(2 * (said & fact).total() / max(said.total() + fact.total(), 1) for fact in map(_bag, facts))


def _found(wanted: Sequence[str], texts: Sequence[str]) -> tuple[int, int]:
    """How many of the numbers in `wanted` occur in `texts`, and how many there are."""
    asked, there = numbers(" ".join(wanted)), set(numbers(" ".join(texts)))
    return sum(number in there for number in asked), len(asked)


def _ratio(sums: np.ndarray) -> np.ndarray:
    """A resample with nothing to count has no value."""
    return sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan)


def _percent(sums: np.ndarray) -> np.ndarray:
    return 100 * _ratio(sums)


def _additive(replies: Sequence[Reply], bleu: Bleu) -> Additive:
    """Each figure that is a function of summed counts: its counts by row, and the function."""
    ratios: dict[str, list[tuple[float, int]]] = {
        "length": [(count_words(row.reply), 1) for row in replies],
        "knowledge_f1": [(knowledge_f1(row.reply, row.facts), 1) if row.facts else (0, 0) for row in replies],
        "faithfulness": [_found([row.reply], [*row.facts, *row.context]) for row in replies],
        "number_recall": [_found(row.references, [row.reply]) for row in replies],
        "number_precision": [_found([row.reply], row.references) if row.references else (0, 0) for row in replies],
        "declined": [(row.declined, 1) for row in replies],
    }
    figures: Additive = {
        name: (np.array(counts), _ratio if name == "length" else _percent)
        for name, counts in ratios.items()
        if any(total for _, total in counts)
    }
    if known := [row for row in replies if row.references]:
        figures["bleu"] = np.concatenate([bleu.counts([row.reply], row.references) for row in known]), bleu_of
        figures["nist"] = bleu.nist_counts([row.reply for row in known], [row.references for row in known]), nist_of
    return figures


def paired(replies: Sequence[Reply], baseline: Sequence[Reply]) -> None:
    if len(replies) != len(baseline):
        raise KgdistError(
            f"the two systems have {len(replies)} and {len(baseline)} replies; they must answer the same rows"
        )
    for number, (ours, theirs) in enumerate(zip(replies, baseline), 1):
        if (ours.id, ours.context, ours.references) != (theirs.id, theirs.context, theirs.references):
            raise KgdistError(
                f"the two systems answer different rows: "
                f"reply {number} (ids {ours.id!r} and {theirs.id!r}) differs in id, context or references"
            )


def evaluate(
    replies: Sequence[Reply],
    config: EvaluateConfig | None = None,
    seed: int = 0,
    baseline: Sequence[Reply] | None = None,
) -> Figures:
    """With a baseline's replies to the same rows, each figure also gets a paired bootstrap test."""
    config = config or EvaluateConfig()
    bleu = Bleu(config.tokenizer, [row.references for row in replies if row.references])
    if baseline is not None:
        paired(replies, baseline)
    theirs = _additive(baseline, bleu) if baseline else {}
    if baseline and any(bool(one.facts) != bool(other.facts) for one, other in zip(replies, baseline)):
        notice("only one of the two files has facts in some rows, so knowledge_f1 and faithfulness are not compared")
        theirs = {name: figure for name, figure in theirs.items() if name not in ("knowledge_f1", "faithfulness")}
    values: dict[str, Any] = {}
    intervals, comparisons = {}, {}
    for name, (counts, figure) in _additive(replies, bleu).items():
        values[name] = float(figure(counts.sum(0)))
        resampled = figure(resampled_sums(counts, config.resamples, seed))
        if not np.isfinite(resampled).any():
            continue
        intervals[name] = interval(resampled[np.isfinite(resampled)])
        if name in theirs:
            other = float(figure(theirs[name][0].sum(0)))
            gaps = resampled - figure(resampled_sums(theirs[name][0], config.resamples, seed))
            if len(gaps := gaps[np.isfinite(gaps)]):
                difference = values[name] - other
                comparisons[name] = Comparison(other, difference, interval(gaps), p_value(difference, gaps))

    tokenised = [bleu.tokens(space_out(row.reply)) for row in replies]
    unigrams, bigrams, longest = (
        Counter(gram for tokens in tokenised for gram in ngrams(tokens, n)) for n in (1, 2, ORDER)
    )
    total = longest.total()
    return Figures(
        replies=len(replies),
        with_references=sum(bool(row.references) for row in replies),
        numbers_said=sum(len(numbers(row.reply)) for row in replies),
        distinct_1=100 * len(unigrams) / max(unigrams.total(), 1),
        distinct_2=100 * len(bigrams) / max(bigrams.total(), 1),
        entropy=math.fsum(count / total * math.log(total / count) for count in longest.values()),
        bleu_signature=bleu.signature,
        intervals=intervals,
        against_baseline=comparisons,
        **values,
    )
