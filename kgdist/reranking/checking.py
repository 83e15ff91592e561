"""The two features beyond the paper's: whether the facts answer the question, and whether they support a reply."""

from collections.abc import Sequence

from msgspec.structs import replace

from kgdist.config import BY_WORDS
from kgdist.decoding.repetition import without_repeats
from kgdist.knowledge.cross_encoder import cross_encoder_of
from kgdist.knowledge.turns import Reader, is_question, reader_of
from kgdist.reranking.evidence import find_evidence
from kgdist.reranking.nbest import Hypothesis, NBestRow
from kgdist.reranking.support import Grounds
from kgdist.text import sentences


def grounds_of(row: NBestRow, reader: Reader) -> Grounds:
    return Grounds(row.facts, [*row.entities, *row.fact_entities], row.context, reader)


class Checker:
    """Threads may share it."""

    def __init__(self, name: str, language: str, device: str) -> None:
        self._reader = reader_of(language)
        self._score = None if name == BY_WORDS else cross_encoder_of(name, device)

    def with_evidence(self, rows: Sequence[NBestRow]) -> list[NBestRow]:
        """It needs no hypotheses, so it may come before a search."""
        found = find_evidence(rows, self._reader, self._score)
        return [replace(row, evidence=replace(one, act=self._reader.act(row.context))) for row, one in zip(rows, found)]

    def _is_courteous(self, reply: str, act: str) -> bool:
        parts, reader = sentences(reply), self._reader
        if (act == "greeting") != (reader.courtesy(parts[0]) == "greeting"):
            return False
        return all(not reader.claimed(one) if is_question(one) else reader.is_polite(one) for one in parts)

    def _support(self, reply: str, row: NBestRow, grounds: Grounds) -> float:
        """That of its weakest statement. An answer must rest on a fact that answers, and chat must only invent none."""
        assert row.evidence
        if row.evidence.act == "chat":
            return float(not grounds.makes_up(reply, strictly=False))
        if row.evidence.act != "question":
            return float(self._is_courteous(reply, row.evidence.act) and not grounds.makes_up(reply))
        statements = list(grounds.statements(reply))
        answers = any(place in row.evidence.facts for one in statements for place in one.facts)
        return min(one.support for one in statements) if answers else 0.0

    def with_support(self, row: NBestRow) -> NBestRow:
        grounds = grounds_of(row, self._reader)

        def checked(one: Hypothesis) -> Hypothesis:
            sound = without_repeats(one.text, row.facts)
            support = round(self._support(sound, row, grounds), 3) if sound.strip() else 0.0
            return replace(one, support=support, shortened="" if sound == one.text else sound)

        return replace(row, hypotheses=list(map(checked, row.hypotheses)))

    def __call__(self, rows: Sequence[NBestRow]) -> list[NBestRow]:
        return list(map(self.with_support, self.with_evidence(rows)))
