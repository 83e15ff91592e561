"""Whether a row's facts support a reply, and which of them do. It goes by words, and needs no model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kgdist.knowledge import english
from kgdist.knowledge.turns import Reader, clauses, is_question, plain
from kgdist.knowledge.words import visible
from kgdist.text import numbers, sentences

_IN_GROUPS = re.compile(r"\d(?:[ ().-]{0,2}\d){6,20}+(?![a-z])")  # as a phone number is
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][\w'’]+")
_LONGEST_PLAIN_FACT = 8  # matters. A longer one may well say both "is" and "is not".
_LONGEST_BARE_FACT = 3
_MOST_CITED = 3


def _values(text: str) -> set[str]:
    """$1,200.00 and 1200 are one."""
    return {re.sub(r"\.0+$|,(?=\d{3})", "", number) for number in numbers(_IN_GROUPS.sub(" ", text))}


def _long_numbers(text: str) -> list[str]:
    return [re.sub(r"\D", "", found) for found in _IN_GROUPS.findall(text)]


def _negates(text: str) -> bool:
    return english.NEGATES.search(plain(text)) is not None


@dataclass(frozen=True)
class Statement:
    text: str
    support: float  # the share of its matters that are in the facts; 0 if it makes something up, or turns a fact round
    facts: list[int]  # those that it rests on


class Grounds:
    def __init__(self, facts: Sequence[str], names: Sequence[str], context: Sequence[str], reader: Reader) -> None:
        """`names` are those of the entities that the facts are about."""
        self._facts, self._reader, self._question = facts, reader, "".join(context[-1:])
        self._matters, self._values = list(map(reader.stated, facts)), list(map(_values, facts))
        self._long_numbers = list(map(_long_numbers, facts))
        self._names, said = reader.terms(" ".join(names)), " ".join(context)
        self._named = reader.matters(" ".join([*names, said])).union(*self._matters)
        self._told, self._said = _values(" ".join(names)).union(*self._values), _values(said)
        self._read: dict[str, Statement | None] = {}  # the candidates of a beam share most of their sentences

    def _holding(self, number: str) -> list[int]:
        """A phone number may be said without its country's code."""
        return [place for place, own in enumerate(self._long_numbers) if any(one.endswith(number) for one in own)]

    def makes_up(self, text: str, strictly: bool = True) -> bool:
        """Whether it has a number or a name from nowhere. Unless `strictly`, small numbers are let through."""
        values = _values(text) - self._told - (set() if strictly else self._said)
        names = self._reader.claimed(" ".join(_NAME.findall(visible(text)))) if self._reader.is_english else set()
        return (
            any(strictly or (len(value) > 2 and ":" not in value) for value in values)
            or not all(map(self._holding, _long_numbers(text)))
            or not names <= self._named
        )

    def _turns_round(self, clause: str, cited: list[int]) -> bool:
        """Whether each fact on the clause's matter says the opposite, or gives another number."""
        if not (claimed := self._reader.claimed(clause) - self._names):
            return False
        holders = [place for number in _long_numbers(clause) for place in self._holding(number)]
        places = [place for place, own in enumerate(self._matters) if claimed <= own]
        if holders and all(claimed.isdisjoint(self._matters[place]) for place in holders):
            return bool(places)  # as when a phone number is given for an address
        spelt = {str(n) for n, word in enumerate(english.NUMBERS, 1) if word in plain(clause).split()}
        values = _values(clause) or spelt
        if _values(clause) and (claimed & self._reader.attributes).difference(*self._matters):
            return True  # "You can call them at 18 Alder Street"

        def disagrees(place: int) -> bool:
            parts = [part for part in clauses(self._facts[place]) if claimed <= self._reader.stated(part)]
            is_plain = len(self._matters[place]) <= _LONGEST_PLAIN_FACT
            differs = values and self._values[place] and values.isdisjoint(self._values[place])
            return bool(is_plain and parts and (differs or all(_negates(part) != _negates(clause) for part in parts)))

        return not set(places).isdisjoint(cited) and all(map(disagrees, places))

    def _support(self, sentence: str, claimed: set[str]) -> Statement:
        """Beside a bare fact, such as "There is an entry fee", one stray word may turn the meaning: "Entry is free"."""
        cited, share = self._cited(sentence, claimed), len(claimed & set().union(*self._matters)) / len(claimed)
        is_bare = all(len(self._matters[place]) <= _LONGEST_BARE_FACT for place in cited) and not numbers(sentence)
        is_turned = any(self._turns_round(clause, cited) for clause in clauses(sentence))
        return Statement(sentence, 0.0 if is_turned else share**3 if is_bare else share, cited)

    def _says_little(self, sentence: str) -> list[int]:
        """The facts behind one that has only a number, or only common words, as "The service is good" has."""
        own = self._reader.matters(sentence) - self._names
        shared = [place for place, matters in enumerate(self._matters) if len(own & matters) > 1]
        return self._cited(sentence, set()) or shared[:1]

    def _cited(self, sentence: str, claimed: set[str]) -> list[int]:
        """The fewest facts that hold its numbers and matters. Of those that hold as much, the one most like it."""
        own = [matters | values for matters, values in zip(self._matters, self._values)]
        cited = [places[0] for places in map(self._holding, _long_numbers(sentence)) if places]
        left, whole = (claimed | _values(sentence)).difference(*(own[n] for n in cited)), self._reader.matters(sentence)
        while len(cited) < _MOST_CITED and any(left & one for one in own):
            cited.append(max(range(len(own)), key=lambda n: (len(left & own[n]), len(whole & own[n]), -len(own[n]))))
            left -= own[cited[-1]]
        return list(dict.fromkeys(cited))

    def _yes_or_no(self, sentence: str, is_yes: bool) -> Statement:
        """A bare one needs a fact that says so in the question's own words."""
        reader = self._reader
        asked = reader.claimed(" ".join(reader.questions(self._question))) - self._names
        places = [
            place
            for place, fact in enumerate(self._facts)
            if asked and asked <= self._matters[place] and _negates(fact) != is_yes and not numbers(fact)
        ]
        return Statement(sentence, float(bool(places)), places[:1])

    def _statement(self, sentence: str) -> Statement | None:
        claimed = set() if is_question(sentence) else self._reader.claimed(sentence) - self._names
        if self.makes_up(sentence, strictly=bool(claimed)):
            return Statement(sentence, 0.0, [])
        if claimed:
            return self._support(sentence, claimed)
        cited = [] if is_question(sentence) else self._says_little(sentence)
        return Statement(sentence, 1.0, cited) if cited else None

    def statements(self, reply: str) -> Iterator[Statement]:
        """Questions and courtesies are none, unless they make something up."""
        parts = sentences(reply)
        for place, sentence in enumerate(parts):
            if sentence not in self._read:
                self._read[sentence] = self._statement(sentence)
            if statement := self._read[sentence]:
                yield statement
            elif not place and (answer := english.YES_OR_NO.match(plain(sentence))):
                statement = self._yes_or_no(sentence, bool(answer[1]))
                if statement.facts or not any(self._reader.claimed(one) for one in parts[1:] if not is_question(one)):
                    yield statement
