"""The paper's way of choosing informative conversations for dev and test."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kgdist.config import HoldoutConfig
from kgdist.data.hashing import scramble
from kgdist.errors import KgdistError
from kgdist.files import fingerprint
from kgdist.inputs.sheets import read_sheet, sheet_bytes
from kgdist.records import Conversation

_ANSWERS = {"yes": 1.0, "y": 1.0, "true": 1.0, "1": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "0": 0.0}


def _best_first(scores: np.ndarray) -> list[np.ndarray]:
    """Row numbers by rising perplexity, and by falling chi-square."""
    return [np.argsort(scores[:, 0], kind="stable"), np.argsort(-scores[:, 1], kind="stable")]


def paper_sample(scores: np.ndarray, eligible: np.ndarray, config: HoldoutConfig, lots: np.ndarray) -> np.ndarray:
    """Pool the best rows by each score and as many again at random; draw the judges' sample from the pool.

    `lots` are random numbers that follow from the rows' content.
    """
    free = eligible & np.isfinite(scores[:, 0])
    pool = []
    for order in (*_best_first(scores), np.argsort(lots, kind="stable")):
        pool.append(order[free[order]][: config.pool])
        free[pool[-1]] = False
    pooled = np.concatenate(pool)
    return pooled[np.argsort(scramble(lots[pooled]), kind="stable")[: config.sample]]


def judged_sample(votes: Mapping[int, float], rows: int) -> np.ndarray:
    if max(votes) >= rows:
        raise KgdistError(f"the answers name row {max(votes)} of {rows}; use the inputs that made the sheet")
    return np.array(sorted(votes))


def most_informative(
    sample: np.ndarray, scores: np.ndarray, votes: Mapping[int, float] | None, rows: int
) -> np.ndarray:
    """The top of the sample: by the share of judges who said yes, if any were asked, then by both scores' ranks."""
    rank = np.argsort(_best_first(scores[sample]), axis=1).sum(0)
    if votes is None:
        return sample[np.argsort(rank, kind="stable")[:rows]]
    share = np.array([votes[row] for row in sample.tolist()])
    return sample[np.lexsort((rank, -share))[:rows]]


def sheet_id(number: int, row: Conversation) -> str:
    return f"row{number}-{fingerprint([row.context, row.response])[:6]}"


def selection_sheet(rows: Iterable[tuple[int, Conversation]]) -> bytes:
    """Judges fill in whether each response holds information that one could act on."""
    cells = [
        (sheet_id(n, row), ", ".join(row.entities or ()), "\n".join(row.context), row.response or "", "")
        for n, row in rows
    ]
    return sheet_bytes(("id", "entities", "context", "response", "actionable"), cells)


def read_votes(patterns: Sequence[str | Path], encoding: str) -> tuple[dict[int, float], dict[str, str]]:
    """By row number, the share of yes answers; and where each id stands, for checking it against the sample."""
    answers, places = defaultdict(list), {}
    for _, where, cells in read_sheet(patterns, encoding, ("id", "actionable")):
        number = cells["id"].removeprefix("row").partition("-")[0]
        if not number.isdecimal():
            raise KgdistError(f"{where}: unknown id {cells['id']!r}")
        if answer := cells["actionable"].casefold():
            if answer not in _ANSWERS:
                raise KgdistError(f"{where}: unknown answer {cells['actionable']!r}; write yes or no")
            answers[int(number)].append(_ANSWERS[answer])
            places[cells["id"]] = where
    if not answers:
        raise KgdistError("the judges' sheets hold no answer in the column `actionable`")
    return {number: sum(given) / len(given) for number, given in answers.items()}, places
