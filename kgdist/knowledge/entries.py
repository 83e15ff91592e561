"""Which entry of a FAQ a question asks for. It is compared with the entries' wordings, by meaning and by spelling."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kgdist.knowledge.retrieval import Ranking
from kgdist.knowledge.sparse import count_terms
from kgdist.knowledge.store import FactStore
from kgdist.text import fold

_NEIGHBOURS = 96
_SPELLING = 0.4  # its share in how alike two questions are, beside their meaning
_SHARPNESS, _RIDGE = 2.5, 0.3


def wordings(store: FactStore) -> Iterator[tuple[int, str]]:
    """Each with the number of its entry's fact, or of that fact's first piece."""
    sizes = np.diff(store.question_offsets)[store.parts[:, 2]] if len(store.parts) else np.zeros(0)
    before = None
    for number in np.flatnonzero(sizes > len("[]")).tolist():
        fact = store.fact(number)
        if fact.heading and before != (before := (fact.entity, fact.source, fact.questions)):
            yield from ((number, question) for question in fact.questions)


def _letter_runs(text: str) -> list[str]:
    words = [f" {word} " for word in fold(text).split()]
    return [word[n : n + size] for word in words for size in (3, 4, 5) for n in range(len(word) - size + 1)]


class Entries:
    def __init__(self, store: FactStore, retriever: Any = None) -> None:
        """`retriever` is a dense one that has the wordings' vectors. Without it, spelling alone counts."""
        found, self._retriever = list(wordings(store)), retriever
        self._facts = np.array([number for number, _ in found], np.int64)
        if found:
            self._runs, counts = count_terms((question for _, question in found), _letter_runs)
            self._idf = np.log((1 + len(found)) / (1 + np.bincount(counts.indices, minlength=len(self._runs)))) + 1
            counts.data = (1 + np.log(counts.data)) * self._idf[counts.indices]
            self._spellings = counts.multiply(1 / np.sqrt((counts * counts).sum(1)).clip(1e-9)[:, None]).tocsr()

    def __len__(self) -> int:
        return len(self._facts)

    def _spelt_like(self, question: str) -> np.ndarray:
        counts, vector = Counter(_letter_runs(question)), np.zeros(len(self._runs))
        for run in counts.keys() & self._runs.keys():
            vector[self._runs[run]] = (1 + math.log(counts[run])) * self._idf[self._runs[run]]
        return self._spellings @ vector / (np.linalg.norm(vector) or 1)

    def best(self, question: str, query: Any, spans: Sequence[range]) -> tuple[int, dict[str, float]] | None:
        """The fact, among these runs of facts, with the signs of how surely it is meant.

        The nearest wordings vote by kernel ridge regression, so words that many entries share decide nothing.
        """
        ends = self._facts.searchsorted([(span.start, span.stop) for span in spans])
        if not len(allowed := np.concatenate([np.arange(*own) for own in ends])):
            return None
        spelling = self._spelt_like(question)
        meaning = self._retriever.wordings_near(query) if self._retriever else spelling
        alike = _SPELLING * spelling + (1 - _SPELLING) * meaning
        near = Ranking.best(allowed, alike[allowed], _NEIGHBOURS).facts
        among = (self._spellings[near] @ self._spellings[near].T).toarray()
        if self._retriever:
            among = _SPELLING * among + (1 - _SPELLING) * self._retriever.wordings_alike(near)
        kernel = np.exp(_SHARPNESS * (among - 1)) + _RIDGE * np.eye(len(near))
        facts, entry_of = np.unique(self._facts[near], return_inverse=True)
        votes = np.bincount(entry_of, np.linalg.solve(kernel, np.exp(_SHARPNESS * (alike[near] - 1))))
        own, (second, first) = near[entry_of == votes.argmax()], np.sort([0, *votes])[-2:]
        wordings = np.count_nonzero(self._facts == facts[votes.argmax()])
        signs = {"votes": first, "lead": first - second, "spelling": spelling[own].max(), "single": 1 / wordings}
        signs |= {"meaning": meaning[own].max()} if self._retriever else {}
        return int(facts[votes.argmax()]), {name: float(value) for name, value in signs.items()}
