"""Arrays of 64-bit keys."""

import numpy as np


def scramble(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """SplitMix64: a seeded one-to-one map of integers that looks random."""
    mixed = values.astype(np.uint64) + np.uint64((2 * seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def uniform(keys: np.ndarray, purpose: int) -> np.ndarray:
    """A number from 0 to 1 for each key. Each purpose gets its own."""
    return scramble(keys, purpose) / 2.0**64


def among(values: np.ndarray, few: np.ndarray) -> np.ndarray:
    """`np.isin` for a sorted and much smaller second argument, without sorting the first."""
    return few[few.searchsorted(values).clip(max=len(few) - 1)] == values if len(few) else np.zeros(len(values), bool)
