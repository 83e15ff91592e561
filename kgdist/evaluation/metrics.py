"""All automatic figures of a system's replies."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import regex

from kgdist.config import EvaluateConfig
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import ORDER, Bleu, bleu_of, ngrams, nist_of
from kgdist.evaluation.bootstrap import interval, over_seeds, p_value, resampled_sums, t_test
from kgdist.evaluation.correctness import is_labelled, outcome_counts
from kgdist.evaluation.overlap import chrf_counts, chrf_of, rouge_scores
from kgdist.models.checker.claims import Claim
from kgdist.models.checker.judge import Judge
from kgdist.progress import notice
from kgdist.records import Reply
from kgdist.text import count_words, fold, numbers, space_out

_WORD = regex.compile(r"\w+")
_ARTICLES = {"a", "an", "the"}
_OF_FACTS = ("knowledge_f1", "faithfulness", "supported")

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
    labelled: int | None = None  # those that the next two rest on
    accuracy: float | None = None  # right replies and right declines
    wrong: float | None = None  # replies that are given, and are not right
    true_declines: float | None = None  # of the rows that are not answerable
    false_declines: float | None = None  # of those that are
    supported: float | None = None  # of the given replies with facts, those that a trained checker passes
    bleu: float | None = None
    nist: float | None = None
    chrf: float | None = None
    rouge_1: float | None = None
    rouge_2: float | None = None
    rouge_l: float | None = None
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


def _supported(replies: Sequence[Reply], judge: Judge | None) -> list[tuple[float, int]]:
    counted = [bool(judge and row.facts and row.reply.strip()) and not row.declined for row in replies]
    claims = [Claim(row.facts, "".join(row.context[-1:]), row.reply) for row in itertools.compress(replies, counted)]
    chances = iter(judge(claims) if judge else ())
    return [(next(chances) > 0.5, 1) if counts else (0, 0) for counts in counted]


def _additive(replies: Sequence[Reply], bleu: Bleu, language: str, overlaps: bool, judge: Judge | None) -> Additive:
    """Each figure that is a function of summed counts: its counts by row, and the function."""
    ratios: dict[str, list[tuple[float, int]]] = outcome_counts(replies, language) | {
        "supported": _supported(replies, judge),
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
    if known and overlaps:
        texts = [row.reply for row in known], [row.references for row in known]
        figures["nist"], figures["chrf"] = (bleu.nist_counts(*texts), nist_of), (chrf_counts(*texts), chrf_of)
        for name, scores in rouge_scores(*texts).items():
            figures[name] = np.column_stack([scores, np.ones(len(scores))]), _percent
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


@dataclass(frozen=True)
class Measured:
    """One file of replies. Under one seed, all files of the same rows are resampled alike."""

    replies: Sequence[Reply]
    values: dict[str, float]
    resampled: dict[str, np.ndarray]
    sizes: dict[str, Any]  # the other fields of `Figures`


def measure(
    replies: Sequence[Reply],
    config: EvaluateConfig,
    seed: int = 0,
    language: str = "english",
    overlaps: bool = True,
    judge: Judge | None = None,
) -> Measured:
    """NIST, chrF and ROUGE take most of the time, and are left out without `overlaps`."""
    bleu = Bleu(config.tokenizer, [row.references for row in replies if row.references])
    additive = _additive(replies, bleu, language, overlaps, judge)
    tokenised = [bleu.tokens(space_out(row.reply)) for row in replies]
    unigrams, bigrams, longest = (
        Counter(gram for tokens in tokenised for gram in ngrams(tokens, n)) for n in (1, 2, ORDER)
    )
    total = longest.total()
    values = {name: float(figure(counts.sum(0))) for name, (counts, figure) in additive.items()} | {
        "distinct_1": 100 * len(unigrams) / max(unigrams.total(), 1),
        "distinct_2": 100 * len(bigrams) / max(bigrams.total(), 1),
        "entropy": math.fsum(count / total * math.log(total / count) for count in longest.values()),
    }
    resampled = {
        name: figure(resampled_sums(counts, config.resamples, seed)) for name, (counts, figure) in additive.items()
    }
    sizes = {
        "replies": len(replies),
        "with_references": sum(bool(row.references) for row in replies),
        "numbers_said": sum(len(numbers(row.reply)) for row in replies),
        "labelled": sum(map(is_labelled, replies)),
        "bleu_signature": bleu.signature,
    }
    return Measured(replies, values, resampled, sizes)


def by_seed(runs: Sequence[Measured]) -> dict[str, list[float]]:
    """The figures that all runs of a system have."""
    names = (name for name in runs[0].values if all(name in run.values for run in runs))
    return {name: [run.values[name] for run in runs] for name in names}


def _resampled(runs: Sequence[Measured], name: str) -> np.ndarray:
    return np.mean([run.resampled.get(name, ()) for run in runs], 0)


def _have_facts_alike(replies: Sequence[Reply], baseline: Sequence[Reply]) -> bool:
    return all(bool(one.facts) == bool(other.facts) for one, other in zip(replies, baseline))


def _comparisons(ours: Sequence[Measured], theirs: Sequence[Measured]) -> dict[str, Comparison]:
    own, others, comparisons = by_seed(ours), by_seed(theirs), {}
    if not _have_facts_alike(ours[0].replies, theirs[0].replies):
        others = {name: values for name, values in others.items() if name not in _OF_FACTS}
    for name in (name for name in own if name in others):
        gaps, difference = _resampled(ours, name) - _resampled(theirs, name), fmean(own[name]) - fmean(others[name])
        if not len(gaps := gaps[np.isfinite(gaps)]):
            continue
        if len(ours) == len(theirs) == 1:
            test = interval(gaps), p_value(difference, gaps)
        else:
            test = t_test(difference, *over_seeds(gaps, own[name], others[name]))
        comparisons[name] = Comparison(fmean(others[name]), difference, *test)
    return comparisons


def summarise(runs: Sequence[Measured], baseline: Sequence[Measured] = ()) -> Figures:
    """The means over a system's runs, one for each seed. With several, intervals and tests cover the seeds too."""
    values, intervals = by_seed(runs), {}
    for name, own in values.items():
        resampled = _resampled(runs, name)
        if len(resampled := resampled[np.isfinite(resampled)]):
            intervals[name] = t_test(fmean(own), *over_seeds(resampled, own))[0] if own[1:] else interval(resampled)
    means: dict[str, Any] = {name: fmean(own) for name, own in values.items()}
    comparisons = _comparisons(runs, baseline) if baseline else {}
    return Figures(**runs[0].sizes | means, intervals=intervals, against_baseline=comparisons)


def evaluate(
    replies: Sequence[Reply],
    config: EvaluateConfig | None = None,
    seed: int = 0,
    baseline: Sequence[Reply] | None = None,
    language: str = "english",
    judge: Judge | None = None,
) -> Figures:
    """With a baseline's replies to the same rows, each figure also gets a paired bootstrap test."""
    config = config or EvaluateConfig()
    if baseline is not None:
        paired(replies, baseline)
        if not _have_facts_alike(replies, baseline):
            notice("only one of the two files has facts in some rows, so figures that rest on facts are not compared")
    theirs = [measure(baseline, config, seed, language, judge=judge)] if baseline else []
    return summarise([measure(replies, config, seed, language, judge=judge)], theirs)
