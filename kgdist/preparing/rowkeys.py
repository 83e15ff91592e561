"""Rows reduced to 64-bit hashes, so that a whole corpus can be split and checked for leaks in memory."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex
from xxhash import xxh3_64_intdigest

from kgdist.data.examples import Ragged
from kgdist.data.hashing import among, scramble
from kgdist.records import Conversation
from kgdist.text import fold

_LONGEST_CHAIN = 200  # rows; bounds the damage when stock phrases chain unrelated dialogues
_IGNORED = regex.compile(r"[\s\p{P}\p{Cf}\p{Cc}`´ʼ\u0307\ufe0f]+")  # U+0307 is what İ leaves in lower case
_IGNORED_ASCII = bytes(code for code in range(128) if _IGNORED.match(chr(code)))


def bare_text(turn: str) -> bytes:
    return _IGNORED.sub("", fold(html.unescape(turn).replace("´", "")).replace("ı", "i")).encode()


def _hashes(turns: list[str]) -> list[int]:
    """Letter case, Unicode form, spaces and punctuation do not tell turns apart, unless a turn has nothing else."""
    # ASCII takes one call for all turns. No UTF-8 holds the byte 255.
    plain = b"\xff".join(map(str.encode, turns)).lower().translate(None, _IGNORED_ASCII).split(b"\xff")
    return [
        xxh3_64_intdigest((bare if turn.isascii() and "&" not in turn else bare_text(turn)) or turn.strip().encode())
        for turn, bare in zip(turns, plain)
    ]


@dataclass(frozen=True)
class RowKeys:
    turns: Ragged  # by row: its context's turns, then its response
    dialogue_ids: np.ndarray  # [rows], 0 for none

    @staticmethod
    def of(rows: Sequence[Conversation], file: str) -> "RowKeys":
        """An id names a dialogue only within its file."""
        turns = [turn for row in rows for turn in (*(row.context or [""]), row.response or "")]
        salt = xxh3_64_intdigest(os.fsencode(file))
        ids = [xxh3_64_intdigest(row.dialogue_id.encode(), salt) if row.dialogue_id else 0 for row in rows]
        lengths = np.array([max(len(row.context), 1) + 1 for row in rows], np.int32)
        return RowKeys(Ragged(np.array(_hashes(turns), np.uint64), lengths), np.array(ids, np.uint64))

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

    def seniority(self) -> np.ndarray:
        """Each row's content, in 63 bits that sort rows with shorter contexts first."""
        return self.turns.lengths.clip(max=127).astype(np.uint64) << np.uint64(56) | self.wholes() >> np.uint64(8)

    def continue_previous(self, response_before: np.uint64) -> tuple[np.ndarray, np.uint64]:
        """Which rows have the response of the row before them in their context; and the last response."""
        responses = self.turns.values[self._responses]
        overlap = np.concatenate([[response_before], responses[:-1]]).repeat(self.turns.lengths) == self.turns.values
        overlap[self._responses] = False
        return self._any(overlap), responses[-1]


def dialogue_keys(ids: np.ndarray, continues: np.ndarray, seniority: np.ndarray) -> np.ndarray:
    """For each row, the `seniority` of its dialogue's earliest row: a key that depends on no row's place or id.

    A dialogue is the rows with one id, or else a chain of neighbouring rows that overlap.
    """
    first = np.arange(len(ids))
    first -= (first - np.maximum.accumulate(np.where(continues & (ids == 0), 0, first))) % _LONGEST_CHAIN
    if len(named := np.flatnonzero(ids)):
        _, firsts, dialogue = np.unique(ids[named], return_index=True, return_inverse=True)
        first[named] = named[firsts][dialogue]
    earliest = seniority.copy()
    np.minimum.at(earliest, first, seniority)
    return earliest[first]
