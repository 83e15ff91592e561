"""Long names with one letter wrong, missing, added or swapped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rapidfuzz.distance import OSA

from kgdist.text import WordCache

SHORTEST = 10  # letters; one slip in a shorter name is too often another word
_LONGEST_WORD = 40


def _shortened(word: str) -> set[str]:
    """Two words that are one slip apart have one of these in common."""
    return {word, *(word[:place] + word[place + 1 :] for place in range(len(word)))}


def _can_slip(word: str) -> bool:
    """A number is never a slip for another: Store 12 is not Store 13."""
    return len(word) <= _LONGEST_WORD and word.isalpha()


class Typos:
    def __init__(self, names: Iterable[str]) -> None:
        """A name is its words with spaces between."""
        self._places: dict[str, set[tuple[int, int]]] = defaultdict(set)  # of a word in names: words before, in all
        for words in (name.split() for name in names if len(name) - name.count(" ") >= SHORTEST):
            for place, word in enumerate(words):
                if _can_slip(word):
                    self._places[word].add((place, len(words)))
        self._by_shortened: dict[str, list[str]] = defaultdict(list)
        for word in self._places:
            for shortened in _shortened(word):
                self._by_shortened[shortened].append(word)
        self.corrections = WordCache(self._correct, 1 << 17).__getitem__

    def _correct(self, word: str) -> list[tuple[str, ...]]:
        """The words of names that this may stand for: one, or two whose space is lost or mistyped."""
        if not self._places or not _can_slip(word):
            return []
        near = sorted({other for shortened in _shortened(word) for other in self._by_shortened.get(shortened, ())})
        pairs = ((word[:cut], word[cut + gap :]) for cut in range(1, len(word)) for gap in (0, 1))
        return [
            *((other,) for other in near if OSA.distance(word, other) == 1),
            *(pair for pair in pairs if pair[0] in self._places and pair[1] in self._places),
        ]

    def readings(self, words: Sequence[str], place: int) -> Iterator[tuple[int, int, str]]:
        """If the word at this place is a slip: runs of words around it, and what each would then say."""
        for correction in self.corrections(words[place]):
            for before, count in self._places[correction[0]]:
                start, stop = place - before, place - before + count - len(correction) + 1
                if start >= 0 and place < stop <= len(words):
                    name = " ".join([*words[start:place], *correction, *words[place + 1 : stop]])
                    if len(name) - count + 1 >= SHORTEST:
                        yield start, stop, name
