"""Whether a reply loops or says a thing twice, and what is left of it without that. The word lists are English."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from kgdist.text import SENTENCE_END, SPACED_LETTER, UNSPACED_CHARACTER, fold

_Words = tuple[str, ...]
_Repeat = tuple[int, _Words, int]  # the word at which it starts; a phrase; how often a fact must not say that

_WORD = regex.compile(
    rf"(?V1){UNSPACED_CHARACTER}|\d+(?:[.,:]\d+)+|{SPACED_LETTER}+(?:['’-](?=\p{{L}}){SPACED_LETTER}+)*"
)
_CLAUSE_END = regex.compile(  # but not the "and" of "Bed and Breakfast"
    r",\s|[;，；、]|\s[-–—]\s"
    r"|\b(?!and \p{Lu}\p{L}(?<=\b\p{Lu}\p{L}* and ..))(?i:and|but|or|while|whereas|(?:al)?though|so)\b"
)
_DOUBLED = regex.compile(r"\b(\w+) (?:and|or) (\1)\b")
_STUTTER = regex.compile(r"(?=\w{12})(\w{1,8}?)\1{5}")
_LONGEST_LOOP, _SHORT_CLAUSE = 20, 3  # words
_PHRASE, _LONG_PHRASE = 4, 9  # within a clause, and anywhere. People say shorter ones twice when they compare.
_LONG_NUMBER = 7  # digits. Times, prices and years come up twice for good reasons.
_DETERMINERS = _WORD.findall("the their its his her our your a an")
_JOINS = [("and",), ("or",), ("and", "very"), ("and", "also")]
_FINE_TWICE = _WORD.findall("you there that this more less again over better worse round very really yes")
_LEAVES_OPEN = _DETERMINERS + _WORD.findall("and or but is are was were of to at in with that both")
_LEADS_IN = _WORD.findall("according although though while if when since because as based despite from for in of")


def _words(text: str) -> _Words:
    return tuple(map(fold, _WORD.findall(text)))


def _count(phrase: _Words, words: _Words) -> int:
    return sum(words[start : start + len(phrase)] == phrase for start, word in enumerate(words) if word == phrase[0])


def _loops(words: _Words, clauses: list[range]) -> Iterator[_Repeat]:
    """A phrase straight after itself, or after an "and"."""
    starts = {clause.start for clause in clauses}
    for start, word in enumerate(words):
        if _STUTTER.search(word):
            yield start, (word,), 0
        gap = next((len(join) for join in _JOINS if words[max(start - len(join), 0) : start] == join), 0)
        for size in range(1, min(start - gap, _LONGEST_LOOP) + 1):
            first, stop = start - gap - size, start + size
            if words[first : first + size] != words[start:stop]:
                continue
            if size == 1:
                is_listed = bool(gap) or range(start, stop) in clauses  # "fresh, crisp, crisp, and cheap"
                loops = (is_listed and len(word) > 2 and word not in _FINE_TWICE) or word in words[stop : stop + 1]
            else:  # but not "... say the guests. The guests also ..."
                loops = bool(gap) or start not in starts or first in starts or stop in (*starts, len(words))
            if loops:
                yield start, words[first:stop], 0


def _numbers(written: list[str]) -> Iterator[range]:
    """Long ones, which may be written in groups; and those of houses, with their streets."""
    for start in (place for place, word in enumerate(written) if word.isdecimal()):
        stop, digits = start, 0
        while stop < len(written) and written[stop].isdecimal() and digits < _LONG_NUMBER:
            stop, digits = stop + 1, digits + len(written[stop])
        if digits >= _LONG_NUMBER:
            yield range(start, stop)
        elif digits > 1 and sum(word.istitle() for word in written[stop : stop + 2]) == 2:
            yield range(start, stop + 2)


def _said_again(written: list[str], words: _Words, clauses: list[range]) -> Iterator[_Repeat]:
    """A number, a phrase or a whole clause; or the last clause's subject, with another number."""
    spans = [*_numbers(written), *(range(end - _LONG_PHRASE, end) for end in range(_LONG_PHRASE, len(words) + 1))]
    for clause in (own for own in clauses if "than" not in words[own.start : own.stop]):
        for start in clause[_PHRASE : 1 - _PHRASE]:
            if _count(words[start : start + _PHRASE], words[clause.start : start]):
                spans.append(range(start, start + _PHRASE))
    for last, clause in pairwise(clauses):
        own = clause[1:] if words[clause.start] in _DETERMINERS else clause
        if len(clause) >= _SHORT_CLAUSE:
            spans.append(own)
        if len(own) > _SHORT_CLAUSE and words[own[-2]] == "been":  # "... has been made. ... has been confirmed."
            spans.append(own[:-1])
        for place in own[2:4]:
            gives_number = words[place - 1] == "is" and words[place].isdecimal()
            if gives_number and _count(words[own.start : place], words[last.start : last.stop]):
                spans.append(range(own.start, place))
    for span in spans:
        if before := _count(phrase := words[span.start : span.stop], words[: span.start]):
            yield span.start, phrase, before


def _first_repeat(reply: str, facts: Sequence[str]) -> int | None:
    """Where the reply first says a thing more often than any one of its facts does."""
    starts, words = [found.start() for found in _WORD.finditer(reply)], _words(reply)
    breaks = sorted(found.span() for pattern in (SENTENCE_END, _CLAUSE_END) for found in pattern.finditer(reply))
    edges = [0, *(bisect_left(starts, edge) for span in breaks for edge in span), len(words)]
    clauses = list(filter(None, map(range, edges[::2], edges[1::2])))
    found = sorted([*_loops(words, clauses), *_said_again(_WORD.findall(reply), words, clauses)])
    told = list(map(_words, facts)) if found else []
    unfounded = (place for place, phrase, most in found if all(_count(phrase, fact) <= most for fact in told))
    return next((starts[place] for place in unfounded), None)


def repeats(reply: str, facts: Sequence[str]) -> bool:
    """Whether the reply loops, or says a number, phrase or sentence twice where its facts do not."""
    return _first_repeat(reply, facts) is not None


def _stands_alone(clauses: str) -> bool:
    """Whether a sentence may end after these."""
    words = _words(clauses)
    return (
        len(words) >= _SHORT_CLAUSE and words[-1] not in _LEAVES_OPEN and (words[0] not in _LEADS_IN or "," in clauses)
    )


def _cut(reply: str, place: int) -> str:
    """Without the rest of the sentence, from the clause in which this place lies."""
    ends = [0, *(found.start() for found in SENTENCE_END.finditer(reply)), len(reply)]
    start, end = max(end for end in ends if end <= place), min(end for end in ends if end > place)
    sign = reply[start:end].rstrip()[-1]
    for found in reversed(list(_CLAUSE_END.finditer(reply, start, place))):
        if _stands_alone(kept := reply[start : found.start()].rstrip(" ,;-–—")):
            return reply[:start] + kept + (sign if sign in "!?。！？" else ".") + reply[end:]
    return (reply[:start] + reply[end:]).strip()


def without_repeats(reply: str, facts: Sequence[str]) -> str:
    """With a doubled word said once, and each sentence ended before it repeats anything. Nothing may be left."""
    while (place := _first_repeat(reply, facts)) is not None:
        doubled = next((found for found in _DOUBLED.finditer(reply) if found.start(2) == place), None)
        reply = reply[: doubled.end(1)] + reply[doubled.end() :] if doubled else _cut(reply, place)
    return reply
