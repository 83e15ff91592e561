"""Rows reduced to 64-bit hashes, so that a whole corpus can be split and checked for leaks in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from kgdist.data.examples import Ragged
from kgdist.records import Conversation

_LONGEST_CHAIN = 200  # rows; bounds the damage when stock phrases chain unrelated dialogues


def scramble(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """SplitMix64: a seeded one-to-one map of integers that looks random."""
    mixed = values.astype(np.uint64) + np.uint64((2 * seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def among(values: np.ndarray, few: np.ndarray) -> np.ndarray:
    """`np.isin` for a sorted and much smaller second argument, without sorting the first."""
    return few[few.searchsorted(values).clip(max=len(few) - 1)] == values if len(few) else np.zeros(len(values), bool)


@dataclass(frozen=True)
class RowKeys:
    turns: Ragged  # by row: its context's turns, then its response
    dialogue_ids: np.ndarray  # [rows], 0 for none

    @staticmethod
    def of(rows: Sequence[Conversation]) -> "RowKeys":
        """Letter case and spacing do not tell turns apart."""
        turns = [turn for row in rows for turn in (*(row.context or [""]), row.response or "")]
        hashes = [xxh3_64_intdigest(turn.encode().lower().translate(None, b" \t\r\n")) for turn in turns]
        return RowKeys(
            Ragged(np.array(hashes, np.uint64), np.array([max(len(row.context), 1) + 1 for row in rows], np.int32)),
            np.array(
                [xxh3_64_intdigest(row.dialogue_id.encode()) if row.dialogue_id else 0 for row in rows], np.uint64
            ),
        )

    @property
    def _responses(self) -> np.ndarray:
        return self.turns.starts + self.turns.lengths - 1

    def _any(self, by_turn: np.ndarray) -> np.ndarray:
        return np.bincount(self.turns.owners[by_turn], minlength=len(self.turns)) > 0

    def _exchanges(self) -> np.ndarray:
        """For each turn, a hash of it and the turn before it in the array."""
        return scramble(np.roll(self.turns.values, 1)) + self.turns.values

    def last_exchanges(self) -> np.ndarray:
        """An exchange is a turn and its answer; a row's last one is what it teaches or tests."""
        return self._exchanges()[self._responses]

    def hold_any(self, exchanges: np.ndarray) -> np.ndarray:
        """Which rows hold one of these sorted exchanges, in their context or at their end."""
        return self._any(among(self._exchanges(), exchanges) & (self.turns.places > 0))

    def wholes(self) -> np.ndarray:
        return np.add.reduceat(scramble(self.turns.values + self.turns.places.astype(np.uint64)), self.turns.starts)

    def continue_previous(self, response_before: np.uint64) -> tuple[np.ndarray, np.uint64]:
        """Which rows have the response of the row before them in their context; and the last response."""
        responses = self.turns.values[self._responses]
        overlap = np.concatenate([[response_before], responses[:-1]]).repeat(self.turns.lengths) == self.turns.values
        overlap[self._responses] = False
        return self._any(overlap), responses[-1]


def dialogue_keys(ids: np.ndarray, continues: np.ndarray, salt: int) -> np.ndarray:
    """One key for each dialogue: from its id, or else from where its chain of overlapping rows starts."""
    rows = np.arange(len(ids))
    rows -= (rows - np.maximum.accumulate(np.where(continues, 0, rows))) % _LONGEST_CHAIN
    return np.where(ids != 0, ids, scramble(rows, salt))
