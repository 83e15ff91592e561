"""The words that a search chooses among, and their scores: the whole vocabulary, or a shortlist."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import EOS, PAD, SPECIALS, Tokenizer
from kgdist.kernels.loss_cpu import LOG2_E, TILE_ELEMENTS, product
from kgdist.models.network import ConversationModel

BLOCK = 128  # a lexicon is padded to whole blocks, for `best_in_blocks`
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAFE_TOTAL = 60.0  # log-sums within this of zero have lost nothing to fp32's range


@dataclass
class Lexicon:
    """A search works in places of this list. The special ids come first, so they are their own places."""

    ids: Tensor  # [size]: the token in each place
    places: Tensor  # [vocabulary]: the reverse, and PAD for tokens that are absent
    weight: Tensor  # [size, hidden + 1]: the output layer, its bias joined on to save a pass over the logits
    starts_word: Tensor  # [size]
    is_bare_space: Tensor  # [size]
    word_starts: Tensor  # this and the next three list places
    bare_spaces: Tensor
    continuations: Tensor
    unsayable: Tensor
    barred: Tensor | None  # [last places, sources]: -inf where a shortlist has the word for another source's sake
    _buffer: Tensor = field(default_factory=lambda: torch.empty(0))

    def logits(self, hidden: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """For `hidden` [B, K, D]: logits [B * K, size], in a buffer that the next call reuses, and offsets [B * K].

        The two add up to log-probabilities. The logits are stored word by word, which makes the product a tenth
        faster on a CPU, and each tile of words is summed while it is still in cache.
        """
        inputs, size = pad(hidden.flatten(0, 1), (0, 1), value=1.0).t(), len(self.ids)
        rows = inputs.shape[1]
        width = min(size, max(1, TILE_ELEMENTS[hidden.device.type] // 2 // rows // BLOCK) * BLOCK)
        if len(self._buffer) < (size + width) * rows:
            self._buffer = hidden.new_empty((size + width) * rows)
        logits, scratch = self._buffer[: (size + width) * rows].view(-1, rows).split([size, width])
        shared, total = size - (0 if self.barred is None else len(self.barred)), hidden.new_zeros(rows)
        for start in (*range(0, shared, width), *range(shared, size, width)):
            end = min(start + width, shared if start < shared else size)
            tile = product(self.weight[start:end], inputs, logits[start:end], self.weight.dtype)
            if start >= shared and self.barred is not None:
                tile.unflatten(1, hidden.shape[:2]).add_(self.barred[start - shared : end - shared, sources, None])
            total += torch.mul(tile, LOG2_E, out=scratch[: len(tile)]).exp2_().sum(0)
        # Finding each row's maximum first would cost two more passes, and real logits seldom need it.
        return logits.t(), -(total.log() if total.log().abs().max() < _SAFE_TOTAL else logits.logsumexp(0))


class Lexicons:
    """The lexicon of each batch of sources."""

    def __init__(self, model: ConversationModel, tokenizer: Tokenizer, config: DecodeConfig) -> None:
        self._model, self._tokenizer, self._dtype = model, tokenizer, _DTYPES[config.precision]
        self._frequent = tokenizer.frequent(max(config.shortlist, SPECIALS) if config.shortlist else len(tokenizer))
        self._whole = self._lexicon(np.arange(len(tokenizer))) if self._frequent.all() else None

    def of(self, examples: Examples) -> Lexicon:
        """A source's shortlist is the frequent words and its own, whatever else is in the batch."""
        if self._whole:
            return self._whole
        words = np.concatenate([examples.source.values, examples.facts.values])
        owners = np.concatenate([examples.source.owners, examples.fact_numbers.owners[examples.facts.owners]])
        is_rare = ~self._frequent[words]
        rare, numbers = np.unique(words[is_rare], return_inverse=True)
        barred = np.full((len(rare), len(examples)), -math.inf, np.float32)
        barred[numbers, owners[is_rare]] = 0
        return self._lexicon(np.concatenate([np.flatnonzero(self._frequent), rare]), barred)

    def _lexicon(self, chosen: np.ndarray, barred: np.ndarray | None = None) -> Lexicon:
        tokenizer, device, padding = self._tokenizer, self._model.device, -len(chosen) % BLOCK
        places = np.full(len(tokenizer), PAD)
        places[chosen] = np.arange(len(chosen))

        def flags(of_tokens: np.ndarray) -> Tensor:
            return torch.as_tensor(np.pad(of_tokens[chosen], (0, padding)), device=device)

        ids = torch.as_tensor(np.pad(chosen, (0, padding)), device=device)
        matrix, bias = (part.detach() for part in self._model.output_layer)
        weight = matrix.new_zeros(len(ids), matrix.shape[1] + 1)
        weight[: len(chosen), :-1] = matrix if barred is None else matrix[ids[: len(chosen)]]
        weight[:, -1] = bias[ids]
        weight[len(chosen) :, -1] = -math.inf
        continues = ~(tokenizer.starts_word | tokenizer.unsayable | (np.arange(len(tokenizer)) == EOS))
        kinds = tokenizer.starts_word, tokenizer.is_bare_space, continues, tokenizer.unsayable
        word_starts, bare_spaces, continuations, unsayable = (flags(kind).nonzero()[:, 0] for kind in kinds)
        return Lexicon(
            ids,
            torch.as_tensor(places, device=device),
            weight.to(self._dtype),
            flags(tokenizer.starts_word),
            flags(tokenizer.is_bare_space),
            word_starts,
            bare_spaces,
            continuations,
            unsayable,
            None if barred is None else torch.as_tensor(np.pad(barred, ((0, padding), (0, 0))), device=device),
        )
