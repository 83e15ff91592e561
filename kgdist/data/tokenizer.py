"""SentencePiece, word or subword, behind a cache of words."""

import functools
import io
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import sentencepiece

from kgdist.config import TokenizerConfig
from kgdist.errors import KgdistError
from kgdist.files import fingerprint
from kgdist.progress import notice
from kgdist.text import split_punctuation

PAD, UNK, BOS, EOS, SEP = range(5)
SPECIALS = 5
DECLINE = BOS  # as a target, which it otherwise never is
_WORD_START = "▁"
_MIN_SUBWORDS = 280  # the special ids, 256 bytes and a few characters
_LONGEST_WORD = 200  # characters; longer ones are cut for training, and not cached
_CACHED_WORDS = 500_000
_TRAINING_WORDS = 300_000
_DECODING_THREADS = 4
_HASH_FACTOR = 0x9E3779B97F4A7C15


def _units(word: str, config: TokenizerConfig) -> list[str]:
    """What SentencePiece sees of one space-delimited word."""
    word = unicodedata.normalize("NFC", word.lower() if config.lowercase else word)
    return split_punctuation(word.replace(_WORD_START, "_")) if config.type == "word" else [word]


class _WordCache(dict[str, bytes]):
    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        if len(self) >= _CACHED_WORDS:
            self.clear()
        ids = self._encode(word)
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


class Tokenizer:
    """No piece spans a space, so a text's ids are its words' ids joined, and each word is segmented once."""

    def __init__(self, model: bytes, config: TokenizerConfig) -> None:
        self.model = model
        self.config = config
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.dtype = np.dtype(np.uint16 if len(self) <= 1 << 16 else np.int32)
        self._lookup = _WordCache(self._encode_word).__getitem__

    def __len__(self) -> int:
        return self.processor.get_piece_size()

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.model, self.config.lowercase])

    def _encode_word(self, word: str) -> bytes:
        # Unit by unit: given several, the word model would make one <unk> of a run of unknown ones.
        ids = [piece for unit in _units(word, self.config) for piece in self.processor.encode(unit)]
        return np.array(ids, self.dtype).tobytes()

    def pack(self, text: str) -> bytes:
        """The text's ids as the bytes of a `dtype` array."""
        return b"".join(map(self._lookup, text.split()))

    def encode(self, text: str) -> list[int]:
        return np.frombuffer(self.pack(text), self.dtype).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self.processor.decode(list(ids)).strip()

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        threads = min(_DECODING_THREADS, 1 + len(sequences) // 1000)
        return [text.strip() for text in self.processor.decode(sequences, num_threads=threads)] if sequences else []

    @functools.cached_property
    def _pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(len(self))))

    @property
    def piece_texts(self) -> list[str]:
        """Each token's text without its space. Special ids have none, and a byte counts as one character."""
        pairs = zip(self._pieces[SPECIALS:], self.byte_values[SPECIALS:].tolist())
        return [""] * SPECIALS + [piece.lstrip(_WORD_START) if byte < 0 else chr(byte) for piece, byte in pairs]

    @property
    def digit_tokens(self) -> list[int]:
        """The tokens of 0 to 9, or none if digits are not tokens of their own."""
        return (
            [self.encode(digit)[-1] for digit in "0123456789"]
            if self.config.split_digits and self.config.type != "word"
            else []
        )

    def fits_fact(self, text: str) -> bool:
        limit = self.config.max_fact_tokens
        return (len(text) < limit and text.isascii()) or len(self.pack(text)) <= limit * self.dtype.itemsize

    def frequent(self, count: int) -> np.ndarray:
        """Flags the first ids, which are the commonest tokens, and the single characters, which BPE puts last."""
        return (np.arange(len(self)) < count) | np.array([len(piece) == 1 for piece in self._pieces])

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([piece.startswith(_WORD_START) for piece in self._pieces])

    @functools.cached_property
    def is_bare_space(self) -> np.ndarray:
        """The piece that opens a word whose first character has no piece with a space."""
        return np.array([piece == _WORD_START for piece in self._pieces])

    @functools.cached_property
    def byte_values(self) -> np.ndarray:
        """The byte that each token stands for, or -1 for ordinary pieces."""
        values = np.full(len(self), -1)
        if self.config.type != "word":
            values[self.processor.piece_to_id([f"<0x{byte:02X}>" for byte in range(256)])] = np.arange(256)
        return values

    @functools.cached_property
    def spellings(self) -> np.ndarray:
        """[2, vocabulary]: saying a token turns a text's hash h into `h * factor + term`, modulo 2**64.

        It is a polynomial in the text's bytes, so all ways to spell a text in subwords give one hash.
        """
        if self.config.type == "word":
            return np.stack([np.full(len(self), _HASH_FACTOR, np.uint64).view(np.int64), np.arange(len(self))])
        pairs = []
        for piece, byte in zip(self._pieces, self.byte_values.tolist()):
            factor, term = 1, 0
            for value in [byte] if byte >= 0 else piece.replace(_WORD_START, " ").encode():
                factor, term = factor * _HASH_FACTOR % 2**64, (term * _HASH_FACTOR + value) % 2**64
            pairs.append((factor, term))
        return np.array(pairs, np.uint64).view(np.int64).T

    @functools.cached_property
    def unsayable(self) -> np.ndarray:
        """Ids that no reply may hold: the special ones but EOS, and the bytes of spaces and control codes."""
        banned = np.isin(self.byte_values, [*range(0x21), 0x7F])
        banned[[PAD, UNK, BOS, SEP]] = True
        return banned


