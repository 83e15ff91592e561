"""What a word, a term, a number and a sentence are, in scripts with spaces and without."""

import re
import unicodedata
from typing import Any

import regex

# Scripts written without spaces. Each character of these, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
UNSPACED_CHARACTER = rf"{_UNSPACED}\p{{M}}*"
SPACED_LETTER = rf"[\w--{_UNSPACED}]"

_UNSPACED_CHARACTER = regex.compile(UNSPACED_CHARACTER)
_UNSPACED_RUN = regex.compile(rf"(?:{UNSPACED_CHARACTER})+")
_NUMBER = re.compile(r"\d+(?:[-.,:]\d+)*")
_TOKEN = regex.compile(
    rf"(?V1){UNSPACED_CHARACTER}|\d+(?:[-.,:]\d+)+|[@#]?{SPACED_LETTER}+(?:['’]{SPACED_LETTER}+)*|\X"
)
_CHARACTER = regex.compile(r"\X")
_ASCII_TERM = re.compile(r"\w\w+")
_TERM = regex.compile(rf"(?V1){SPACED_LETTER}{{2,}}")
# A full stop ends no sentence after an initial, a title or the like, or before a number ("Tel. 555", "approx. $8").
_SHORT_FORMS = "Mr|Mrs|Ms|Dr|Prof|Rev|Gen|Col|Capt|Lt|Sgt|Sen|Gov|Hon|St|Mt|Ft|Jr|Sr|No|Dept|Inc|Ltd|Co|Bros|Ave|Rd"
_SHORT_FORMS += "|Blvd|Tel|Fig|Mme|Mlle|Sra|vs|cf|ca|approx|incl|excl|est|feat|Jan|Feb|Aug|Sept?|Oct|Nov|Dec"
SENTENCE_END = regex.compile(
    rf"(?<=[.!?]['\"”’)]?)(?<!\b(?:\p{{Lu}}|\p{{L}}\.\p{{L}}|{_SHORT_FORMS})\.)"
    r"(?!(?<=\b\p{L}{1,5}\.)\s+[\d\p{Sc}+(#])\s+(?=\P{Ll})|(?<=[。！？])|\n"
)


def fold(text: str) -> str:
    """One form for all letter cases and Unicode spellings of a text."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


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
    """Where each character ends, as a reader counts them: with its accents, and an emoji with all its parts."""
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
