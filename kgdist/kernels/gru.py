"""Layers of GRUs over sequences that lie end to end."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from kgdist.kernels.forms import form_on
from kgdist.kernels.gru_cpu import CpuGRU
from kgdist.kernels.packing import Packing


class PlainGRU(Packing):
    """`nn.GRU`, which on a GPU is cuDNN. Like the other forms, it keeps its state in fp32."""

    def recur(self, layer: Any, inputs: Tensor, rows: Tensor | None, initial: Tensor) -> Tensor:
        inputs = (inputs if rows is None else inputs.index_select(0, rows)).float()
        with torch.autocast(inputs.device.type, enabled=False):
            packed = PackedSequence(inputs, torch.tensor(self.step_sizes))
            return layer(packed, initial.float()[None].contiguous())[0].data


def _form(device: torch.device) -> Any:
    if form_on(device) != "triton":
        return CpuGRU if form_on(device) == "cpu" else PlainGRU
    from kgdist.kernels.gru_triton import TritonGRU

    return TritonGRU


def gru(
    layers: Iterable[Any],
    vectors: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    initial: Iterable[Tensor],
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Run one-layer `nn.GRU`s, one on top of the other, on `vectors[tokens]` cut into `lengths`.

    Each layer starts from its part of `initial` [sequences, hidden]. Returns the top layer's states [tokens, hidden]
    and all layers' final states joined [sequences, layers * hidden]. Empty sequences at the end, and tokens past the
    last sequence, are filler: such a token's state and gradient are zero.
    """
    form = _form(vectors.device)(lengths, len(tokens))
    rows: Tensor | None = form.arrange(tokens)
    states, finals = vectors, []
    for layer, start in zip(layers, initial):
        if dropout:  # it makes each occurrence of a word differ
            states, rows = dropout(states if rows is None else states.index_select(0, rows)), None
        (states, final), rows = form.layer(layer, states, rows, start), None
        finals.append(final)
    return form.restore(states), torch.cat(finals, 1)
