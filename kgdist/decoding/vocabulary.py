"""The output vocabulary of a search: all tokens, or a shortlist."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgdist.data.examples import Examples
from kgdist.data.tokenizer import PAD, SPECIALS, Tokenizer
from kgdist.decoding.rules import token_rules
from kgdist.kernels.logits import BLOCK, OutputLayer
from kgdist.models.protocol import Model


@dataclass(frozen=True)
class OutputVocabulary:
    """A search works in places of this list. The special ids come first, so they are their own places."""

    ids: Tensor  # [size]: the token in each place
    places: Tensor  # [vocabulary]: the reverse, and PAD for tokens that are absent
    layer: OutputLayer
    rules: Tensor  # [3, size], from `token_rules`
    spellings: Tensor  # [2, size], from `Tokenizer.spellings`
    # A batch's shortlist ends with the rare words of all its sources. This is 0 where such a word is a source's own,
    # and -inf where it is another's: [last places, sources].
    absent: Tensor | None


class OutputVocabularies:
    """The output vocabulary of each batch of sources."""

    def __init__(self, model: Model, tokenizer: Tokenizer, shortlist: int, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._rules, self._spellings = token_rules(tokenizer), tokenizer.spellings
        self._frequent = tokenizer.frequent(max(shortlist, SPECIALS) if shortlist else len(tokenizer))
        self._whole = self._build(np.arange(len(tokenizer))) if self._frequent.all() else None

    def of(self, examples: Examples) -> OutputVocabulary:
        """A source's shortlist is the frequent words and its own, whatever else is in the batch."""
        if self._whole:
            return self._whole
        words = np.concatenate([examples.source.values, examples.facts.values])
        owners = np.concatenate([examples.source.owners, examples.fact_numbers.owners[examples.facts.owners]])
        is_rare = ~self._frequent[words]
        rare, numbers = np.unique(words[is_rare], return_inverse=True)
        absent = np.full((len(rare), len(examples)), -math.inf, np.float32)
        absent[numbers, owners[is_rare]] = 0
        return self._build(np.concatenate([np.flatnonzero(self._frequent), rare]), absent)

    def _build(self, chosen: np.ndarray, absent: np.ndarray | None = None) -> OutputVocabulary:
        def in_whole_blocks(by_place: np.ndarray) -> Tensor:
            padding = [(0, 0)] * (by_place.ndim - 1) + [(0, -len(chosen) % BLOCK)]
            return torch.as_tensor(np.pad(by_place, padding), device=self._model.device)

        places = np.full(len(self._frequent), PAD)
        places[chosen] = np.arange(len(chosen))
        ids, rules = in_whole_blocks(chosen), in_whole_blocks(self._rules[:, chosen]).contiguous()
        weight, bias = (part.detach() for part in self._model.output_layer)
        if absent is not None:
            weight, bias = weight[ids[: len(chosen)]], bias[ids[: len(chosen)]]
        return OutputVocabulary(
            ids=ids,
            places=torch.as_tensor(places, device=ids.device),
            layer=OutputLayer(weight, bias, rules[0], self._dtype),
            rules=rules,
            spellings=in_whole_blocks(self._spellings[:, chosen]),
            absent=None if absent is None else in_whole_blocks(absent.T).t(),
        )
