"""From labelled lists to the weights of the check, and to what may be expected of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from kgdist.errors import KgdistError
from kgdist.evaluation.correctness import is_labelled, right_replies
from kgdist.records import Conversation
from kgdist.reranking.choice import Chooser
from kgdist.reranking.nbest import NBestRow
from kgdist.reranking.weights import NEVER, Expected, Weights

Row = TypeVar("Row", Conversation, NBestRow)
_LEAST_ROWS = 20
_FOLDS = 10
_PULL = 2.0  # towards the default weights, as from so many rows for each
_WRONG_COST = (
    0.2  # beside the loss in accuracy, so that of weights about as accurate, those with fewer wrong replies win
)
_SUPPORTS = (0.25, 0.4, 0.55, 0.7, 0.85)
_CONFIDENCE = 0.95


def _bound(count: np.ndarray | float, rows: int, chance: float) -> np.ndarray:
    """Clopper and Pearson's: the share that this count would stay at or below only with this chance."""
    from scipy.special import betaincinv

    return np.where(
        np.asarray(count) < rows, betaincinv(np.asarray(count) + 1, np.maximum(rows - count, 1), 1 - chance), 1
    )


def _interval(count: int, rows: int) -> tuple[float, float]:
    tail = (1 - _CONFIDENCE) / 2
    return 100 * float(1 - _bound(rows - count, rows, tail)), 100 * float(_bound(count, rows, tail))


