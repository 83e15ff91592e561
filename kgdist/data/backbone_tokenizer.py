"""A pretrained model's own vocabulary. Its ids follow kgdist's special ones, so shards and searches need not know."""

import functools
import re
from collections.abc import Sequence

import msgspec
import numpy as np

from kgdist.config import TokenizerConfig
from kgdist.data.tokenizer import DECLINE, EOS, SPECIALS, UNK, WORD_START, Tokenizer
from kgdist.errors import KgdistError
from kgdist.extras import require_extra

# Byte-level BPE writes each byte as a printable character: itself, or else the next one from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NOT_OF_A_WORD = re.compile(r"[\s\x00-\x1f\x7f-\x9f▁]")


class StoredBackbone(msgspec.Struct, omit_defaults=True):
    definition: str  # the backbone's tokenizer.json
    size: int  # of its output layer, which may have rows to spare
    end: int
    unknown: int | None
    before: list[int]  # what it puts around a text
    after: list[int]
    template: str = ""  # the chat template. Without one, texts are read word by word and the rest is unused
    own_template: str = ""  # the fingerprint of the one that the backbone came with, if any
    names: dict[str, str] = {}  # its special tokens, such as `bos_token`
    marks: dict[str, str] = {}  # what the template replaces in users' texts
    spaced: bool = True  # whether a reply begins with a space
    decline: str = ""  # the sentence that declines
    files: dict[str, bytes] = {}  # the tokenizer's other files, for an export


class BackboneTokenizer(Tokenizer):
    """It reads word by word, as data and models do that were made without a template."""

    def __init__(self, model: bytes, config: TokenizerConfig) -> None:
        require_extra("pretrained", "a pretrained model's tokenizer", "tokenizers")
        import tokenizers

        self.stored = stored = msgspec.json.decode(model, type=StoredBackbone)
        super().__init__(model, config, SPECIALS + stored.size)
        self._own = own = tokenizers.Tokenizer.from_str(stored.definition)
        own.no_padding()
        own.no_truncation()
        own.encode_special_tokens = True  # "</s>" in a user's text stays text
        self._reserved = {stored.end} | {
            number for number, one in own.get_added_tokens_decoder().items() if one.special
        }
        self._is_byte_level = own.decoder is not None and own.decoder.decode(["a", "Ġa"]) == "a a"
        self._space = "" if own.encode("a", add_special_tokens=False).tokens[0][0] in "▁Ġ" else " "
        if self.decode(self.encode("the unbreakable cat")) != "the unbreakable cat":
            raise KgdistError("model.backbone: its tokenizer is neither byte-level BPE nor of SentencePiece's kind")

    def _word_ids(self, word: str) -> list[int]:
        ids = self._own.encode(
            self._space + (word.lower() if self.config.lowercase else word), add_special_tokens=False
        )
        return [UNK if number in self._reserved else SPECIALS + number for number in ids.ids]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.spelling, ids)).decode(errors="replace").strip()

    @property
    def backbone_ids(self) -> np.ndarray:
        """For each of kgdist's ids, the backbone's. A reply that declines is one that ends at once."""
        ids, stored = np.arange(len(self)) - SPECIALS, self.stored
        ids[:SPECIALS] = stored.end if stored.unknown is None else stored.unknown
        ids[[EOS, DECLINE]] = stored.end
        return ids

    def has_ids_of(self, other: Tokenizer) -> bool:
        """And its chat template. Not by their files, which differ between versions of the library."""
        if not isinstance(other, BackboneTokenizer):
            return False
        if self.stored.template and self.stored.own_template != other.stored.own_template:
            return False
        return len(self) == len(other) and self._own.get_vocab() == other._own.get_vocab()

    def lacking(self, text: str) -> list[str]:
        return [character for character in set(text) if UNK in self.encode(character)]

    def backbone_token(self, number: int) -> str:
        return self._own.id_to_token(number) or ""

    def _bytes(self, number: int) -> bytes:
        piece = None if number in self._reserved else self._own.id_to_token(number)
        if piece is None:
            return b""
        if self._is_byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1", "ignore")
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(WORD_START, " ").encode()

    @functools.cached_property
    def _all_bytes(self) -> list[bytes]:
        return [b""] * SPECIALS + list(map(self._bytes, range(self.stored.size)))

    def spelling(self, token: int) -> bytes:
        return " ⁇".encode() if token == UNK else self._all_bytes[token]

    @functools.cached_property
    def _pieces(self) -> list[str]:
        """Those with a line break or a second space get no text: replies are words with one space between."""
        texts = (spelling.decode(errors="replace") for spelling in self._all_bytes)
        return [
            "" if _NOT_OF_A_WORD.search(text.removeprefix(" ")) else text.replace(" ", WORD_START) for text in texts
        ]

    @functools.cached_property
    def fragments(self) -> dict[int, bytes]:
        return {token: own for token, own in enumerate(self._all_bytes) if own.decode(errors="ignore").encode() != own}

    @property
    def digit_tokens(self) -> list[int]:
        tokens = self.encode("0123456789")
        return (
            tokens[-10:] if [self.spelling(token) for token in tokens[-10:]] == [b"%d" % n for n in range(10)] else []
        )
