"""A stack of GRU layers: the dialog encoder and the decoder are one each."""

import torch
from torch import Tensor, nn

from kgdist.kernels.gru_cpu import library_layer, tuned_layer
from kgdist.models.batch import Packed, PrefixTree
from kgdist.models.dropout import Dropout


class GRUStack(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.layers = nn.ModuleList(nn.GRU(hidden_size if n else input_size, hidden_size) for n in range(layers))
        self.dropout = Dropout(dropout)

    def forward(self, vectors: Tensor, packed: Packed, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Read whole sequences, given the vectors of `packed.types`.

        Returns the top layer's states [tokens, hidden] in reading order, and all layers' final states
        joined [sequences, layers * hidden]. `initial` has that second shape.
        """
        run_layer = tuned_layer if vectors.is_cpu else library_layer
        if initial is None:
            initial = vectors.new_zeros(len(packed.order), len(self.layers) * self.hidden_size)
        states, rows, finals = vectors, packed.tokens if not (self.training and self.dropout.p) else None, []
        if rows is None:  # dropout makes each occurrence of a word differ
            states = vectors.index_select(0, packed.tokens)
        for layer, start in zip(self.layers, initial.index_select(0, packed.order).split(self.hidden_size, 1)):
            states, rows = run_layer(layer, self.dropout(states), rows, packed.step_sizes, start), None
            finals.append(states.index_select(0, packed.last))
        return states.index_select(0, packed.slots), torch.cat(finals, 1)

    def final_states(self, vectors: Tensor, tree: PrefixTree) -> Tensor:
        """The second result of `forward`, without dropout, given the vectors of `tree.tokens`."""
        levels = [vectors.new_zeros(1, len(self.layers) * self.hidden_size)]
        for inputs, parents in zip(vectors.split(tree.level_sizes), tree.parents.split(tree.level_sizes)):
            levels.append(self.step(inputs, levels[-1][parents]))
        return torch.cat(levels[1:])[tree.last]

    def step(self, inputs: Tensor, state: Tensor) -> Tensor:
        """Read one token: [rows, input] and [rows, layers * hidden] give the next state."""
        states = []
        for layer, hidden in zip(self.layers, state.split(self.hidden_size, 1)):
            inputs = torch.gru_cell(inputs, hidden.contiguous(), *layer.parameters())
            states.append(inputs)
        return torch.cat(states, 1)
