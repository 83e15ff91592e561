"""Samples of rows; intervals and paired tests for figures that are functions of sums of per-row counts."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def spread(rows: Sequence[T], count: int) -> list[T]:
    """So many of the rows, at even intervals."""
    return list(rows[:: max(1, len(rows) // max(count, 1))][:count])


def resampled_sums(counts: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """[rows, columns] gives [resamples, columns]. One seed draws the same rows for any counts, which pairs systems."""
    random, rows, counts = np.random.default_rng(seed), len(counts), counts.astype(float)
    sums = [np.bincount(random.integers(rows, size=rows), minlength=rows) @ counts for _ in range(resamples)]
    return np.array(sums).reshape(resamples, counts.shape[1])


def interval(figures: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(figures, [2.5, 97.5])
    return float(low), float(high)


def p_value(difference: float, resampled: np.ndarray) -> float:
    """Two-sided: how often a difference this large arises when the resampled ones are centred on zero."""
    return float((1 + (np.abs(resampled - resampled.mean()) >= abs(difference) - 1e-12).sum()) / (1 + len(resampled)))


def over_seeds(resampled: np.ndarray, *systems: Sequence[float]) -> tuple[float, float]:
    """The standard error and the degrees of freedom of a mean over seeds, or of the difference of two such means.

    The test rows give the variance of `resampled`, and each system's figures by seed add that of their mean. Few seeds
    tell their own variance poorly, which Welch and Satterthwaite's degrees of freedom allow for.
    """
    parts = [(np.var(own, ddof=1) / len(own), len(own) - 1) for own in systems if len(own) > 1]
    variance = resampled.var() + sum(part for part, _ in parts)
    doubt = sum(part**2 / freedom for part, freedom in parts)
    return float(np.sqrt(variance)), float(variance**2 / doubt) if doubt > 1e-30 else np.inf


def t_test(value: float, error: float, freedom: float) -> tuple[tuple[float, float], float]:
    """The 95% interval, and the two-sided p-value against zero."""
    from scipy.special import stdtr, stdtrit

    freedom = min(freedom, 1e6)
    margin = float(stdtrit(freedom, 0.975)) * error
    p = 2 * float(stdtr(freedom, -abs(value) / error)) if error else float(abs(value) < 1e-12)
    return (value - margin, value + margin), p
