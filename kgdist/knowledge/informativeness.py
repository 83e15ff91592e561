"""The paper's two scores of how much a response says about its entity."""

from dataclasses import dataclass

import numpy as np

from kgdist.knowledge.sparse import count_terms
from kgdist.knowledge.store import FactStore
from kgdist.knowledge.stored import Stored
from kgdist.text import terms


@dataclass(frozen=True)
class Informativeness(Stored):
    vocabulary: dict[str, int]  # one more number stands for every term that no fact has
    key: np.ndarray  # entity << 32 | term, sorted, and then one past them all
    count: np.ndarray  # of each
    term_totals: np.ndarray
    entity_totals: np.ndarray
    total: float

    @staticmethod
    def of(store: FactStore) -> "Informativeness":
        entities = range(len(store.names))
        vocabulary, counts = count_terms((" ".join(map(store.text, store.facts_of(one))) for one in entities), terms)
        key = (np.arange(len(entities)) << 32).repeat(np.diff(counts.indptr)) | counts.indices
        by_term, by_entity = np.append(counts.sum(0), 0).astype(float), counts.sum(1).astype(float)
        return Informativeness(
            vocabulary, np.append(key, 2**62), np.append(counts.data, 0), by_term, by_entity, float(by_term.sum())
        )

    def score(self, entity: int, response: str) -> tuple[float, float]:
        """Perplexity under the entity's add-one unigram model (low is informative), and mean chi-square (high is)."""
        unknown = len(self.vocabulary)
        ids = np.array([self.vocabulary.get(term, unknown) for term in terms(response)], np.int64)
        if not len(ids):
            return np.inf, 0.0
        places = self.key.searchsorted(entity << 32 | ids)
        here, of_entity = self.count[places] * (self.key[places] == entity << 32 | ids), self.entity_totals[entity]
        perplexity = np.exp(-np.log((here + 1) / (of_entity + unknown + 1)).mean())

        # The 2 x 2 table of (this term or another) by (this entity or another). Only an excess counts.
        of_term, total = self.term_totals[ids], self.total
        excess = np.maximum(here * total - of_term * of_entity, 0)  # ad - bc
        margins = of_term * (total - of_term) * of_entity * (total - of_entity)
        return float(perplexity), float((total * excess**2 / np.maximum(margins, 1)).mean())