@dataclass(frozen=True)
class Outcomes:
    """What each row comes to if its facts are taken to answer it, and if they are not: [2, rows]."""

    signs: np.ndarray  # [rows, signs]
    good: np.ndarray  # a right reply, or a right decline
    wrong: np.ndarray
    given: np.ndarray

    @staticmethod
    def of(rows: Sequence[NBestRow], chooser: Chooser) -> "Outcomes":
        ways = [replace(chooser.weights, threshold=threshold) for threshold in (-NEVER, NEVER)]
        replies = [list(map(Chooser(one, chooser.fallback, chooser.language).reply, rows)) for one in ways]
        right = np.array([right_replies(own, chooser.language) for own in replies])
        given = np.array([[not reply.declined for reply in own] for own in replies])
        good = right | (~given & np.array([row.answerable is False for row in rows]))
        signs = [[own.get(name, 0) for name in chooser.weights.signs] for own in map(chooser.signs, rows)]
        return Outcomes(np.array(signs), good, given & ~right, given)

    def __getitem__(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(self.signs[rows], self.good[:, rows], self.wrong[:, rows], self.given[:, rows])

    def curve(self, scores: np.ndarray, thresholds: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The sum of `values` [2, rows] at each threshold."""
        order = np.argsort(scores)
        below = np.r_[0, np.cumsum((values[1] - values[0].astype(float))[order])]
        return values[0].sum() + below[scores[order].searchsorted(thresholds, "right")]


def _regression(outcomes: Outcomes, start: np.ndarray) -> np.ndarray:
    """Logistic, of whether to answer is better than not to, by Newton's method. A row weighs what is at stake in it."""
    values = outcomes.good - _WRONG_COST * outcomes.wrong
    signs, better, stakes, weights = outcomes.signs, values[0] > values[1], np.abs(values[0] - values[1]), start
    pull = _PULL * np.maximum(np.ma.masked_equal(signs, 0).var(0).filled(0), 0.02)
    for _ in range(25):
        chance = 1 / (1 + np.exp(-(signs @ weights).clip(-30, 30)))
        slope = signs.T @ (stakes * (chance - better)) + pull * (weights - start)
        curvature = (signs.T * (stakes * (chance * (1 - chance) + 0.02))) @ signs + np.diag(pull)
        weights = weights - np.linalg.solve(curvature, slope)
    return weights


def _held_out_scores(outcomes: Outcomes, start: np.ndarray) -> np.ndarray:
    folds, scores = np.arange(len(outcomes.signs)) % _FOLDS, np.zeros(len(outcomes.signs))
    for fold in range(_FOLDS):
        scores[folds == fold] = outcomes.signs[folds == fold] @ _regression(outcomes[folds != fold], start)
    return scores


def _fit(outcomes: Outcomes, start: np.ndarray, max_wrong: float) -> tuple[np.ndarray, float]:
    """At 0, answering is as good as declining. A bound is met on scores whose weights have not seen their rows."""
    if not max_wrong:
        return _regression(outcomes, start), 0.0
    scores = _held_out_scores(outcomes, start)
    thresholds = np.arange(np.floor(scores.min()) - 1, scores.max() + 1, 0.05)
    is_safe = (
        100 * _bound(outcomes.curve(scores, thresholds, outcomes.wrong), len(scores), 1 - _CONFIDENCE) <= max_wrong
    )
    return _regression(outcomes, start), float(thresholds[is_safe.argmax()] if is_safe.any() else NEVER)


def _expected(outcomes: Outcomes, start: np.ndarray, max_wrong: float) -> Expected:
    """Each tenth of the rows is answered with weights and a threshold that were fitted to the others."""
    rows = np.arange(len(outcomes.signs))
    way = np.zeros_like(rows)
    for fold in range(_FOLDS):
        weights, threshold = _fit(outcomes[rows % _FOLDS != fold], start, max_wrong)
        way[rows % _FOLDS == fold] = outcomes.signs[rows % _FOLDS == fold] @ weights <= threshold
    counts = {"accuracy": outcomes.good, "wrong": outcomes.wrong, "answered": outcomes.given}
    sums = {name: int(values[way, rows].sum()) for name, values in counts.items()}
    shares = {name: 100 * count / len(rows) for name, count in sums.items()}
    return Expected(len(rows), **shares, intervals={name: _interval(count, len(rows)) for name, count in sums.items()})


def labelled(rows: Sequence[Row], max_wrong: float) -> list[Row]:
    """Those that can be judged. There must be enough of them."""
    rows = [row for row in rows if is_labelled(row)]
    if len(rows) < _LEAST_ROWS:
        raise KgdistError(
            f"only {len(rows)} rows have a response or `answerable: false`; to calibrate takes {_LEAST_ROWS} at the "
            "least, and a few hundred to do it well"
        )
    if max_wrong and (least := 100 * float(_bound(0, len(rows) * (_FOLDS - 1) // _FOLDS, 1 - _CONFIDENCE))) > max_wrong:
        raise KgdistError(
            f"{len(rows)} rows cannot show that under {max_wrong:g}% of replies are wrong, even if none is; "
            f"give more rows, or a --max-wrong of {np.ceil(least):g} or more"
        )
    return rows


def can_calibrate(rows: Sequence[NBestRow]) -> bool:
    """Rows that can all be answered would only teach to answer always."""
    return any(row.answerable is False for row in rows) and sum(map(is_labelled, rows)) >= _LEAST_ROWS


def wrong_against_answered(rows: Sequence[NBestRow], chooser: Chooser) -> list[tuple[float, float]]:
    """Both in per cent of the labelled rows, at each threshold. Lists without a check have none."""
    if not (rows := [row for row in rows if row.evidence and is_labelled(row)]):
        return []
    outcomes = Outcomes.of(rows, chooser)
    scores = outcomes.signs @ list(chooser.weights.signs.values())
    thresholds = np.r_[-NEVER, np.quantile(scores, np.linspace(0, 1, 100))]
    curves = (
        100 * outcomes.curve(scores, thresholds, values) / len(rows) for values in (outcomes.given, outcomes.wrong)
    )
    return list(zip(*map(np.ndarray.tolist, curves)))


def calibrate(rows: Sequence[NBestRow], chooser: Chooser, max_wrong: float = 0.0, seed: int = 0) -> Weights:
    """For the best accuracy; or for the most answers of which, with 95% confidence, at most `max_wrong` per cent of all
    rows are wrong."""
    rows = labelled(rows, max_wrong)
    rows = [rows[number] for number in np.random.default_rng(seed).permutation(len(rows))]
    weights = chooser.weights
    supports = [weights.support, *_SUPPORTS]  # of those that do as well, the first stays
    tried = {
        support: Outcomes.of(rows, Chooser(replace(weights, support=support), chooser.fallback, chooser.language))
        for support in (supports if any(row.hypotheses for row in rows) else supports[:1])
    }
    support = max(tried, key=lambda one: tried[one].good[0].sum())
    start = np.array(list(weights.signs.values()))
    fitted, threshold = _fit(tried[support], start, max_wrong)
    return replace(
        weights,
        signs=dict(zip(weights.signs, fitted.round(4).tolist())),
        threshold=round(threshold, 3),
        support=support,
        expected=_expected(tried[support], start, max_wrong),
    )