def _within_alphabet(units: Counter[str], size: int) -> Counter[str]:
    """Break words at their rarest characters, which then fall back to bytes, so that any script fits."""
    characters: Counter[str] = Counter()
    for unit, count in units.items():
        for character in unit:
            characters[character] += count
    rare = sorted(characters, key=lambda character: (-characters[character], character))[size:]
    if not rare:
        return units
    blanks = dict.fromkeys(map(ord, rare), " ")
    kept: Counter[str] = Counter()
    for unit, count in units.items():
        for part in unit.translate(blanks).split():
            kept[part] += count
    return kept


def train_tokenizer(words: Counter[str], config: TokenizerConfig) -> Tokenizer:
    """Train on the counts of space-delimited words. The result does not depend on their order."""
    subword = config.type != "word"
    if subword and config.vocab_size < _MIN_SUBWORDS:
        raise KgdistError(f"tokenizer.vocab_size must be at least {_MIN_SUBWORDS} for {config.type}: bytes take 256")
    units: Counter[str] = Counter()
    for word, count in words.items():
        for unit in _units(word[:_LONGEST_WORD], config):
            if "\0" not in unit:
                units[unit] += count
    if subword:
        units = _within_alphabet(units, (config.vocab_size - SPECIALS - 256) * 3 // 4)
    if not units:
        raise KgdistError("the training conversations hold no words to build a vocabulary from")
    if subword and config.split_digits:  # any number is then made of tokens that training has seen
        units.update("0123456789")
    limit = max(_TRAINING_WORDS, config.vocab_size)
    ranked = sorted(units.items(), key=lambda item: (-item[1], item[0]))[:limit]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{unit}\t{count}" for unit, count in ranked),
        input_format="tsv",
        model_writer=model,
        model_type=config.type,
        vocab_size=config.vocab_size,
        hard_vocab_limit=False,
        byte_fallback=subword,
        split_digits=subword and config.split_digits,
        character_coverage=1.0,
        normalization_rule_name="identity",
        pad_id=PAD,
        unk_id=UNK,
        bos_id=BOS,
        eos_id=EOS,
        control_symbols=["<sep>"],  # unlike a user-defined symbol, no text can produce it
        num_threads=1,  # the model records this, and unigram's sums depend on it
        minloglevel=2,
    )
    tokenizer = Tokenizer(model.getvalue(), config)
    if len(tokenizer) < config.vocab_size:
        notice(
            f"the corpus supports a vocabulary of {len(tokenizer):,}, not {config.vocab_size:,}; using the smaller one"
        )
    return tokenizer
