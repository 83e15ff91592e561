"""Sequences step by step, longest first: the layout of `PackedSequence`, which the plain and CPU GRUs work in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kgdist.data.examples import Ragged
from kgdist.knowledge.store import offsets


def _with_filler(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else pad(rows, (0, 0, 0, count - len(rows)))


class Packing:
    def __init__(self, lengths: Tensor, tokens: int) -> None:
        self._tokens, self._sequences = tokens, len(lengths)
        real = np.trim_zeros(lengths.cpu().numpy(), "b")
        sequences = Ragged(np.empty(real.sum()), real)
        longest_first, places = np.argsort(-real, kind="stable"), sequences.places
        sizes = np.bincount(places)
        slots = offsets(sizes)[places] + np.argsort(longest_first)[sequences.owners]
        self.step_sizes: list[int] = sizes.tolist()  # how many sequences are alive at each step
        self._longest_first = torch.as_tensor(longest_first, device=lengths.device)
        self._slots = torch.as_tensor(slots, device=lengths.device)  # where each token lies in the packing
        self._last = torch.as_tensor(slots[sequences.starts + real - 1], device=lengths.device)

    def arrange(self, tokens: Tensor) -> Tensor:
        return torch.empty_like(self._slots).index_copy_(0, self._slots, tokens[: len(self._slots)])

    def restore(self, states: Tensor) -> Tensor:
        return _with_filler(states.index_select(0, self._slots), self._tokens)

    def layer(self, layer: Any, inputs: Tensor, rows: Tensor | None, initial: Tensor) -> tuple[Tensor, Tensor]:
        """The states, packed, and the final states of a one-layer `nn.GRU` on `inputs`, or on `inputs[rows]`."""
        states = self.recur(layer, inputs, rows, initial.index_select(0, self._longest_first))
        return states, _with_filler(states.index_select(0, self._last), self._sequences)

    def recur(self, layer: Any, inputs: Tensor, rows: Tensor | None, initial: Tensor) -> Tensor:
        raise NotImplementedError
