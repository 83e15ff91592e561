"""What a search needs of a model's vocabulary, set up once and kept between searches."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kgdist.data.tokenizer import EOS, Tokenizer
from kgdist.model.network import ConversationModel
from kgdist.model.softmax_kernel import TILE_ELEMENTS, shifted_exp

BLOCK = 128  # the vocabulary is padded to whole blocks, for `best_in_blocks`


class Lexicon:
    def __init__(self, model: ConversationModel, tokenizer: Tokenizer) -> None:
        padding = -len(tokenizer) % BLOCK
        self.size = len(tokenizer) + padding

        def padded(flags: np.ndarray) -> Tensor:
            return pad(torch.as_tensor(flags, device=model.device), (0, padding))

        def ids(flags: np.ndarray) -> Tensor:
            return padded(flags).nonzero()[:, 0]

        self.starts_word, self.is_bare_space = padded(tokenizer.starts_word), padded(tokenizer.is_bare_space)
        self.word_starts, self.bare_spaces = ids(tokenizer.starts_word), ids(tokenizer.is_bare_space)
        self.unsayable = ids(tokenizer.unsayable)
        is_eos = np.arange(len(tokenizer)) == EOS
        self.continuations = ids(~(tokenizer.starts_word | tokenizer.unsayable | is_eos))

        weight, bias = model.output_layer
        self._weight = pad(weight.detach(), (0, 0, 0, padding))
        self._bias = pad(bias.detach(), (0, padding), value=-math.inf)[:, None]
        self._buffer = self._weight.new_empty(0)

    def logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits [rows, size], in a buffer that the next call reuses, and what makes them log-probabilities [rows].

        They are stored word by word, which makes the product a tenth faster on a CPU, and each tile of words is
        summed while it is still in cache.
        """
        rows = len(hidden)
        width = min(self.size, max(1, TILE_ELEMENTS[hidden.device.type] // 2 // rows // BLOCK) * BLOCK)
        if len(self._buffer) < (self.size + width) * rows:
            self._buffer = self._weight.new_empty((self.size + width) * rows)
        logits, scratch = self._buffer[: (self.size + width) * rows].view(-1, rows).split([self.size, width])
        totals = []
        for weight, bias, tile in zip(self._weight.split(width), self._bias.split(width), logits.split(width)):
            top = torch.addmm(bias, weight, hidden.t(), out=tile).amax(0)
            totals.append(top + shifted_exp(tile, top, scratch[: len(tile)]).sum(0).log())
        return logits.t(), -torch.stack(totals).logsumexp(0)
