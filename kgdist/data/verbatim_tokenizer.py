"""A backbone's vocabulary, used as its own library uses it: on whole texts, with their line breaks and spacing."""

import functools
import re
import unicodedata

import numpy as np
from anyascii import anyascii

from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.tokenizer import SPECIALS, UNK, WORD_START
from kgdist.text import WordCache, normalized, sentences

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f▁]")
_SPACE = re.compile(r"[ \t\r\n]")
# For signs whose Unicode names, or nearest ASCII, would read badly.
_SPELLINGS = {"<": " less than ", ">": " more than ", "≤": " at most ", "≥": " at least ", "≠": " not "}
_SPELLINGS |= {"{": "(", "}": ")", "`": "'", "\\": " backslash ", "^": " caret "}


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


class VerbatimTokenizer(BackboneTokenizer):
    """A text's ids are those that it has as a reply, behind the template's prompt."""

    is_verbatim = True

    @functools.cached_property
    def _before_a_reply(self) -> tuple[str, int]:
        """A text to put first, so that the library adds no space of its own; and how many tokens that takes."""
        text = "a " if self.stored.spaced else "a\n"
        return text, len(self._own.encode(text.rstrip(" "), add_special_tokens=False))

    def _text_ids(self, text: str) -> list[int]:
        before, skipped = self._before_a_reply
        ids = self._own.encode(before + text, add_special_tokens=False).ids[skipped:] if text else []
        return [UNK if number in self._reserved else SPECIALS + number for number in ids]

    def pack(self, text: str) -> bytes:
        text = self.readable(text).strip()
        return np.array(self._text_ids(text.lower() if self.config.lowercase else text), self.dtype).tobytes()

    def _comes_back(self, text: str) -> bool:
        word = f"q{text}q"  # no accent merges with a q
        said = b"".join(map(self._token_bytes, self._text_ids(word))).decode(errors="replace")
        return normalized("NFC", said.strip()) == normalized("NFC", word)

    def _token_bytes(self, token: int) -> bytes:
        return b"" if token == UNK else self._bytes(token - SPECIALS)

    def _spelling_of(self, character: str) -> str:
        if self._comes_back(character):
            return character
        if character.isspace():
            return " " if UNK in self._text_ids(f"q{character}q") else character
        if unicodedata.category(character) in ("Cc", "Cf", "Mn"):  # unseen codes, and marks on letters
            return anyascii(character) if character.isprintable() else ""
        named = f" {unicodedata.name(character, f'U+{ord(character):04X}').lower()} "
        choices = _SPELLINGS.get(character), normalized("NFKC", character), anyascii(character)
        return next((one for one in choices if one and self._comes_back(one)), named)

    @functools.cached_property
    def _spelt(self) -> WordCache[str]:
        return WordCache(self._spelling_of)

    def lacking(self, text: str) -> list[str]:
        return [character for character in set(text) if self._spelt[character] != character]

    def readable(self, text: str) -> str:
        if not self.lacking(text):
            return text
        parts = [""]
        for character in normalized("NFC", text):
            spelt, last = self._spelt[character], parts[-1][-1:]
            if spelt != character and last.isdigit() and spelt[:1].isdigit():  # 1½ is not 11/2
                spelt = f" {spelt}"
            if spelt := spelt.removeprefix(" ") if last in ("", " ") else spelt:
                parts.append(spelt)
        return "".join(parts).strip()

    def as_read(self, text: str) -> str:
        text = self.readable(text)
        for mark, harmless in self.stored.marks.items():
            text = text.replace(mark, harmless)
        return text

    def fits_fact(self, text: str) -> bool:
        return len(self.pack(text)) <= self.config.max_fact_tokens * self.dtype.itemsize

    @functools.cached_property
    def declining(self) -> list[int]:
        return self.encode(self.stored.decline)

    def declines(self, reply: str) -> bool:
        own = sentences(self.readable(self.stored.decline))
        return bool(own) and _letters("".join(sentences(reply)[: len(own)])) == _letters("".join(own))

    @functools.cached_property
    def _pieces(self) -> list[str]:
        texts = (spelling.decode(errors="replace") for spelling in self._all_bytes)
        return ["" if _CONTROL.search(text) else _SPACE.sub(WORD_START, text) for text in texts]

    @functools.cached_property
    def is_gap(self) -> np.ndarray:
        return np.array([piece.endswith(WORD_START) for piece in self._pieces])
