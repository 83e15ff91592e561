"""The conversation model: dialog encoder, facts encoder and decoder (the paper's figure 3)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.kernels.loss_cpu import target_log_probs
from kgdist.models import copying
from kgdist.models.batch import Batch, Candidates, PrefixTree
from kgdist.models.copying import Copier, FactReader, TokenMemory
from kgdist.models.dropout import Dropout
from kgdist.models.memory import FactsEncoder
from kgdist.models.recurrent import GRUStack


@dataclass(frozen=True)
class DecoderState:
    """Of K hypotheses for each of B examples."""

    hidden: Tensor  # [B, K, layers * hidden]
    memory: TokenMemory | None = None
    trail: Tensor | None = None  # [B, K, 2, M]

    def select(self, examples: Tensor, origins: Tensor) -> "DecoderState":
        """Keep some examples [B'], and for each the hypotheses `origins` [B', K']."""
        hidden = self.hidden[examples[:, None], origins]
        if self.memory is None or self.trail is None:
            return DecoderState(hidden)
        memory = self.memory if len(examples) == len(self.hidden) else self.memory.select(examples)
        return DecoderState(hidden, memory, self.trail[examples[:, None], origins])


class ConversationModel(nn.Module):
    """The paper's model has four tables with gradients by row. The copying model has one, shared and dense."""

    def __init__(self, config: ModelConfig, vocabulary: int, reads_facts: bool) -> None:
        super().__init__()
        self.config, self.reads_facts = config, reads_facts
        size, hidden = config.vector_size, config.hidden_size
        self.target_table = nn.Parameter(torch.empty(vocabulary, size))
        self.source_table = None if config.copy else nn.Parameter(torch.empty(vocabulary, size))
        self.encoder = GRUStack(size, hidden, config.layers, config.dropout)
        self.decoder = GRUStack(size, hidden, config.layers, config.dropout)
        self.output_weight = None if config.copy else nn.Parameter(torch.empty(vocabulary, hidden))
        self.output_bias = nn.Parameter(torch.empty(vocabulary))
        self.dropout = Dropout(config.dropout)
        self.copier = Copier(config) if config.copy else None
        self.facts_encoder: nn.Module | None = None
        if reads_facts:
            self.facts_encoder = (
                FactReader(config) if config.copy else FactsEncoder(vocabulary, config.layers * hidden, config.combine)
            )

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

    @property
    def device(self) -> torch.device:
        return self.output_bias.device

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        return self.target_table if self.output_weight is None else self.output_weight, self.output_bias

    def batch(self, examples: Examples, share_prefixes: bool = False) -> Batch:
        grounded = self.reads_facts and len(examples.facts) > 0
        return Batch.of(examples, self.config.copy, grounded, share_prefixes).to(self.device)

    def _vectors(self, tokens: Tensor, table: Tensor | None = None) -> Tensor:
        if self.config.copy:  # a table that is also the output layer has short rows
            return embedding(tokens, self.target_table) * math.sqrt(self.config.vector_size)
        return embedding(tokens, self.target_table if table is None else table, sparse=True)

    def _encode(self, batch: Batch) -> tuple[Tensor, TokenMemory | None, Tensor | None]:
        """The decoder's first state; the tokens that it may copy; and the memory network's weights."""
        if isinstance(batch.source, PrefixTree):
            u = self.encoder.final_states(self._vectors(batch.source.tokens, self.source_table), batch.source)
        else:
            states, u = self.encoder(self._vectors(batch.source.types, self.source_table), batch.source)
        if self.copier and (copyable := batch.copyable):
            facts = None
            if self.facts_encoder and copyable.facts:
                facts = self.facts_encoder(self._vectors(copyable.facts.types), copyable)
            return u, self.copier.remember(self.target_table, states, facts, copyable), None
        if self.facts_encoder and batch.bags:
            u_hat, p = self.facts_encoder(u, batch.bags)
            return u_hat, None, p
        return u, None, None

    def _decode(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """For each target token, the output layer's input and the pointer."""
        initial, memory, _ = self._encode(batch)
        states = self.dropout(self.decoder(self._vectors(batch.inputs.types), batch.inputs, initial)[0])
        if not (self.copier and memory and (copyable := batch.copyable)):
            return states, None
        trails = [copying.empty_trail(memory)]
        for said in copyable.inputs.split(1, 1):
            trails.append(copying.follow(trails[-1], memory, said))
        grid = states.new_zeros(copyable.inputs.numel(), states.shape[1]).index_copy(0, copyable.cells, states)
        outputs = self.copier(grid.unflatten(0, copyable.inputs.shape), memory, torch.cat(trails[1:], 1))
        hidden, pointer = (output.flatten(0, 1).index_select(0, copyable.cells) for output in outputs)
        return hidden, pointer

    def _generated(self, hidden: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        weight, bias = self.output_layer
        if candidates:
            weight = embedding(candidates.ids, weight, sparse=not self.config.copy)
            bias = bias.index_select(0, candidates.ids) + candidates.log_weights
            targets = torch.searchsorted(candidates.ids, targets)
        return target_log_probs(hidden, weight, bias, targets)

    def token_log_probs(self, batch: Batch) -> Tensor:
        """log P of each target token [target tokens], under teacher forcing."""
        hidden, pointer = self._decode(batch)
        generated = self._generated(hidden, batch.targets, batch.candidates)
        if pointer is None or batch.copyable is None:
            return generated
        return copying.mix_targets(generated, pointer, batch.copyable.tokens[batch.owners], batch.targets)

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over target tokens: only the caller knows how many the global batch has."""
        log_probs = self.token_log_probs(batch)
        return -(log_probs if batch.weights is None else log_probs * batch.weights).sum()

    @torch.no_grad()
    def fact_weights(self, examples: Examples) -> list[list[float]]:
        """For each example, p of equation 3; for a copying model, each fact's share of what the target copies."""
        batch, counts = self.batch(examples), examples.fact_counts.tolist()
        if batch.bags:
            weights = self._encode(batch)[2]
            assert weights is not None
            return [own.tolist() for own in weights.split(counts)]
        if not (batch.copyable and batch.copyable.facts):
            return [[] for _ in counts]
        pointer = self._decode(batch)[1]
        assert pointer is not None
        copied = pointer[:, 1:].exp() * (batch.copyable.tokens[batch.owners] == batch.targets[:, None])
        by_token = copied.new_zeros(batch.copyable.rank.shape).index_add_(0, batch.owners, copied)
        by_fact = copied.new_zeros(len(counts), max(counts) + 1).scatter_add_(1, batch.copyable.rank, by_token)[:, 1:]
        by_fact /= by_fact.sum(1, keepdim=True).clamp(min=1.0)  # less than one token copied stays less than one
        return [own[:count].tolist() for own, count in zip(by_fact, counts)]

    def start(self, batch: Batch) -> DecoderState:
        initial, memory, _ = self._encode(batch)
        return DecoderState(initial[:, None], memory, copying.empty_trail(memory) if memory else None)

    def advance(self, state: DecoderState, said: Tensor) -> tuple[DecoderState, Tensor, Tensor | None]:
        """One step on the tokens `said` [B, K]: the next state, the output layer's input, and the pointer."""
        hidden = self.decoder.step(self._vectors(said.flatten()), state.hidden.flatten(0, 1)).unflatten(0, said.shape)
        top = hidden[..., -self.config.hidden_size :]
        if not (self.copier and state.memory and state.trail is not None):
            return DecoderState(hidden), top, None
        trail = copying.follow(state.trail, state.memory, said)
        top, pointer = self.copier(top, state.memory, trail)
        return DecoderState(hidden, state.memory, trail), top, pointer
