"""What the GRU families have in common: an encoder and a decoder, each a stack of GRUs, and an output layer."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.kernels.gru import gru
from kgdist.kernels.loss import target_log_probs
from kgdist.models.dropout import Dropout
from kgdist.models.protocol import Model
from kgdist.models.recurrent.batch import Candidates, Sample, Sequences

Rows = Mapping[str, Tensor]  # by a table's name among the parameters
IMPOSSIBLE = -1e4  # as a logarithm; finite, so that its gradient is zero and not NaN, in fp16 too


class GRUStack(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.layers = nn.ModuleList(nn.GRU(hidden_size if n else input_size, hidden_size) for n in range(layers))
        self.dropout = Dropout(dropout)

    def forward(self, vectors: Tensor, sequences: Sequences, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Read whole sequences, given the vectors of `sequences.types`.

        Returns the top layer's states [tokens, hidden], and all layers' final states joined
        [sequences, layers * hidden]. `initial` has that second shape.
        """
        if initial is None:
            initial = vectors.new_zeros(len(sequences.lengths), len(self.layers) * self.hidden_size)
        dropout = self.dropout if self.dropout.training and self.dropout.p else None
        starts = initial.split(self.hidden_size, 1)
        return gru(self.layers, vectors, sequences.tokens, sequences.lengths, starts, dropout)

    def step(self, inputs: Tensor, state: Tensor) -> Tensor:
        """Read one token: [rows, input] and [rows, layers * hidden] give the next state."""
        states = []
        for layer, hidden in zip(self.layers, state.split(self.hidden_size, 1)):
            inputs = torch.gru_cell(inputs, hidden.contiguous(), *layer.parameters())
            states.append(inputs)
        return torch.cat(states, 1)


class DecoderStates:
    """The decoder's GRU states in a search, [B, K, layers * hidden]."""

    def __init__(self, stack: GRUStack, initial: Tensor) -> None:
        self._stack, self._states = stack, initial[:, None]

    def step(self, vectors: Tensor) -> Tensor:
        """Read `vectors` [B, K, input]; return the top layer's states."""
        self._states = self._stack.step(vectors.flatten(0, 1), self._states.flatten(0, 1)).unflatten(
            0, vectors.shape[:2]
        )
        return self._states[..., -self._stack.hidden_size :]

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        self._states = self._states[sources[:, None], parents]


class RecurrentModel(Model):
    """What the recurrent engine asks beyond `Model`: tables by row, a sampled softmax, and batches that take filler."""

    def __init__(self, config: ModelConfig, vocabulary: int, reads_facts: bool) -> None:
        super().__init__(config, vocabulary, reads_facts)
        self.target_table = nn.Parameter(torch.empty(vocabulary, config.vector_size))
        self.output_bias = nn.Parameter(torch.empty(vocabulary))
        self.encoder = GRUStack(config.vector_size, config.hidden_size, config.layers, config.dropout)
        self.decoder = GRUStack(config.vector_size, config.hidden_size, config.layers, config.dropout)
        self.dropout = Dropout(config.dropout)

    @abstractmethod
    def lay_out(
        self, examples: Examples, grounded: bool, share_prefixes: bool = False, sample: Sample | None = None
    ) -> Any:
        """`sample` asks for a sampled softmax. The batch has `targets` [target tokens], where PAD marks filler."""

    def table_rows(self, batch: Any) -> Rows:
        """For each table that is trained by row, the sorted ids of the rows that a batch reads."""
        return {}

    @abstractmethod
    def forward(self, batch: Any, rows: Rows | None = None) -> Tensor:
        """In training, `rows` holds the rows that `table_rows` names, and they get the tables' gradients."""

    @torch.no_grad()
    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        """Uniform in ±sqrt(3 / d), d being a map's fan-in or a table's width. Biases start at zero.

        With counts, the output bias starts as their log-frequencies. Otherwise the first steps learn those
        by saturating the decoder's state, which then takes long to recover.
        """
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                bound = math.sqrt(3 / parameter.shape[1])
                parameter.uniform_(-bound, bound, generator=generator)
            elif "bias" in name:
                parameter.zero_()
        if target_counts is not None:
            self.output_bias.copy_(torch.from_numpy(np.log((target_counts + 1) / (target_counts + 1).sum())))

    def generated(self, hidden: Tensor, weight: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        """log P(targets) under the output layer. With candidates, `weight` holds only their rows."""
        if candidates is None:
            return target_log_probs(hidden, weight, self.output_bias, targets)
        bias = self.output_bias.index_select(0, candidates.ids) + candidates.weights.log().clamp(min=IMPOSSIBLE).float()
        return target_log_probs(hidden, weight, bias, candidates.targets)
