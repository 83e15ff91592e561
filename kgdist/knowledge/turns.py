"""What a turn does, and what it is about, as far as its words tell."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Literal

from kgdist.knowledge import english
from kgdist.knowledge.words import TURNING_WORDS, language_of, visible
from kgdist.text import count_words, sentences

Act = Literal["question", "chat", "greeting", "thanks", "goodbye"]

_QUESTION_MARKS = ("?", "？", "؟")
_CLAUSE_END = re.compile(r"[,;:]\s|[，；]|\b(?:and|but|or|while|as well as|along with|plus|also)\b", re.IGNORECASE)
_MOST_KEYWORDS = 12
_MOST_IN_A_FOLLOW_UP = 2  # matters of its own


def plain(text: str) -> str:
    return visible(text).lower()


def is_question(sentence: str) -> bool:
    return sentence.rstrip("'\"”’).! ").endswith(_QUESTION_MARKS)


def clauses(sentence: str) -> list[str]:
    return _CLAUSE_END.split(sentence)


class Reader:
    """A *matter* is a search term, with synonyms taken as one."""

    def __init__(self, language: str) -> None:
        self._terms, self.is_english = language_of(language).terms, language.lower() == "english"
        lines = map(self._terms, english.SYNONYMS.splitlines() if self.is_english else ())
        self._heads = {term: terms[0] for terms in lines for term in terms}
        self._asking = self._listed(english.ASKING, *TURNING_WORDS)
        self._talking = self._asking | self._listed(english.TALKING, english.CALENDAR, english.POLITE)
        self._polite, self._calendar = self._asking | self._listed(english.POLITE), self._listed(english.CALENDAR)

    def _listed(self, *lists: str) -> set[str]:
        return self.matters(" ".join(lists)) if self.is_english else set()

    def terms(self, text: str) -> set[str]:
        return set(self._terms(re.sub(r"(?<=\w)['’]s\b", "", text)))

    def matters(self, text: str) -> set[str]:
        return {self._heads.get(term, term) for term in self.terms(text)}

    def told(self, fact: str) -> set[str]:
        """A sum of money tells a cost, in whatever words."""
        return self.matters(fact + " cost" * any(sign in fact for sign in "$£€¥₹"))

    def asked(self, question: str) -> set[str]:
        if (own := self.matters(question) - self._asking) or not self.is_english:
            return own
        return self.matters(" ".join(word for form, word in english.ASKED_BY.items() if form in plain(question)))

    def claimed(self, statement: str) -> set[str]:
        """The matters that would need a fact behind them. Numbers are judged apart."""
        return {matter for matter in self.matters(statement) - self._talking if not matter[0].isdigit()}

    def is_polite(self, sentence: str) -> bool:
        """Whether it says nothing, as "You're welcome" and "Have a good day" do."""
        return bool(self.courtesy(sentence)) or self.matters(sentence) <= self._polite

    def courtesy(self, text: str) -> Act | None:
        """Which one it is, if it is nothing more. Thanks may be flowery."""
        said, rest = plain(text), plain(text)
        for pattern in english.COURTESIES.values():
            rest = pattern.sub(" ", rest)
        kind = next((name for name, pattern in english.COURTESIES.items() if pattern.search(said)), None)
        spare = kind != "greeting" and count_words(text) > 4
        return kind if len(self.matters(rest) - self._polite) <= spare else None  # type: ignore[return-value]

    def questions(self, turn: str) -> list[str]:
        """Its sentences that ask for something that facts could tell. Bare keywords do, as in a search box."""
        if not (self.is_english and re.search("[a-z]", plain(turn))):
            return list(filter(is_question, sentences(turn)))
        own = [one for one in sentences(turn) if not english.CHATS.search(plain(one))]
        asking = [one for one in own if is_question(one) or english.ASKS.search(plain(one))]
        asking = [one for one in asking if not self.courtesy(one) or english.POINTS_BACK.search(plain(one))]
        are_keywords = count_words(turn) <= _MOST_KEYWORDS and not english.SPEAKS.search(plain(turn))
        return asking or [one for one in own if are_keywords and self.claimed(one) and not self.courtesy(one)]

    def act(self, context: list[str]) -> Act:
        """Words that answer a question of the other side's are chat, such as "Yes, thanks" or "Two people"."""
        turn, answers = "".join(context[-1:]), any(map(is_question, context[-2:-1]))
        if (kind := self.courtesy(turn)) and self.is_english and not self.questions(turn):
            return "chat" if answers and kind == "thanks" and plain(turn).startswith("ye") else kind
        asks = self.questions(turn) and (not answers or english.ASKS.search(plain(turn)) or "?" in visible(turn))
        return "question" if asks else "chat"

    def follows_up(self, turn: str) -> bool:
        """Whether it means little without the turns before it."""
        own = self.matters(turn) - self._asking
        points_back = self.is_english and english.POINTS_BACK.search(plain(turn))
        return len(own) <= (_MOST_IN_A_FOLLOW_UP if points_back else 0) and not self.courtesy(turn)

    def unknown_names(self, turn: str, known: Iterable[str]) -> list[str]:
        """The names that a turn asks about, of which these texts know nothing."""
        found = (next(filter(None, groups)) for groups in english.NAMES.findall(visible(turn)) if self.is_english)
        if not (names := {name: own for name in found if (own := self.matters(name) - self._asking - self._calendar)}):
            return []
        told: Collection[str] = self.matters(" ".join(known))
        return [name for name, own in names.items() if not own.issubset(told)]


reader_of = functools.cache(Reader)
