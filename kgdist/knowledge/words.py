"""Words as the linker and the lexical retriever both see them: without case, marks or escapes."""

import functools
import html
import itertools
import re
import threading
from typing import Any

import regex

from kgdist.errors import KgdistError
from kgdist.text import SPACED_LETTER, UNSPACED_CHARACTER, WordCache, character_terms, fold, normalized

_ASCII_WORD = re.compile(r"(?:(?<![A-Za-z0-9])[@#][A-Za-z0-9_]+|[A-Za-z0-9]+)(?:'[A-Za-z]+)*|&")
_LETTER = rf"[{SPACED_LETTER}--\p{{Hangul}}]"
_WORD = regex.compile(
    rf"(?V1)(?:(?<!{SPACED_LETTER})[@#](?:{_LETTER}+|\p{{Hangul}}+)|[{_LETTER}--_]+)(?:'{_LETTER}+)*"
    rf"|\p{{Hangul}}+|{UNSPACED_CHARACTER}|&"
)
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]")
_ESCAPE = re.compile(r"&(?:amp;)*#?\w{1,1000};")  # Python reads no number of thousands of digits
_SIGNS = str.maketrans("’‘ʼ´™®℠", "''''   ")
_SQUASH = str.maketrans("", "", "@#_'")
# Stop words that turn a meaning round, and so count in a search.
TURNING_WORDS = ("not", "no", "off", "under", "over", "above", "below", "before", "after", "against", "out")
HANGUL = regex.compile(r"\p{Hangul}")


def visible(text: str) -> str:
    """The text as a reader sees it, in one Unicode form. Its case is kept."""
    if "&" in text:
        text = _ESCAPE.sub(lambda escape: html.unescape(re.sub("(amp;)+(?=.)", "", escape[0])), text)
    return text if text.isascii() else normalized("NFKC", _INVISIBLE.sub("", text.translate(_SIGNS)))


def word_pattern(text: str) -> Any:
    """For visible text. Apostrophes and the signs of handles are part of a word."""
    return _ASCII_WORD if text.isascii() else _WORD


def _key(word: str) -> str:
    if word.isalnum():
        return fold(word, accents=False)
    return "and" if word == "&" else fold(word, accents=False).translate(_SQUASH)


key_of = WordCache(_key, 1 << 17).__getitem__  # `Joe's`, `@joes` and `#JOES` all give `joes`


def keys_of(text: str) -> list[str]:
    text = visible(text)
    return [key for word in word_pattern(text).findall(text) if (key := key_of(word))]


class Language:
    """Search terms: stems, without stop words."""

    def __init__(self, name: str) -> None:
        import Stemmer
        from bm25s import stopwords

        if (name := name.lower()) not in ("none", *Stemmer.algorithms()):
            raise KgdistError(f"knowledge.language: {name} is not none or one of {', '.join(Stemmer.algorithms())}")
        self._stemmer, self._lock = None if name == "none" else Stemmer.Stemmer(name, 0), threading.Lock()
        listed = getattr(stopwords, "STOPWORDS_EN_PLUS" if name == "english" else f"STOPWORDS_{name.upper()}", ())
        self.stop_words = frozenset(fold(word, accents=False) for word in listed)
        self._terms, self._is_english = WordCache(self._terms_of_word).__getitem__, name == "english"

    def _terms_of_word(self, word: str) -> tuple[str, ...]:
        if HANGUL.match(word):  # particles are written onto a noun, so each beginning of a word is a term
            return tuple(word[:end] for end in range(1, min(len(word), 8) + 1))
        plain = fold(word, accents=False).lstrip("@#")
        if self._is_english and (plain in TURNING_WORDS or plain.endswith("n't") or plain == "cannot"):
            return (plain if plain in TURNING_WORDS and plain != "no" else "not",)
        if word == "&" or (plain in self.stop_words and (len(word) > 1 or word in "aiI")):  # as in "gate B"
            return ()
        with self._lock:
            return (self._stemmer.stemWord(plain) if self._stemmer else plain,)

    def terms(self, text: str) -> list[str]:
        text = visible(text)
        found = list(itertools.chain.from_iterable(map(self._terms, word_pattern(text).findall(text))))
        return found if text.isascii() else found + character_terms(text, singles=False)


language_of = functools.cache(Language)
