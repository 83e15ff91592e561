"""What grounding asks of a retriever."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kgdist.knowledge.store import offsets


@dataclass(frozen=True)
class Ranking:
    facts: np.ndarray  # their numbers, the nearest first
    scores: np.ndarray

    @staticmethod
    def best(facts: np.ndarray, scores: np.ndarray, k: int) -> "Ranking":
        """Ties keep the order given."""
        if len(scores) > 20 * k:
            floor = np.partition(scores, -k)[-k]
            contenders = np.sort(np.concatenate([np.flatnonzero(scores > floor), np.flatnonzero(scores == floor)[:k]]))
            facts, scores = facts[contenders], scores[contenders]
        order = np.argsort(-scores, kind="stable")[:k]
        return Ranking(facts[order], scores[order])


class Retriever(Protocol):
    @property
    def unrelated(self) -> float:
        """A fact that scores no more than this has nothing to do with the query."""

    def encode(self, queries: Sequence[str]) -> Sequence[Any]: ...

    def widened(self, queries: Sequence[Any]) -> Sequence[Any]:
        """With what the facts nearest to each have in common, as `feedback` tells."""

    def mixed(self, queries: Sequence[Any], weights: Sequence[float]) -> Any:
        """One query that is about all of these."""

    def search(self, query: Any, spans: Sequence[range], k: int) -> Ranking:
        """The k nearest among these runs of facts, such as some entities' or all. Ties keep the order given."""

    def score(self, query: Any, texts: Sequence[str]) -> np.ndarray:
        """How near each of some texts is, which are not in the index: a row's own facts."""

    def save(self, folder: Path) -> None: ...


def joined_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    before = offsets(sizes)
    return np.arange(before[-1]) + (starts - before[:-1]).repeat(sizes)


def bounds(spans: Sequence[range]) -> np.ndarray:
    """[2, spans]: their starts and their stops."""
    return np.array([[span.start for span in spans], [span.stop for span in spans]], np.int64)
