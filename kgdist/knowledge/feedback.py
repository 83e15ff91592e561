"""Pseudo-relevance feedback (Rocchio, 1971): a query takes on the terms of its nearest facts, whoever's they are.

"Is the wifi good?" so also finds "the internet kept dropping". Many queries are widened at once, as sparse products.
"""

from typing import Any

import numpy as np

FROM_FACTS, SAMPLE = 1_000, 20_000  # fewer teach nothing; more would only take longer
_NEAREST, _ADDED_TERMS, _WEIGHT = 30, 20, 1.5
_COMMON = 0.05  # terms in a larger share of the facts choose none


def _largest_in_each_row(matrix: Any, count: int) -> Any:
    for row in np.flatnonzero(np.diff(matrix.indptr) > count).tolist():
        values = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        values[np.argpartition(values, -count)[:-count]] = 0
    matrix.eliminate_zeros()
    return matrix


def _scaled_to(matrix: Any, length: float) -> Any:
    rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
    matrix.data *= length / np.sqrt(np.bincount(rows, matrix.data**2))[rows]
    return matrix


class Feedback:
    def __init__(self, by_term: Any, idf: np.ndarray) -> None:
        """`by_term` is a sparse matrix [terms, facts] of a sample's weights."""
        is_telling = np.diff(by_term.indptr) < _COMMON * by_term.shape[1]
        self._by_term = by_term.multiply(is_telling[:, None]).tocsr()
        self._by_term.eliminate_zeros()
        self._by_fact = by_term.multiply(idf[:, None]).T.tocsr()

    def widened(self, queries: Any) -> Any:
        """Sparse [queries, terms], each of unit length."""
        nearest = _largest_in_each_row(queries @ self._by_term, _NEAREST)
        added = _largest_in_each_row(nearest @ self._by_fact, _ADDED_TERMS)
        return _scaled_to(queries + _scaled_to(added, _WEIGHT), 1)
