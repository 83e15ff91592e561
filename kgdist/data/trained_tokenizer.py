"""A vocabulary of words or subwords that SentencePiece learns from the corpus."""

import functools
import io
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import sentencepiece

from kgdist.config import TokenizerConfig
from kgdist.data.tokenizer import BOS, EOS, HASH_FACTOR, PAD, SPECIALS, UNK, WORD_START, Tokenizer
from kgdist.errors import KgdistError
from kgdist.progress import notice
from kgdist.text import LONGEST_WORD, normalized, split_punctuation

_MIN_SUBWORDS = 280  # the special ids, 256 bytes and a few characters
_TRAINING_WORDS = 300_000
_DECODING_THREADS = 4
LINE_BREAK = "\n"  # among the words to train on, it asks for a token of its own
_LINE_BREAK_PIECE = "<br>"


def _units(word: str, config: TokenizerConfig) -> list[str]:
    """What SentencePiece sees of one space-delimited word."""
    word = normalized("NFC", word.lower() if config.lowercase else word)
    return split_punctuation(word.replace(WORD_START, "_")) if config.type == "word" else [word]


class TrainedTokenizer(Tokenizer):
    def __init__(self, model: bytes, config: TokenizerConfig) -> None:
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        super().__init__(model, config, self.processor.get_piece_size())
        line_break = self.processor.piece_to_id(_LINE_BREAK_PIECE)
        self._line_break = line_break if self.processor.is_control(line_break) else None

    def pack(self, text: str) -> bytes:
        if self._line_break is None or LINE_BREAK not in text:
            return super().pack(text)
        lines = map(super().pack, text.strip().split(LINE_BREAK))
        return np.array(self._line_break, self.dtype).tobytes().join(lines)

    def _word_ids(self, word: str) -> list[int]:
        # Unit by unit: given several, the word model would make one <unk> of a run of unknown ones.
        return [piece for unit in _units(word, self.config) for piece in self.processor.encode(unit)]

    def decode(self, ids: Sequence[int]) -> str:
        runs = itertools.groupby(ids, lambda token: token == self._line_break)
        return "".join(
            LINE_BREAK * len(list(run)) if breaks else self.processor.decode(list(run)).strip() for breaks, run in runs
        ).strip()

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        if self._line_break is not None:
            return super().decode_all(sequences)
        threads = min(_DECODING_THREADS, 1 + len(sequences) // 1000)
        return [text.strip() for text in self.processor.decode(sequences, num_threads=threads)] if sequences else []

    @functools.cached_property
    def _pieces(self) -> list[str]:
        pieces = self.processor.id_to_piece(list(range(len(self))))
        if self._line_break is not None:
            pieces[self._line_break] = WORD_START
        return pieces

    @functools.cached_property
    def is_gap(self) -> np.ndarray:
        return np.arange(len(self)) == self._line_break

    @functools.cached_property
    def fragments(self) -> dict[int, bytes]:
        codes = () if self.config.type == "word" else range(256)
        return {self.processor.piece_to_id(f"<0x{byte:02X}>"): bytes([byte]) for byte in codes}

    @property
    def digit_tokens(self) -> list[int]:
        are_apart = self.config.split_digits and self.config.type != "word"
        return [self.encode(digit)[-1] for digit in "0123456789"] if are_apart else []

    def _spellings(self) -> np.ndarray:
        if self.config.type != "word":
            return super()._spellings()
        return np.stack([np.full(len(self), HASH_FACTOR, np.uint64).view(np.int64), np.arange(len(self))])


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


def train_tokenizer(words: Counter[str], config: TokenizerConfig) -> TrainedTokenizer:
    """Train on the counts of space-delimited words. The result does not depend on their order."""
    if config.type == "backbone":
        raise KgdistError("tokenizer.type=backbone needs model.backbone, the pretrained model whose tokenizer it is")
    subword = config.type != "word"
    if subword and config.vocab_size < _MIN_SUBWORDS:
        raise KgdistError(f"tokenizer.vocab_size must be at least {_MIN_SUBWORDS} for {config.type}: bytes take 256")
    units: Counter[str] = Counter()
    for word, count in words.items():
        for unit in _units(word[:LONGEST_WORD], config):
            if "\0" not in unit and word != LINE_BREAK:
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
        # Unlike a user-defined symbol, no text can produce one of these.
        control_symbols=["<sep>", *[_LINE_BREAK_PIECE] * (LINE_BREAK in words)],
        num_threads=1,  # the model records this, and unigram's sums depend on it
        minloglevel=2,
    )
    tokenizer = TrainedTokenizer(model.getvalue(), config)
    if len(tokenizer) < config.vocab_size:
        notice(
            f"the corpus supports a vocabulary of {len(tokenizer):,}, not {config.vocab_size:,}; using the smaller one"
        )
    return tokenizer
