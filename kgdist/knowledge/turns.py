"""What a turn does, and what it is about, as far as its words tell."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Literal

from kgdist.knowledge import english
from kgdist.knowledge.words import TURNING_WORDS, language_of, visible
from kgdist.records import NO_HABITS, Habits
from kgdist.text import count_words, sentences

Act = Literal["question", "chat", "nod", "greeting", "thanks", "goodbye"]

_QUESTION_MARKS = ("?", "？", "؟")
_CLAUSE_END = re.compile(r"[,;:]\s|[，；?]|\b(?:and|but|or|while|as well as|along with|plus|also)\b", re.IGNORECASE)
_POSSESSIVE = re.compile(r"(?<=\w)['’]s\b")
_LONGEST_READ = 1_000  # characters at the end of a text, in which patterns are looked for
_MOST_KEYWORDS = 20
_MOST_IN_A_FOLLOW_UP = 2  # matters of its own


def plain(text: str) -> str:
    return visible(text)[-_LONGEST_READ:].lower()


def is_question(sentence: str) -> bool:
    return sentence.rstrip("'\"”’).! ").endswith(_QUESTION_MARKS)


def _asks(sentence: str) -> bool:
    return bool(re.search(r"\?(?!\w+=)", sentence) or english.ASKS.search(plain(sentence)))  # but not in a web address


def clauses(sentence: str) -> list[str]:
    return _CLAUSE_END.split(sentence)


class Reader:
    """A *matter* is a search term, with synonyms taken as one."""

    def __init__(self, language: str, habits: Habits = NO_HABITS) -> None:
        self._terms, self.is_english = language_of(language).terms, language.lower() == "english"
        self._heads: dict[str, str] = {}
        self._heads = self._by_first_word(english.SYNONYMS)
        self.attributes = set(self._heads.values())
        self._related, self.cues = self._by_first_word(english.RELATED), dict(habits.cues)
        self._asking = self._listed(english.ASKING, *TURNING_WORDS)
        self._talking = self._asking | self._listed(english.TALKING, english.CALENDAR, english.POLITE) | {*habits.talk}
        self._polite, self._vague = self._asking | self._listed(english.POLITE), self._listed(english.VAGUE)
        self._no_names = self._asking | self._listed(english.CALENDAR, english.SYNONYMS, english.RELATED)
        self._idle = self._asking | {*habits.idle}

    def _by_first_word(self, table: str) -> dict[str, str]:
        lines = [[self._heads.get(term, term) for term in self._terms(line)] for line in table.splitlines()]
        return {term: terms[0] for terms in lines for term in terms if self.is_english}

    def _listed(self, *lists: str) -> set[str]:
        return self.matters(" ".join(lists)) if self.is_english else set()

    def terms(self, text: str) -> set[str]:
        return set(self._terms(_POSSESSIVE.sub("", text)))

    def matters(self, text: str) -> set[str]:
        return {self._heads.get(term, term) for term in self.terms(text)}

    def stated(self, fact: str) -> set[str]:
        """A sum of money states a cost, in whatever words."""
        return self.matters(fact + " cost" * any(sign in fact for sign in "$£€¥₹"))

    def told(self, fact: str) -> set[str]:
        """What a fact is about, to be compared with what is `asked`."""
        return {self._related.get(matter, matter) for matter in self.stated(fact)}

    def topics(self, question: str, names: str = "") -> set[str]:
        """All that a question speaks of, beside what is left in it of these names."""
        matters = self.matters(question) - self._asking
        return {self._related.get(matter, matter) for matter in matters - (self.terms(names) - self._no_names)}

    def asked(self, question: str, names: str = "") -> set[str]:
        own = self.topics(question, names) - self._idle
        if own or not self.is_english:
            return own - self._vague or own
        return self.matters(" ".join(word for form, word in english.ASKED_BY.items() if form in plain(question)))

    def asked_apart(self, turn: str, names: str) -> list[set[str]]:
        """What each clause of its questions is about."""
        parts = (part for sentence in self.questions(turn) or [turn] for part in clauses(sentence))
        parts = (found[0] if (found := english.PLAIN_ASKS.search(plain(part))) else part for part in parts)
        asked = [own for part in parts if (own := self.asked(english.PURPOSE.sub("", part), names))]
        return [own for own in asked if own - self._vague or "number" in own] or asked

    def claimed(self, statement: str) -> set[str]:
        """The matters that would need a fact behind them. Numbers are judged apart."""
        return {matter for matter in self.matters(statement) - self._talking if not matter[0].isdigit()}

    def is_polite(self, sentence: str) -> bool:
        """Whether it says nothing, as "You're welcome" and "Have a good day" do."""
        return bool(self.courtesy(sentence)) or self.matters(sentence) <= self._polite

    def courtesy(self, text: str) -> Act | None:
        """Which one it is, if it is nothing more. Thanks may be flowery."""
        said = rest = plain(text)
        for pattern in english.COURTESIES.values():
            rest = pattern.sub(" ", rest)
        kind = next((name for name, pattern in english.COURTESIES.items() if pattern.search(said)), None)
        spare = kind != "greeting" and count_words(text) > 4
        return kind if len(self.matters(rest) - self._polite) <= spare else None  # type: ignore[return-value]

    def questions(self, turn: str) -> list[str]:
        """Its sentences that ask for something that facts could tell. Bare keywords do, as in a search box."""
        turn = turn[-_LONGEST_READ:]
        if not (self.is_english and re.search("[a-z]", plain(turn))):
            return list(filter(is_question, sentences(turn)))
        own = [one for one in sentences(turn) if not english.CHATS.search(plain(one))]
        asking = [one for one in own if _asks(one)]
        asking = [one for one in asking if not self.courtesy(one) or english.POINTS_BACK.search(plain(one))]
        are_keywords = count_words(turn) <= _MOST_KEYWORDS and not english.SPEAKS.search(plain(turn))
        return asking or [one for one in own if are_keywords and self.claimed(one) and not self.courtesy(one)]

    def act(self, context: list[str]) -> Act:
        """Words that answer the other side are chat, such as "Yes, thanks", or "Two people" after "How many?"."""
        if english.NODS.fullmatch(plain(turn := "".join(context[-1:]))):
            return "nod"
        if not (questions := self.questions(turn)):
            kind = self.courtesy(turn) if self.is_english else None
            return "chat" if not kind or (context[1:] and english.AGREES.match(plain(turn))) else kind
        if not context[1:] or any(map(_asks, questions)):
            return "question"
        own = self.claimed(turn)  # keywords, within a conversation
        return "question" if len(own) > 2 or not own.isdisjoint({*self._heads, *self._related}) else "chat"

    def follows_up(self, turn: str) -> bool:
        """Whether it means little without the turns before it."""
        own = self.matters(turn) - self._asking
        points_back = self.is_english and english.POINTS_BACK.search(plain(turn))
        return len(own) <= (_MOST_IN_A_FOLLOW_UP if points_back else 0) and not self.courtesy(turn)

    def unknown_names(self, turn: str, known: Iterable[str]) -> list[str]:
        """The names that a turn asks about, of which these texts know nothing."""
        found = (
            next(filter(None, groups))
            for groups in english.NAMES.findall(visible(turn)[-_LONGEST_READ:])
            if self.is_english
        )
        if not (names := {name: own for name in found if (own := self.matters(name) - self._no_names)}):
            return []
        told: Collection[str] = self.matters(" ".join(known))
        return [name for name, own in names.items() if not own.issubset(told)]


reader_of = functools.cache(Reader)
