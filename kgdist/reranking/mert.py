"""Minimum error rate training (Och, 2003): the lambda and gamma that maximise corpus BLEU on N-best lists."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from kgdist.config import EvaluateConfig
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import Bleu, bleu_of
from kgdist.reranking.calibration import calibrate, can_calibrate
from kgdist.reranking.choice import Chooser
from kgdist.reranking.nbest import Hypothesis, NBestRow, read_header, read_rows
from kgdist.reranking.weights import Weights

_RANDOM_DIRECTIONS = 2
_LAMBDA_SWEEP = np.linspace(-1, 3, 81)


def contenders(features: np.ndarray) -> np.ndarray:
    """Which hypotheses [n, 3] can win under some weights.

    Among those of one length, one can only if its reverse score is a new high or low, going down by log P(R | S, F).
    """
    order = np.lexsort((-features[:, 0], features[:, 2]))
    keep = []
    for group in np.split(order, np.flatnonzero(np.diff(features[order, 2])) + 1):
        reverse = features[group, 1]
        record = (reverse[1:] > np.maximum.accumulate(reverse)[:-1]) | (
            reverse[1:] < np.minimum.accumulate(reverse)[:-1]
        )
        keep += [group[:1], group[1:][record]]
    return np.sort(np.concatenate(keep))


class Lists:
    """N-best lists as arrays [rows, hypotheses, ...]. Short lists are padded with copies of their last entry."""

    def __init__(self, rows: Sequence[NBestRow], bleu: Bleu) -> None:
        features, counts = [], []
        for row in rows:
            own = np.array([one.features for one in row.hypotheses])
            kept = contenders(own)
            features.append(own[kept])
            counts.append(bleu.counts([row.hypotheses[number].said for number in kept], row.references))
        places = np.arange(max(map(len, features)))
        self._features = np.stack(
            [own[places.clip(max=len(own) - 1)].T for own in features], 1
        )  # [3, rows, hypotheses]
        self._counts = np.stack([own[places.clip(max=len(own) - 1)] for own in counts]).astype(np.int64)
        self._rows = np.arange(len(rows))

    def _totals(self, point: np.ndarray) -> np.ndarray:
        return Weights(lambda_=point[0], gamma=point[1]).total(*self._features)

    def bleu(self, point: np.ndarray) -> float:
        return float(bleu_of(self._counts[self._rows, self._totals(point).argmax(1)].sum(0)))

    def line_search(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The best point on the line `point + t * direction`, exactly.

        Along it each hypothesis's score is a line in t, and a list's winner changes only at the corners of their
        upper envelope. All lists' envelopes are walked together, from the left, one corner a round.
        """
        heights, slopes = self._totals(point), np.tensordot(direction, self._features[1:], 1)
        rows = self._rows
        winners = np.where(slopes == slopes.min(1, keepdims=True), heights, -np.inf).argmax(1)
        corners, changes = [], [self._counts[rows, winners].sum(0, keepdims=True)]
        while len(rows):
            here = np.arange(len(rows))
            steeper = slopes - slopes[here, winners, None]
            crossings = np.full_like(heights, np.inf)
            np.divide(heights[here, winners, None] - heights, steeper, out=crossings, where=steeper > 0)
            following = crossings.argmin(1)
            going = np.isfinite(corner := crossings[here, following])
            corners.append(corner[going])
            rows, heights, slopes = rows[going], heights[going], slopes[going]
            changes.append(self._counts[rows, following[going]] - self._counts[rows, winners[going]])
            winners = following[going]
        edges = np.concatenate(corners)
        if not len(edges):
            return point
        order = np.argsort(edges)
        scores = bleu_of(np.concatenate(changes)[np.r_[0, order + 1]].cumsum(0))
        edges = np.r_[edges.min() - 1, edges[order], edges.max() + 1]
        scores[np.diff(edges) < 1e-9] = -1  # there is no room between corners that coincide
        middles = ((edges[:-1] + edges[1:]) / 2)[scores == scores.max()]
        return point + middles[np.abs(middles).argmin()] * direction


def _climb(lists: Lists, point: np.ndarray, axes: np.ndarray, random: np.random.Generator) -> tuple[float, np.ndarray]:
    best, improved = lists.bleu(point), True
    while improved:
        improved = False
        for direction in [*axes, *random.normal(size=(_RANDOM_DIRECTIONS * (len(axes) - 1), 2))]:
            candidate = lists.line_search(point, direction)
            if (score := lists.bleu(candidate)) > best + 1e-9:
                best, point, improved = score, candidate, True
    return best, point


def optimise(lists: Lists, with_reverse: bool, restarts: int, seed: int) -> tuple[float, np.ndarray]:
    """BLEU and (lambda, gamma). The climbs start at zero, at the best of a sweep over lambda, and at random."""
    random, axes = np.random.default_rng(seed), np.eye(2)[0 if with_reverse else 1 :]
    starts = [np.zeros(2)]
    if with_reverse:
        swept = [lists.line_search(np.array([weight, 0.0]), axes[1]) for weight in _LAMBDA_SWEEP]
        starts += [*sorted(swept, key=lists.bleu)[-3:], *random.uniform((-0.5, -1), (2, 2), (restarts, 2))]
    return max((_climb(lists, start, axes, random) for start in starts), key=lambda result: result[0])


def tune(nbest: Path, config: EvaluateConfig, seed: int = 0) -> Weights:
    """Checked lists with rows to decline are calibrated first."""
    header = read_header(nbest)
    if header.split == "test":
        raise KgdistError(f"{nbest} holds the test split; tune on lists made with --split dev")
    rows = list(read_rows(nbest))
    if not any(row.references for row in rows):
        raise KgdistError(f"no row of {nbest} has a reference to tune against")
    chooser = Chooser(Weights(gamma=header.decode.length_bonus), header.decode.fallback, header.language)
    if header.decode.check and (config.max_wrong or can_calibrate(rows)):
        weights = replace(
            calibrate(rows, chooser, config.max_wrong, seed), checker=header.checker or header.decode.checker
        )
        chooser = Chooser(weights, chooser.fallback, chooser.language)
    rows = [
        replace(row, hypotheses=chooser.candidates(row) or [Hypothesis(chooser.reply(row).reply, 0.0, 0)])
        for row in rows
        if row.references
    ]
    bleu = Bleu(config.tokenizer, [row.references for row in rows])
    score, (lambda_, gamma) = optimise(Lists(rows, bleu), bool(header.reverse), config.restarts, seed)
    return replace(
        chooser.weights,
        lambda_=float(lambda_),
        gamma=float(gamma),
        bleu=score,
        bleu_signature=bleu.signature,
        model=header.model,
        reverse=header.reverse,
    )
