"""The two features beyond the paper's: whether the facts answer the question, and whether they support a reply."""

from collections.abc import Sequence

from msgspec.structs import replace

from kgdist.config import BY_WORDS, CROSS_ENCODER
from kgdist.decoding.repetition import without_repeats
from kgdist.knowledge.cross_encoder import cross_encoder_of
from kgdist.knowledge.turns import Reader, is_question, reader_of
from kgdist.models.checker.claims import Claim
from kgdist.models.checker.judge import Judge, checker_fingerprint
from kgdist.records import NO_HABITS, Habits
from kgdist.reranking.evidence.finding import find_evidence
from kgdist.reranking.nbest import NBestRow
from kgdist.reranking.support import Grounds
from kgdist.text import sentences


def grounds_of(row: NBestRow, reader: Reader) -> Grounds:
    return Grounds(row.facts, [*row.entities, *row.fact_entities], row.context, reader)


def _claim(row: NBestRow, reply: str = "") -> Claim:
    return Claim(row.facts, "".join(row.context[-1:]), reply)


class Checker:
    """Threads may share it."""

    def __init__(self, name: str, language: str, device: str, habits: Habits = NO_HABITS) -> None:
        self._reader = reader_of(language, habits)
        self._judge = Judge(name, device) if checker_fingerprint(name) else None
        if self._judge:  # it reads a row's facts together, so another must rank them
            name = CROSS_ENCODER if self._reader.is_english else BY_WORDS
        self._score = None if name == BY_WORDS else cross_encoder_of(name, device)

    def with_evidence(self, rows: Sequence[NBestRow]) -> list[NBestRow]:
        """It needs no hypotheses, so it may come before a search."""
        found = find_evidence(rows, self._reader, self._score)
        for row, one in zip(rows, found):
            one.act = self._reader.act(row.context)
        if self._judge:
            asked = [(row, one) for row, one in zip(rows, found) if one.signs and one.act == "question"]
            for (_, one), chance in zip(asked, self._judge([_claim(row) for row, _ in asked])):
                one.signs |= {"checker.answers": round(2 * chance - 1, 3)}
        return [replace(row, evidence=one) for row, one in zip(rows, found)]

    def _is_courteous(self, reply: str, act: str) -> bool:
        parts, reader = sentences(reply), self._reader
        if (act == "greeting") != (reader.courtesy(parts[0]) == "greeting"):
            return False
        return all(not reader.claimed(one) if is_question(one) else reader.is_polite(one) for one in parts)

    def _checked(self, reply: str, row: NBestRow, grounds: Grounds) -> tuple[str, float]:
        """What is sound of it, and the support of its weakest statement.

        An answer must rest on a fact that answers, and loses later sentences that none backs. Chat must invent nothing.
        """
        assert row.evidence
        if not (reply := without_repeats(reply, row.facts)).strip():
            return reply, 0.0
        if row.evidence.act in ("chat", "nod"):
            return reply, float(not grounds.makes_up(reply, strictly=False))
        if row.evidence.act != "question":
            return reply, float(self._is_courteous(reply, row.evidence.act) and not grounds.makes_up(reply))
        statements = list(grounds.statements(reply))
        if not statements or not statements[0].support:  # what follows may lean on it
            return reply, 0.0
        if not any(place in row.evidence.facts for one in statements if one.support for place in one.facts):
            return reply, 0.0
        if unbacked := [one.text for one in statements if not one.support]:
            reply = " ".join(sentence for sentence in sentences(reply) if sentence not in unbacked)
        return reply, min(one.support for one in statements if one.support)

    def with_support(self, row: NBestRow) -> NBestRow:
        grounds, checked = grounds_of(row, self._reader), []
        for one in row.hypotheses:
            sound, support = self._checked(one.text, row, grounds)
            parts = row.evidence.parts if row.evidence and row.evidence.act == "question" and support else []
            cited = {place for statement in grounds.statements(sound) for place in statement.facts} if parts else set()
            missed, shortened = sum(map(cited.isdisjoint, filter(None, parts))), "" if sound == one.text else sound
            checked.append(replace(one, support=round(support, 3), shortened=shortened, missed=missed))
        if self._judge and row.evidence and row.evidence.act == "question":
            backed = [one for one in checked if one.support]  # words still rule out a number or a name from nowhere
            for one, chance in zip(backed, self._judge([_claim(row, one.said) for one in backed])):
                one.support = round(chance, 3)
        return replace(row, hypotheses=checked)

    def __call__(self, rows: Sequence[NBestRow]) -> list[NBestRow]:
        return list(map(self.with_support, self.with_evidence(rows)))
