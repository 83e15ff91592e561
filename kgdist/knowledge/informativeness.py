"""The paper's two scores of how much a response says about its entity."""

import numpy as np

from kgdist.knowledge.index import FactIndex
from kgdist.text import terms


class Informativeness:
    def __init__(self, index: FactIndex) -> None:
        self._index = index
        self._unknown = len(index.vocabulary)  # one id for every term that no fact has
        self._term_totals = np.bincount(index.term, index.count, self._unknown + 1)
        running = np.concatenate([[0], np.cumsum(index.count, dtype=np.int64)])
        self._entity_totals = np.diff(running[index.first_posting]).astype(float)
        self._total = float(running[-1])

    def score(self, entity: int, response: str) -> tuple[float, float]:
        """Perplexity under the entity's add-one unigram model (low is informative), and mean chi-square (high is)."""
        index = self._index
        ids = np.array([index.vocabulary.get(term, self._unknown) for term in terms(response)], np.int32)
        if not len(ids):
            return np.inf, 0.0
        postings, which = index.postings(entity, ids)
        here, of_entity = np.bincount(which, index.count[postings], len(ids)), self._entity_totals[entity]
        perplexity = np.exp(-np.log((here + 1) / (of_entity + self._unknown + 1)).mean())

        # The 2 x 2 table of (this term or another) by (this entity or another). Only an excess counts.
        of_term, total = self._term_totals[ids], self._total
        excess = np.maximum(here * total - of_term * of_entity, 0)  # ad - bc
        margins = of_term * (total - of_term) * of_entity * (total - of_entity)
        return float(perplexity), float((total * excess**2 / np.maximum(margins, 1)).mean())
