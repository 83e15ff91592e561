"""A row as every kind of evidence reads it."""

import math
import re
from collections.abc import Sequence

from kgdist.knowledge import english
from kgdist.knowledge.turns import Reader, is_question, plain
from kgdist.knowledge.words import key_of
from kgdist.records import Origin, as_heading
from kgdist.reranking.nbest import Evidence, NBestRow
from kgdist.text import count_words, sentences

_SHORT = 40  # words. Such a fact is quoted whole.


class Case:
    def __init__(self, row: NBestRow, reader: Reader) -> None:
        self.row, self.reader = row, reader
        self.origins = row.origins or [Origin()] * len(row.facts)
        self.owners = row.fact_entities or [""] * len(row.facts)
        self.turn = "".join(row.context[-1:]) if row.question is None else row.question
        self.names = " ".join(row.entities)
        if row.question is None and not row.origins:  # the first releases' data does not say where its names stand
            for name in row.entities:
                self.turn = re.sub(re.escape(name), "", self.turn, flags=re.IGNORECASE)
        # Facts that came with the question are about whatever it names.
        are_given = bool(row.facts) and not (row.origins or row.fact_entities or row.entities)
        self.has_subject = bool(row.entities) or are_given
        if are_given:
            self.names = " ".join(
                [*self.reader.unknown_names(self.turn, row.facts), *english.LAST_OBJECT.findall(self.turn)]
            )
        self.earlier = row.context[-3] if len(row.context) > 2 and self.reader.follows_up(self.turn) else ""

    def is_of_a_stranger(self, places: Sequence[int]) -> bool:
        """Whether it asks about a name that is neither its subject's nor in these facts."""
        known = [self.names, *(text for n in places for text in (self.owners[n], self.row.facts[n]))]
        return any(
            self.reader.unknown_names(turn, known) for turn in (self.turn, self.earlier * (not self.row.entities))
        )

    def is_anyones(self, places: Sequence[int]) -> bool:
        """Whether these facts are those of entities that were not asked about, as after "What is their address?"."""
        owners, turn = {self.owners[place] for place in places}, plain(self.turn)
        if self.has_subject or not self.owners[places[0]] or english.SEARCHES.search(turn):
            return False
        return len(owners) > 1 or self.is_of_a_stranger(places)

    def parts(self, place: int) -> tuple[str, list[str]]:
        """A fact's heading, and what could be quoted from it. What ends in a colon goes with what it announces."""
        origin, text = self.origins[place], self.row.facts[place]
        lead, body = text[origin.heading :][: origin.lead], text[origin.heading + origin.lead :]
        if origin.is_entry or count_words(body) <= _SHORT or "\n" in body:
            return text[: origin.heading], [lead + body]
        quotes: list[str] = []
        for sentence in sentences(body):
            if quotes and (quotes[-1].endswith(":") or is_question(quotes[-1]) or count_words(quotes[-1]) < 3):
                sentence = f"{quotes.pop()} {sentence}"
            quotes.append(sentence)
        return text[: origin.heading], [lead + quote for quote in quotes]

    def evidence(self, kind: str, signs: dict[str, float], places: Sequence[int], quote: str) -> Evidence:
        owner = self.owners[places[0]]
        is_plain = self.row.entities == [owner] or key_of(owner) in key_of(quote) or self.origins[places[0]].is_entry
        signs = {kind: 1.0} | {f"{kind}.{name}": round(float(value), 3) for name, value in signs.items()}
        return Evidence(signs, list(places), quote if is_plain else as_heading(owner) + quote)

    def unsaid(self, place: int, quote: str) -> float:
        """For a quote that opens with yes or no, the share of the question's matters that its fact lacks."""
        asked = (self.reader.asked if self.earlier else self.reader.matters)(self.turn)
        told = self.reader.told(self.row.facts[place]) | self.reader.stated(self.row.facts[place])
        return len(asked - told) / len(asked) if asked and english.YES_OR_NO.match(plain(quote)) else 0.0

    @property
    def length(self) -> float:
        return math.log1p(len(self.reader.terms(self.turn)))
