"""Intervals and paired tests for figures that are functions of sums of per-row counts."""

import numpy as np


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
