"""What a word, a term, a number and a sentence are, in scripts with spaces and without."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import regex

T = TypeVar("T")
LONGEST_WORD = 200  # characters; longer ones are cut for training, and not cached

# Scripts written without spaces. Each character of these, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
UNSPACED_CHARACTER = rf"{_UNSPACED}\p{{M}}*"
CHARACTER = r"(?:\p{RI}{2}(?=\p{RI})|\X)"  # as a reader counts them; in a row of flags, \X alone counts back each time
SPACED_LETTER = rf"[\w--{_UNSPACED}]"

_UNSPACED_CHARACTER = regex.compile(UNSPACED_CHARACTER)
_UNSPACED_RUN = regex.compile(rf"(?:{UNSPACED_CHARACTER})+")
_MANY_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{32,}")  # those two decompose into marks
_ACCENT = regex.compile(r"(?V1)[\p{Mn}&&[\p{Diacritic}\p{Inherited}]]")  # and points, but not vowel signs
_LATIN = regex.compile(r"(?V1)[\p{Latin}--\p{ASCII}]")
_NUMBER = re.compile(r"\d+(?:[-.,:]\d+)*")
_TOKEN = regex.compile(
    rf"(?V1){UNSPACED_CHARACTER}|\d+(?:[-.,:]\d+)+|[@#]?{SPACED_LETTER}+(?:['’]{SPACED_LETTER}+)*|{CHARACTER}"
)
_CHARACTER = regex.compile(CHARACTER)
_ASCII_TERM = re.compile(r"\w\w+")
_TERM = regex.compile(rf"(?V1){SPACED_LETTER}{{2,}}")
# A full stop ends no sentence after an initial, a title or the like, or before a number ("Tel. 555", "approx. $8").
_SHORT_FORMS = "Mr|Mrs|Ms|Dr|Prof|Rev|Gen|Col|Capt|Lt|Sgt|Sen|Gov|Hon|St|Mt|Ft|Jr|Sr|No|Dept|Inc|Ltd|Co|Bros|Ave|Rd"
_SHORT_FORMS += "|Blvd|Tel|Fig|Mme|Mlle|Sra|vs|cf|ca|approx|incl|excl|est|feat|Jan|Feb|Aug|Sept?|Oct|Nov|Dec"
SENTENCE_END = regex.compile(
    rf"(?<=[.!?]['\"”’)]?)(?<!\b(?:\p{{Lu}}|\p{{L}}\.\p{{L}}|{_SHORT_FORMS})\.)"
    r"(?!(?<=\b\p{L}{1,5}\.)\s+[\d\p{Sc}+(#])\s+(?=\P{Ll})|(?<=[。！？])|\n"
)


class WordCache(dict[str, T]):
    """What a function gives for each word, in bounded memory whatever words strangers send."""

    def __init__(self, function: Callable[[str], T], size: int = 500_000) -> None:
        self._function, self._size = function, size

    def __missing__(self, word: str) -> T:
        if len(self) >= self._size:
            self.clear()
        value = self._function(word)
        if len(word) <= LONGEST_WORD:
            self[word] = value
        return value


def normalized(form: Literal["NFC", "NFD", "NFKC"], text: str) -> str:
    """As `unicodedata.normalize`, which takes quadratic time to sort a long run of marks unless it is in order."""

    def in_order(marks: regex.Match[str]) -> str:
        apart = "".join(unicodedata.normalize("NFKD" if form == "NFKC" else "NFD", mark) for mark in marks[0])
        runs = itertools.groupby(apart, lambda mark: unicodedata.combining(mark) > 0)
        return "".join(mark for _, run in runs for mark in sorted(run, key=unicodedata.combining))

    return text if text.isascii() else unicodedata.normalize(form, _MANY_MARKS.sub(in_order, text))


def fold(text: str, accents: bool = True) -> str:
    """One form for all letter cases and Unicode spellings of a text. Without `accents`, é is e and ł is l."""
    if text.isascii():
        return text.lower()
    text = normalized("NFKC", text).casefold()
    if accents:
        return text
    from anyascii import anyascii

    bare = _ACCENT.sub("", normalized("NFD", text))
    return normalized("NFC", _LATIN.sub(lambda letter: anyascii(letter[0]).lower(), bare))


def entity_key(name: str) -> str:
    """Names that differ only in letter case, Unicode form or spacing are one entity."""
    return " ".join(fold(name).split())


def well_formed(value: Any) -> Any:
    """Text, or lists and dicts of it, without lone surrogates: the halves of emoji that were cut in two."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    return list(map(well_formed, value)) if isinstance(value, list | tuple) else value


def space_out(text: str) -> str:
    """Put spaces around the characters of unspaced scripts, so that splitting at spaces finds words."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def mostly_unspaced(text: str) -> bool:
    return not text.isascii() and count_words(text) > 2 * len(text.split())


def count_words(text: str) -> int:
    return len(space_out(text).split())


def split_punctuation(word: str) -> list[str]:
    """`pizza!` gives `pizza` and `!`. Contractions, handles and numbers stay whole."""
    return _TOKEN.findall(word)


def character_ends(text: str) -> list[int]:
    """Where each character ends: a letter with its accents, an emoji with all its parts."""
    return [found.end() for found in _CHARACTER.finditer(text)]


def terms(text: str) -> list[str]:
    """Search terms: words of two letters or more; in unspaced scripts, characters and pairs of them."""
    if text.isascii():
        return _ASCII_TERM.findall(text.lower())
    text = fold(text)
    return _TERM.findall(text) + character_terms(text)


def character_terms(text: str, singles: bool = True) -> list[str]:
    """The pairs of neighbouring characters in unspaced scripts, and perhaps the characters themselves."""
    found = []
    for run in _UNSPACED_RUN.findall(text):
        characters = _UNSPACED_CHARACTER.findall(run)
        found += [*characters * singles, *map(str.__add__, characters, characters[1:])]
    return found


def numbers(text: str) -> list[str]:
    """Digits of any script, joined by `-`, `.`, `,` or `:`. Signs that merely fold to digits, such as ½, are none."""
    return [n if n.isascii() else re.sub(r"\d", lambda digit: str(int(digit[0])), n) for n in _NUMBER.findall(text)]


def sentences(text: str) -> list[str]:
    return [sentence for piece in SENTENCE_END.split(text) if (sentence := piece.strip())]
