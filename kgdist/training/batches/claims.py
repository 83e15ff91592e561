"""A checker's examples, with no labels: each FACTS row gives a claim that holds, and the same one spoilt.

All follows from the row's seed and from a fixed sample of the stream, so it is the same on any rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import DECLINE, EOS, SEP, Tokenizer
from kgdist.knowledge import english
from kgdist.knowledge.turns import Reader, is_question, reader_of
from kgdist.models.checker.claims import Claim
from kgdist.records import Conversation
from kgdist.text import count_words, sentences
from kgdist.training.batches.rewriting import as_text

_ASKED_SHARE = 0.15  # of the rows teach whether facts answer, and the others whether they support
# Shares of a response's matters that are in its facts. In a corpus of chat, a response must have many to be trusted.
_CHATTY_MEDIAN, _LEAST, _LEAST_IN_CHAT, _MERE_CHAT = 0.25, 0.1, 0.6, 0.4
_SHORTEST_QUOTE = 4  # words
_MEASURED = 400  # rows, for that median
_LENDERS, _MOST_WITH_A_MATTER = 5, 300  # rows with a like question, among which one is drawn
_NAME = re.compile(r"(?:(?<=[a-z,] )|\b(?!The )(?=[A-Z]\w+ [A-Z]\w))(?!I\b)[A-Z][\w'’]+(?: (?:[A-Z][\w'’]*|&))*")
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class _Row:
    """With a claim that holds, for the transforms below to spoil. Each returns None if it does not apply."""

    claim: Claim
    lenders: list[Conversation]  # with a like question, and other facts
    stranger: Conversation  # any row
    reader: Reader
    random: Random

    def saying(self, reply: str) -> Claim | None:
        return replace(self.claim, reply=reply) if reply and reply != self.claim.reply else None

    def borrowed(self, wanted: Callable[[str], object] = bool) -> str:
        """A lender's response, with this row's name for its own, so that no name gives it away."""
        names = _NAME.findall(self.claim.reply)
        lent = [_statements(one.response or "") for one in self.lenders]
        lent = [text for text in lent if wanted(text) and len(_NAME.findall(text)) == bool(names)][:_LENDERS]
        return _NAME.sub(lambda _: max(names, key=len), self.random.choice(lent)) if lent else ""

    def with_one_changed(self, pattern: re.Pattern[str], new: Callable[[str], str]) -> Claim | None:
        """One of those that the reply has from its facts."""
        told = " ".join(self.claim.facts)
        if not (found := [one for one in pattern.finditer(self.claim.reply) if one[0] in told]):
            return None
        old, reply = self.random.choice(found), self.claim.reply
        return (
            None if (other := new(old[0])) in told else self.saying(reply[: old.start()] + other + reply[old.end() :])
        )


def _statements(response: str) -> str:
    return " ".join(one for one in sentences(response) if not is_question(one))


def _loosened(quote: str, random: Random) -> str:
    """It may lose its asides, its last clauses or its capitals, so that not only a very copy counts as supported."""
    clauses = re.sub(r" \([^()]*\)", "", quote).split(", ")
    short = ", ".join(clauses[: random.randint(1, len(clauses))])
    text = short if count_words(short) > 2 * _SHORTEST_QUOTE else quote
    return text.lower() if random.random() < 0.3 else text


def borrow_reply(row: _Row) -> Claim | None:
    return row.saying(row.borrowed())


def add_statement(row: _Row) -> Claim | None:
    lent = sentences(row.borrowed())
    return row.saying(" ".join(row.random.sample([row.claim.reply, max(lent, key=len)], 2))) if lent else None


def change_ending(row: _Row) -> Claim | None:
    """It begins as the reply does, and ends as a stranger's fact."""
    own, other = row.claim.reply.split(), row.random.choice(row.stranger.facts or [""]).split()
    if min(len(own), len(other)) <= 2 * _SHORTEST_QUOTE or " ".join(other) in row.claim.facts:
        return None
    return row.saying(
        " ".join(own[: row.random.randrange(len(own) // 2, len(own) - 2)] + other[-_SHORTEST_QUOTE - 1 :])
    )


def remove_evidence(row: _Row) -> Claim | None:
    """Every fact that shares a matter with the claim gives way to a stranger's."""
    claim, reader = row.claim, row.reader
    matters = reader.claimed(claim.reply) | reader.claimed(claim.question)
    others = [fact for fact in (*claim.facts, *(row.stranger.facts or ())) if matters.isdisjoint(reader.matters(fact))]
    return replace(claim, facts=others[: len(claim.facts)]) if others and others[0] != claim.facts[0] else None


def change_number(row: _Row) -> Claim | None:
    return row.with_one_changed(_NUMBER, lambda old: str(row.random.randrange(10 ** len(old))).zfill(len(old)))


def change_name(row: _Row) -> Claim | None:
    names = _NAME.findall(" ".join(row.stranger.facts or ()))
    return row.with_one_changed(_NAME, lambda _: row.random.choice(names)) if names else None


def turn_round(row: _Row) -> Claim | None:
    """A yes becomes a no, and the first verb or judgement its opposite."""
    if not row.reader.is_english or english.DISAGREEMENT.search(reply := row.claim.reply):
        return None
    answer = english.OPENING_ANSWER.match(reply)
    rest = reply[answer.end() :] if answer else reply
    opening = ("No" if answer[1].lower() == "yes" else "Yes") + answer[2] if answer else ""
    turned = english.HAS_OPPOSITE.sub(lambda word: english.OPPOSITES[word[0]], rest)
    if turned == rest or english.DENIAL.search(rest) or row.random.random() < 0.3:
        turned = english.DENIAL.sub("", rest, 1)
        turned = english.AUXILIARY.sub(r"\g<0> not", rest, 1) if turned == rest else turned
    return row.saying(opening + turned)


def split_opinions(row: _Row) -> Claim | None:
    """Agreement becomes "the reviews are split": in a lender's words, or else around the reply's own."""
    if not row.reader.is_english or english.DISAGREEMENT.search(reply := row.claim.reply):
        return None
    if not (lent := row.borrowed(english.DISAGREEMENT.search)):
        return None  # these people do not speak of opinions
    answer = english.OPENING_ANSWER.match(reply)
    own = reply[answer.end() if answer else 0 :].rstrip(".! ")
    return row.saying(row.random.choice([lent, row.random.choice(english.SPLITS).format(own[:1].lower() + own[1:])]))


# With how often each is tried first.
_SPOILERS = {borrow_reply: 8, split_opinions: 4, turn_round: 3, change_number: 3}
_SPOILERS |= {change_name: 1, remove_evidence: 1, add_statement: 2, change_ending: 2}


class ClaimMaker:
    rewrites = True
    new_targets = np.array([DECLINE])

    def __init__(self, sample: Examples, tokenizer: Tokenizer, language: str) -> None:
        self._tokenizer, self._reader = tokenizer, reader_of(language)
        self._sample = list(as_text(sample, tokenizer))
        self._declining = tokenizer.decode(tokenizer.declining)
        self._asked = [self._reader.topics(row.context[-1]) for row in self._sample]
        self._rows_asking: dict[str, list[int]] = defaultdict(list)
        for number, asked in enumerate(self._asked):
            for matter in asked if self._sample[number].response != self._declining else ():
                self._rows_asking[matter].append(number)
        shares = [self._share(row) for row in self._sample[:_MEASURED] if row.facts and row.response != self._declining]
        self._is_chat = np.median(shares or [1]) < _CHATTY_MEDIAN

    def _share(self, row: Conversation) -> float:
        reply, reader = _statements(row.response or ""), self._reader
        said = reader.claimed(reply)
        return len(said & reader.matters(" ".join(row.facts or ()))) / len(said) if said else float(bool(reply))

    def _lenders(self, row: Conversation) -> list[Conversation]:
        asked, own = self._reader.topics(row.context[-1]), set(row.facts or ())
        alike = {number for matter in asked for number in self._rows_asking.get(matter, [])[:_MOST_WITH_A_MATTER]}
        ranked = sorted(alike, key=lambda n: (-len(asked & self._asked[n]) / len(asked | self._asked[n]), n))
        return [
            self._sample[number]
            for number in ranked[: 8 * _LENDERS]
            if own.isdisjoint(self._sample[number].facts or ())
        ]

    def _claims(self, row: Conversation, random: Random) -> Iterator[tuple[Claim, bool]]:
        """A response with little from its facts may be mere chat, so a sentence of theirs stands in for it."""
        reader, claim = self._reader, Claim(row.facts or [], row.context[-1], _statements(row.response or ""))
        if row.response == self._declining or not claim.facts:
            yield replace(claim, reply=""), False
            return
        said, share = reader.claimed(claim.reply), self._share(row)
        is_trusted = share >= (_LEAST_IN_CHAT if self._is_chat else _LEAST) and bool(said or not self._is_chat)
        quotes = [
            one for fact in claim.facts for one in sentences(fact) if count_words(one) >= _SHORTEST_QUOTE
        ] or claim.facts
        quote = _loosened(max(quotes, key=lambda one: len(said & reader.matters(one))), random)
        is_asked = is_trusted and random.random() < _ASKED_SHARE
        good = replace(claim, reply="" if is_asked else claim.reply if is_trusted else quote)
        yield good, True
        if self._is_chat and share < _MERE_CHAT and random.random() < 0.3:
            yield claim, False
            return
        own = _Row(good, self._lenders(row), random.choice(self._sample), reader, random)
        in_turn = sorted(_SPOILERS, key=lambda spoil: random.expovariate(_SPOILERS[spoil]))
        if bad := next(filter(None, (spoil(own) for spoil in ([remove_evidence] if is_asked else in_turn))), None):
            yield bad, False

    def claims(self, examples: Examples, seeds: Sequence[int] | np.ndarray) -> list[tuple[Claim, bool]]:
        rows = zip(as_text(examples, self._tokenizer), seeds)
        return [made for row, seed in rows for made in self._claims(row, Random(int(seed)))]

    def __call__(self, examples: Examples, seeds: np.ndarray) -> Examples:
        claims, hold = zip(*self.claims(examples, seeds))
        pack, dtype = functools.cache(self._tokenizer.pack), self._tokenizer.dtype
        separator = np.array(SEP, dtype).tobytes()
        return Examples(
            Ragged.unpack([pack(one.question) + separator + pack(one.reply) for one in claims], dtype),
            Ragged.unpack([b""] * len(claims), dtype),
            Ragged.unpack([pack(fact) for one in claims for fact in one.facts], dtype),
            np.array([len(one.facts) for one in claims], np.int32),
            endings=np.where(hold, EOS, DECLINE).astype(dtype),
        )
