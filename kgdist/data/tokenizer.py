"""What every tokenizer offers: text to ids and back, behind a cache of words, and what each token spells."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from kgdist.config import TokenizerConfig
from kgdist.files import fingerprint
from kgdist.text import WordCache

PAD, UNK, BOS, EOS, SEP = range(5)
SPECIALS = 5
DECLINE = BOS  # as a target, which it otherwise never is
WORD_START = "▁"
HASH_FACTOR = 0x9E3779B97F4A7C15


class Tokenizer(ABC):
    """No piece spans a space, so a text's ids are its words' ids joined, and each word is segmented once."""

    is_verbatim = False  # or else it segments whole texts, with their spacing

    def __init__(self, model: bytes, config: TokenizerConfig, size: int) -> None:
        """`model` is all that is stored of it."""
        self.model, self.config, self._size = model, config, size
        self.dtype = np.dtype(np.uint16 if size <= 1 << 16 else np.int32)
        self._lookup = WordCache(lambda word: np.array(self._word_ids(word), self.dtype).tobytes()).__getitem__

    @abstractmethod
    def _word_ids(self, word: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @functools.cached_property
    @abstractmethod
    def _pieces(self) -> list[str]:
        """Each token's text, with WORD_START for the space before a word."""

    @functools.cached_property
    @abstractmethod
    def fragments(self) -> dict[int, bytes]:
        """The tokens that stand for bytes, which need not be whole characters."""

    @property
    @abstractmethod
    def digit_tokens(self) -> list[int]:
        """The tokens of 0 to 9, or none if digits are not tokens of their own."""

    def __len__(self) -> int:
        return self._size

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.model, self.config.lowercase])

    def pack(self, text: str) -> bytes:
        """The text's ids as the bytes of a `dtype` array."""
        return b"".join(map(self._lookup, text.split()))

    def encode(self, text: str) -> list[int]:
        return np.frombuffer(self.pack(text), self.dtype).tolist()

    def lacking(self, text: str) -> list[str]:
        """The characters of the text that it has no token for, if it is a backbone's."""
        return []

    def readable(self, text: str) -> str:
        """With any such characters spelt in others."""
        return text

    def as_read(self, text: str) -> str:
        """A fact as it stands in a prompt."""
        return text

    @functools.cached_property
    def declining(self) -> list[int]:
        """The target of a row that is to decline."""
        return [DECLINE]

    def declines(self, reply: str) -> bool:
        """Whether a reply begins with the sentence that declines, if there is one."""
        return False

    def has_ids_of(self, other: "Tokenizer") -> bool:
        return self.fingerprint == other.fingerprint

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        return list(map(self.decode, sequences))

    def spelling(self, token: int) -> bytes:
        return self.fragments.get(token) or self._pieces[token].replace(WORD_START, " ").encode()

    @property
    def piece_texts(self) -> list[str]:
        """Each token's text without its space. Special ids have none, and a byte counts as one character."""
        pairs = zip(self._pieces[SPECIALS:], self.byte_values[SPECIALS:].tolist())
        return [""] * SPECIALS + [piece.lstrip(WORD_START) if byte < 0 else chr(byte) for piece, byte in pairs]

    def fits_fact(self, text: str) -> bool:
        limit = self.config.max_fact_tokens
        return (len(text) < limit and text.isascii()) or len(self.pack(text)) <= limit * self.dtype.itemsize

    def frequent(self, count: int) -> np.ndarray:
        """Flags the first ids, which are the commonest tokens, and the single characters, which BPE puts last."""
        return (np.arange(len(self)) < count) | np.array([len(piece) == 1 for piece in self._pieces])

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([piece.startswith(WORD_START) for piece in self._pieces])

    @functools.cached_property
    def is_bare_space(self) -> np.ndarray:
        """The piece that opens a word whose first character has no piece with a space."""
        return np.array([piece == WORD_START for piece in self._pieces])

    @functools.cached_property
    def is_gap(self) -> np.ndarray:
        """The tokens that end in white space and need no word after them, such as line breaks."""
        return np.zeros(len(self), bool)

    @functools.cached_property
    def byte_values(self) -> np.ndarray:
        """The byte that each token stands for, or -1 if it is not a single one."""
        values = np.full(len(self), -1)
        for token, spelling in self.fragments.items():
            values[token] = spelling[0] if len(spelling) == 1 else -1
        return values

    @functools.cached_property
    def spellings(self) -> np.ndarray:
        """[2, vocabulary]: saying a token turns a text's hash h into `h * factor + term`, modulo 2**64.

        It is a polynomial in the text's bytes, so all ways to spell a text in subwords give one hash.
        """
        return self._spellings()

    def _spellings(self) -> np.ndarray:
        pairs = []
        for token in range(len(self)):
            factor, term = 1, 0
            for value in self.spelling(token):
                factor, term = factor * HASH_FACTOR % 2**64, (term * HASH_FACTOR + value) % 2**64
            pairs.append((factor, term))
        return np.array(pairs, np.uint64).view(np.int64).T

    @functools.cached_property
    def unsayable(self) -> np.ndarray:
        """Ids that no reply may hold: the special ones but EOS, those without text, and spaces and control codes."""
        banned = np.isin(self.byte_values, [*range(0x21), 0x7F]) | np.array([not piece for piece in self._pieces])
        banned[[PAD, UNK, BOS, SEP]], banned[EOS] = True, False
        return banned
