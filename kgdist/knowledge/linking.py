"""Entity linking: which entities does a turn mention, by @handle, #hashtag, name or alias?"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kgdist.knowledge.typos import Typos
from kgdist.knowledge.words import HANGUL, key_of, keys_of, visible, word_pattern

_LONGEST_PARTICLES = 4  # syllables
_NAMING_WORDS, _VERBS = ("called", "named"), ("is", "has", "was")

Spellings = dict[str, list[int]]  # the entities of one name, by how it is written, in lower case


@dataclass(frozen=True)
class Mention:
    entities: list[int]  # a turn's mentions of one name share this list, which for a chain is long
    start: int  # in the turn's visible text
    end: int
    is_capitalised: bool


@dataclass(frozen=True)
class _Match:
    start: int  # in words
    stop: int
    spellings: Spellings
    is_exact: bool = True


class _Turn:
    def __init__(self, text: str) -> None:
        self.text = visible(text)
        self.written: list[str] = word_pattern(self.text).findall(self.text)
        self.keys = list(map(key_of, self.written))
        self.is_shouted = self.text.isupper()
        self.entities: dict[tuple[str, ...], list[int]] = {}  # of the spellings that it has mentioned

    @functools.cached_property
    def places(self) -> list[Any]:
        return list(word_pattern(self.text).finditer(self.text))

    @functools.cached_property
    def title_starts(self) -> list[int]:
        """For each word, where the capitalised words that lead up to it begin."""
        starts = [0]
        for place, word in enumerate(self.written[:-1], 1):
            starts.append(starts[-1] if word.istitle() and self.before(place) == " " else place)
        return starts

    def stems(self, place: int) -> list[str]:
        """A name's last word counts as it stands (Joe's), or without its ending (Sino's, or a Korean particle)."""
        word, key = self.written[place], self.keys[place]
        if "'" in word:
            return [key, key_of(word.rpartition("'")[0])]
        if not key.isascii() and HANGUL.match(key):
            return [key, *(key[:-cut] for cut in range(1, min(_LONGEST_PARTICLES, len(key) - 2) + 1))]
        return [key]

    def before(self, place: int) -> str:
        """What stands between a word and the one before it."""
        return self.text[self.places[place - 1].end() if place else 0 : self.places[place].start()]

    def opens_sentence(self, place: int) -> bool:
        return not place or any(sign in self.before(place) for sign in ".!?\n")


def handle_of(name: str) -> str:
    """`Joe's Pizza`, `@JoesPizza` and `#joes_pizza` all give `joespizza`."""
    return "".join(keys_of(name))


def entities_of(mentions: Iterable[Mention]) -> list[int]:
    """Each once, in the order of the mentions."""
    lists = {id(mention.entities): mention.entities for mention in mentions}
    return list(dict.fromkeys(itertools.chain.from_iterable(lists.values())))


class Linker:
    """Of names that overlap, the longest counts."""

    def __init__(
        self,
        names: Iterable[tuple[str, int]],
        handles_only: bool = False,
        forgiving: bool = False,
        ordinary: Collection[str] = frozenset(),
        stop_words: Collection[str] = frozenset(),
    ) -> None:
        """`names` pairs each name or alias with the number of its entity. A `forgiving` linker allows for a typo."""
        self._forgiving, self._ordinary, self._stop_words = forgiving and not handles_only, ordinary, stop_words
        self._handles: dict[str, Spellings] = {}
        self._names: dict[str, Spellings] = {}
        self._longest: dict[str, int] = {}  # by first word, the number of words in the longest name
        for name, entity in names:
            if not (words := keys_of(name)):
                continue
            spelling = " ".join(visible(name).casefold().split())
            self._handles.setdefault("".join(words), {}).setdefault(spelling, []).append(entity)
            if not handles_only:
                self._names.setdefault(" ".join(words), {}).setdefault(spelling, []).append(entity)
                self._longest[words[0]] = max(len(words), self._longest.get(words[0], 0))
        # A turn's mentions, from left to right. Neighbouring rows share their turns.
        self.mentions = functools.lru_cache(256)(self._find)

    @functools.cached_property
    def _typos(self) -> Typos:
        return Typos(self._names)

    def knows_handle(self, name: str) -> bool:
        return handle_of(name) in self._handles

    def without(self, turn: str, entities: Collection[int]) -> str:
        """A turn's visible text, without its mentions of these entities."""
        text, kept, start, is_meant = visible(turn), [], 0, dict[int, bool]()
        for mention in self.mentions(text) if entities else ():
            if (key := id(mention.entities)) not in is_meant:
                is_meant[key] = any(entity in entities for entity in mention.entities)
            if is_meant[key]:
                kept.append(text[start : mention.start])
                start = mention.end
        return "".join(kept) + text[start:]

    def _exact_matches(self, turn: _Turn) -> Iterator[_Match]:
        keys = turn.keys
        for start, word in enumerate(turn.written):
            if keys[start] not in self._longest and word.isalnum() and word.isascii():
                continue
            for stop in range(min(start + self._longest.get(keys[start], 1), len(keys)), start, -1):
                table = self._handles if stop == start + 1 and word[0] in "@#" else self._names
                names = (" ".join([*keys[start : stop - 1], last]) for last in turn.stems(stop - 1))
                if spellings := next(filter(None, map(table.get, names)), None):
                    yield _Match(start, stop, spellings)

    def _near_matches(self, turn: _Turn, exact: list[_Match]) -> Iterator[_Match]:
        """A word of a name that is rightly written is no slip, nor is an ordinary one in lower case."""
        taken = {place for match in exact for place in range(match.start, match.stop)}
        for place in itertools.compress(itertools.count(), map(self._typos.corrections, turn.keys)):
            word, key = turn.written[place], turn.keys[place]
            if not (place in taken or key in self._stop_words or (key in self._ordinary and word.islower())):
                readings = self._typos.readings(turn.keys, place)
                yield from (
                    _Match(start, stop, self._names[name], False)
                    for start, stop, name in readings
                    if name in self._names
                )

    def _is_ordinary(self, key: str) -> bool:
        return key in self._ordinary or key in self._stop_words or (self._forgiving and len(key) == 1 and key.isascii())

    def _ends_an_address(self, turn: _Turn, match: _Match) -> bool:
        """As Boulevard does in "20 Stevens Creek Boulevard"."""
        if not self._forgiving or match.stop - match.start > 1:
            return False
        start = turn.title_starts[match.start]
        return 0 < start < match.start and turn.keys[start - 1].isdecimal() and turn.before(start) == " "

    def _is_meant_as_name(self, turn: _Turn, match: _Match) -> bool:
        """An ordinary word, as in "can I ask" or "the office is closed", is a name only with a further sign of it."""
        content = [place for place in range(match.start, match.stop) if turn.keys[place] not in self._stop_words]
        if len(content) > 1 or (content and not self._is_ordinary(turn.keys[content[0]])):
            return not self._ends_an_address(turn, match)
        is_named = match.start > 0 and turn.keys[match.start - 1] in _NAMING_WORDS
        is_quoted = turn.before(match.start).endswith(('"', "“", "«"))
        with_signs = (spelling for spelling in match.spellings if spelling.endswith(("+", "#")))
        has_signs = any(_is_written_at(one, turn.text, turn.places[match.start].start()) for one in with_signs)
        if turn.written[match.start][0] in "@#" or is_named or is_quoted or has_signs:
            return True
        capitals = [n for n in content or range(match.start, match.stop) if turn.written[n][0].isupper()]
        if not capitals or turn.is_shouted or turn.written[capitals[-1]] == "I":
            return False
        is_subject = match.stop < len(turn.keys) and turn.keys[match.stop] in _VERBS
        return not turn.opens_sentence(capitals[-1]) or (bool(content) and is_subject)

    def _mention(self, turn: _Turn, match: _Match) -> Mention:
        start, end = turn.places[match.start].start(), turn.places[match.stop - 1].end()
        chosen = list(match.spellings)
        if len(chosen) > 1:  # C, C++ and C#: the longest that is written there wins
            written = [one for one in chosen if _is_written_at(one, turn.text, start)]
            chosen = [max(written, key=len)] if written else chosen
        if (key := tuple(chosen)) not in turn.entities:
            turn.entities[key] = [entity for spelling in chosen for entity in match.spellings[spelling]]
        return Mention(turn.entities[key], start, end, turn.written[match.start][0].isupper())

    def _find(self, text: str) -> list[Mention]:
        turn = _Turn(text)
        matches = list(self._exact_matches(turn))
        if self._forgiving:
            matches += self._near_matches(turn, matches)
        found, free = [], [True] * len(turn.keys)
        for match in sorted(matches, key=lambda match: (match.start - match.stop, not match.is_exact, match.start)):
            if all(free[match.start : match.stop]) and self._is_meant_as_name(turn, match):
                found.append(self._mention(turn, match))
                free[match.start : match.stop] = [False] * (match.stop - match.start)
        return sorted(found, key=lambda mention: mention.start)


def _is_written_at(spelling: str, text: str, first_word: int) -> bool:
    lead = len(spelling) - len(spelling.lstrip(".+*!¡¿(@#"))
    start = max(first_word - lead, 0)
    return " ".join(text[start : start + 2 * len(spelling)].casefold().split()).startswith(spelling)
