"""Attention over the tokens of the context and the facts, and a pointer that copies them.

Shapes: B examples, M memory tokens, D the vector size, and Q queries, which are the steps of a target in training
and the hypotheses of a beam in search. No query depends on another, so the same code serves both.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kgdist.config import ModelConfig
from kgdist.data.tokenizer import PAD
from kgdist.models.dropout import Dropout
from kgdist.models.recurrent.copying.batch import ROLES, CopyingBatch, Side
from kgdist.models.recurrent.copying.coverage import Coverage, cue_count
from kgdist.models.recurrent.network import IMPOSSIBLE, GRUStack


@dataclass(frozen=True)
class TokenMemory:
    vectors: Tensor  # [B, M, D]
    tokens: Tensor  # [B, M]
    question: Tensor  # [B, D]: the last turn, pooled

    def select(self, examples: Tensor) -> "TokenMemory":
        return TokenMemory(self.vectors[examples], self.tokens[examples], self.question[examples])


@dataclass(frozen=True)
class Queries:
    """Between a list of N queries and their grid [B, Q]. Only attention works on the grid, which is mostly filler."""

    grid: Tensor | None = None  # [B, Q], as indices into the list; None where the list is the whole grid
    cells: Tensor | None = None  # [N]: the cell of each

    def spread(self, listed: Tensor, examples: int) -> Tensor:
        in_order = listed if self.grid is None else listed.index_select(0, self.grid.flatten())
        return in_order.unflatten(0, (examples, -1))

    def collect(self, by_cell: Tensor) -> Tensor:
        return by_cell.flatten(0, 1) if self.cells is None else by_cell.flatten(0, 1).index_select(0, self.cells)


class _Scorer(nn.Module):
    """Scores from content and from the coverage cues. The memory is its own keys: it is long, and queries few."""

    def __init__(self, size: int, heads: int, cues: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(size, heads * (size + cues))

    def forward(self, x: Tensor, memory: TokenMemory, cues: Tensor, queries: Queries) -> Tensor:
        (examples, _, count, _), size = cues.shape, x.shape[1]
        content, trust = (
            queries.spread(self.query(x), examples).view(examples, -1, size + count).split([size, count], 2)
        )
        mask = (memory.tokens == PAD)[:, None] * IMPOSSIBLE
        scores = torch.baddbmm(mask, content, memory.vectors.transpose(1, 2), alpha=1 / math.sqrt(size))
        return scores + (trust.unflatten(1, (-1, self.heads)) @ cues).flatten(1, 2)  # [B, Q * heads, M]


class _Hop(nn.Module):
    def __init__(self, size: int, heads: int, cues: int, dropout: float) -> None:
        super().__init__()
        self.scorer = _Scorer(size, heads, cues)
        self.mix = nn.Sequential(
            nn.Linear((heads + 1) * size, 2 * size), nn.GELU(), nn.Linear(2 * size, size), Dropout(dropout)
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, memory: TokenMemory, cues: Tensor, queries: Queries) -> Tensor:
        read = self.scorer(x, memory, cues, queries).softmax(2) @ memory.vectors
        return self.norm(x + self.mix(torch.cat([x, queries.collect(read.view(*cues.shape[:2], -1))], 1)))


class FactReader(nn.Module):
    """A vector for each token of each fact: the fact up to it, and the fact as a whole."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gru = GRUStack(config.vector_size, config.hidden_size, 1, 0.0)
        self.so_far = nn.Linear(config.hidden_size, config.vector_size)
        self.whole = nn.Linear(config.hidden_size, config.vector_size, bias=False)

    def forward(self, vectors: Tensor, facts: Side) -> Tensor:
        states, finals = self.gru(vectors, facts.sequences)
        return self.so_far(states) + self.whole(finals).index_select(0, facts.owners)


class Copier(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size, cues, self.long_runs = config.vector_size, cue_count(config.long_runs), config.long_runs
        self.roles = nn.Parameter(torch.empty(ROLES, size))
        self.from_context = nn.Linear(config.hidden_size, size)
        self.from_decoder = nn.Linear(config.hidden_size, size)
        self.question = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU())
        self.from_question = nn.Linear(2 * size, size)
        self.memory_norm, self.query_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.hops = nn.ModuleList(_Hop(size, config.heads, cues, config.dropout) for _ in range(config.hops))
        self.pointer = _Scorer(size, 1, cues)
        self.sentinel = nn.Linear(size, 1)
        self.dropout = Dropout(config.dropout)

    def token_vectors(self, states: Tensor, words: Tensor, side: Side) -> Tensor:
        """What was read up to each token of a side, its word (`words` has one for each type) and its role."""
        roles = embedding(side.roles, self.roles * math.sqrt(self.roles.shape[1]))
        return states.float().add(words.index_select(0, side.sequences.tokens) + roles, alpha=0.5)

    def remember(self, vectors: Tensor, memory: Tensor, batch: CopyingBatch) -> TokenMemory:
        """`memory` [B, M] says which of `vectors` each example has."""
        vectors = self.dropout(self.memory_norm(vectors))
        # What is asked hangs on a few words, which attention is slow to find among those of ten facts.
        features = pad(self.question(vectors.index_select(0, batch.last_turn)), (0, 0, 1, 0))  # none is below zero
        asked = embedding(batch.last_turn_grid, features).amax(1)
        own = vectors.index_select(0, memory.flatten()).unflatten(0, memory.shape)
        return TokenMemory(own, batch.memory_tokens, self.from_question(asked))

    def forward(
        self, states: Tensor, memory: TokenMemory, coverage: Coverage, queries: Queries
    ) -> tuple[Tensor, Tensor]:
        """Decoder states [N, hidden] give the output layer's input [N, D] and a pointer [N, 1 + M].

        The pointer is a log-distribution. Its first entry is "say a word of the vocabulary", the rest "copy this".
        """
        cues = coverage.cues(self.long_runs)
        question = queries.collect(memory.question[:, None].expand(-1, cues.shape[1], -1))
        x = self.query_norm(self.from_decoder(states) + question)
        for hop in self.hops:
            x = hop(x, memory, cues, queries)
        copying = queries.collect(self.pointer(x, memory, cues, queries))
        return x, torch.cat([self.sentinel(x), copying], 1).float().log_softmax(1)
