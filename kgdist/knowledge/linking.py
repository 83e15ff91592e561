"""Entity linking: which entities does a conversation mention, by @handle, #hashtag, name or alias?"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import regex

from kgdist.text import SPACED_LETTER, UNSPACED_CHARACTER, fold

_ASCII_WORD = re.compile(r"(?:(?<![a-z0-9])[@#][a-z0-9_]+|[a-z0-9]+)(?:'[a-z]+)*")
_WORD = regex.compile(
    rf"(?V1)(?:(?<!{SPACED_LETTER})[@#]{SPACED_LETTER}+|[{SPACED_LETTER}--_]+)(?:'{SPACED_LETTER}+)*"
    rf"|{UNSPACED_CHARACTER}"
)
_ACCENTS_AND_INVISIBLES = regex.compile(r"[\u0300-\u036f\ufe00-\ufe0f\p{Cf}]")
_APOSTROPHES = str.maketrans("’‘ʼ´", "''''")
_SQUASH = str.maketrans("", "", "@#_' ")


def _words(text: str) -> list[str]:
    """Words without case, accents or punctuation. Apostrophes and the signs of handles stay."""
    text = text.replace("&", " and ")
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    text = regex.sub("[™®℠]", " ", text).translate(_APOSTROPHES)
    return _WORD.findall(_ACCENTS_AND_INVISIBLES.sub("", unicodedata.normalize("NFD", fold(text))))


def handle_of(name: str) -> str:
    """`Joe's Pizza`, `@JoesPizza` and `#joes_pizza` all give `joespizza`."""
    return "".join(_words(name)).translate(_SQUASH)


class Linker:
    """Finds the longest name that starts at each word, from left to right."""

    def __init__(self, names: Iterable[tuple[str, int]], handles_only: bool = False) -> None:
        """`names` pairs each name or alias with the number of its entity."""
        self._handles: dict[str, list[int]] = {}
        self._names: dict[str, list[int]] = {}
        self._longest: dict[str, int] = {}  # by first word, the number of words in the longest name
        for name, entity in names:
            words = [word.translate(_SQUASH) for word in _words(name)]
            if not any(words):
                continue
            self._handles.setdefault("".join(words), []).append(entity)
            if not handles_only:
                self._names.setdefault(" ".join(words), []).append(entity)
                self._longest[words[0]] = max(len(words), self._longest.get(words[0], 0))

    def knows_handle(self, name: str) -> bool:
        return handle_of(name) in self._handles

    def link(self, turns: Sequence[str]) -> list[int]:
        """The entities mentioned, the latest mention first."""
        mentions = [entities for turn in turns for entities in self._mentions(turn)]
        return list(dict.fromkeys(entity for entities in reversed(mentions) for entity in entities))

    def _mentions(self, turn: str) -> Iterable[list[int]]:
        written = _words(turn)
        words = [word if word.isalnum() else word.translate(_SQUASH) for word in written]
        end = 0
        for start, word in enumerate(written):
            if start < end or not (words[start] in self._longest or not word.isalnum()):
                continue
            longest = min(self._longest.get(words[start], 1), len(words) - start)
            for stop in range(start + longest, start, -1):
                # The last word counts as it stands (Joe's), or without its ending (Sino's, Sino'll).
                lasts = (words[stop - 1], written[stop - 1].rpartition("'")[0].translate(_SQUASH))
                table = self._handles if stop == start + 1 and word[0] in "@#" else self._names
                keys = (" ".join([*words[start : stop - 1], last]) for last in lasts)
                if entities := next(filter(None, map(table.get, keys)), None):
                    yield entities
                    end = stop
                    break
