"""What a reply may say next. Each token has a kind, which is one bit, and each hypothesis the bits that it may use."""

import codecs
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.tokenizer import EOS, PAD, Tokenizer

WORD_START, BARE_SPACE, CONTINUATION = 1, 2, 4  # a bare space opens a word, and something must follow it
# A character that has no token is said byte by byte: a first byte, by the character's length, then trailing ones.
FIRST_BYTE = {2: 8, 3: 16, 4: 32}
TRAIL_80, TRAIL_90, TRAIL_A0 = 64, 128, 256
TWO_TRAILS = 1024  # byte-level BPE also has tokens of several bytes that begin or end within a character
END = 512  # EOS has no kind, since a search treats it apart; this bit says whether it is allowed
GAP = 2048  # a line break, or other white space that owes no word
# Second bits, for a verbatim tokenizer's continuations and first bytes: they may open a word at the start or in a gap.
OPENS, OPENS_IN_BYTES = 4096, 8192
_ANY_TRAIL = TRAIL_80 | TRAIL_90 | TRAIL_A0
# UTF-8 allows fewer bytes after these. After C2, the others would be control codes.
_NARROW = {0xC2: TRAIL_A0, 0xE0: TRAIL_A0, 0xED: TRAIL_80 | TRAIL_90, 0xF0: TRAIL_90 | TRAIL_A0, 0xF4: TRAIL_80}


def _fragment_rules(spelling: bytes) -> tuple[int, int, int]:
    """`token_rules` for several bytes. One that both ends a character and goes on is never said: bytes can spell it."""
    if len(spelling) == 2 and all(0x80 <= byte < 0xC0 for byte in spelling):
        return TWO_TRAILS, -2, _ANY_TRAIL
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        decoder.decode(spelling)
    except UnicodeDecodeError:
        return 0, 0, 0
    begun = decoder.getstate()[0]
    owes = 2 + (begun[0] >= 0xE0) + (begun[0] >= 0xF0) - len(begun)
    trails = _NARROW.get(begun[-1], _ANY_TRAIL | (TWO_TRAILS if owes > 1 else 0))
    return WORD_START if spelling.startswith(b" ") else FIRST_BYTE[owes + 1], owes, trails


def token_rules(tokenizer: Tokenizer) -> np.ndarray:
    """[3, vocabulary]: each token's kind; how many more bytes it adds to those owed; and the kinds that may pay."""
    byte = tokenizer.byte_values
    length = np.select([byte >= 0xF5, byte >= 0xF0, byte >= 0xE0, byte >= 0xC2], [0, 4, 3, 2])
    kinds = {
        0: tokenizer.unsayable | (np.arange(len(byte)) == EOS) | ((byte >= 0xC0) & (length == 0)),
        GAP: tokenizer.is_gap,
        **{kind: length == size for size, kind in FIRST_BYTE.items()},
        TRAIL_A0: byte >= 0xA0,
        TRAIL_90: byte >= 0x90,
        TRAIL_80: byte >= 0x80,
        BARE_SPACE: tokenizer.is_bare_space,
        WORD_START: tokenizer.starts_word,
    }
    kind = np.select(list(kinds.values()), list(kinds), CONTINUATION)
    owes = np.where(kind & _ANY_TRAIL, -1, (length - 1).clip(min=0))
    trails = np.select([byte == first for first in _NARROW], list(_NARROW.values()), _ANY_TRAIL)
    trails = np.where((length > 2) & (trails == _ANY_TRAIL), _ANY_TRAIL | TWO_TRAILS, trails)
    rules = np.stack([kind, owes, trails]).astype(np.int16)
    for token, spelling in tokenizer.fragments.items():
        if len(spelling) > 1 and kind[token]:
            rules[:, token] = _fragment_rules(spelling)
    if tokenizer.is_verbatim:
        rules[0, rules[0] == CONTINUATION] |= OPENS
        rules[0, np.isin(rules[0], list(FIRST_BYTE.values()))] |= OPENS_IN_BYTES
    return rules


def length_rules(config: DecodeConfig) -> np.ndarray:
    """[steps left, words so far, the last token: 1 for a bare space, 2 for a gap]: what may follow a whole character.

    They leave every hypothesis a way to a proper end. More steps left than the table has are as good as its last.
    """
    assert config.max_length
    least = max(config.min_length, 1)
    steps_left, words, last = np.ogrid[: least + max(FIRST_BYTE) + 1, : config.max_length + 1, :3]
    is_bare, in_gap = last == 1, (last == 2) | (words == 0)
    words_wanted = (least - words).clip(min=0)
    may_start = (is_bare == 0) & (words < config.max_length) & (steps_left > 0)
    conditions = {
        END: (is_bare == 0) & (words_wanted == 0),
        WORD_START: may_start,
        BARE_SPACE: may_start & (words_wanted.clip(min=1) < steps_left),
        GAP: (is_bare == 0) & (words_wanted < steps_left),
        OPENS: may_start & in_gap,
        OPENS_IN_BYTES: may_start & in_gap & (words_wanted.clip(min=1) + max(FIRST_BYTE) - 1 <= steps_left),
    }
    for size, kind in ({1: CONTINUATION} | FIRST_BYTE).items():
        conditions[kind] = ~in_gap & (steps_left - words_wanted >= size)
    return functools.reduce(np.bitwise_or, (np.int16(kind) * holds for kind, holds in conditions.items()))


@dataclass(frozen=True)
class RuleState:
    """What the rules remember of each hypothesis, [B, K]."""

    words: Tensor
    owed: Tensor  # bytes, until its last character is whole
    last_kind: Tensor
    trails: Tensor  # the kinds that may pay the next owed byte

    @staticmethod
    def start(sources: int, device: torch.device) -> "RuleState":
        return RuleState(*torch.zeros(4, sources, 1, dtype=torch.int16, device=device))

    def after(self, parents: tuple[Tensor, Tensor], rules: Tensor) -> "RuleState":
        """Once some hypotheses, given as an index into [B, K], have said tokens with these `token_rules`."""
        kind, owes, trails = rules.unbind()
        starts_word = kind <= BARE_SPACE  # dead hypotheses may say anything, so the count is capped where it is used
        words = self.words[parents]
        starts_word |= (kind >= OPENS) & ((words == 0) | (self.last_kind[parents] == GAP))
        return RuleState(words + starts_word, self.owed[parents] + owes, kind, trails)

    def allowed(self, by_length: Tensor) -> Tensor:
        """The kinds that each hypothesis may say, from the `length_rules` for the steps that are left."""
        last = (self.last_kind == BARE_SPACE) + 2 * (self.last_kind == GAP)
        place = self.words.clamp(max=len(by_length) - 1).long() * 3 + last
        return torch.where(self.owed > 0, self.trails, by_length.take(place))


def block_repeats(logits: Tensor, said: Tensor, n: int) -> None:
    """Rule out, in `logits` [B, K, size], each token that would repeat an n-gram of `said` [B, K, steps]."""
    grams = said.unfold(2, n, 1)  # [B, K, grams, n]
    would_repeat = (grams[..., :-1] == said[:, :, None, said.shape[2] - n + 1 :]).all(3)
    logits.scatter_(2, grams[..., -1].long().masked_fill(~would_repeat, PAD), -torch.inf)  # PAD is never said anyway
