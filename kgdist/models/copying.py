"""Beyond the paper: attention over the tokens of the context and the facts, and a pointer that copies them.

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
from kgdist.models.batch import ROLES, Copyable
from kgdist.models.dropout import Dropout
from kgdist.models.recurrent import GRUStack

_LONGEST_RUN = 3
_CUES = 2  # the run and whether the token was said already
_MASKED = -1e4  # finite, so that a token that cannot be copied still has a gradient of zero


@dataclass(frozen=True)
class TokenMemory:
    vectors: Tensor  # [B, M, D]
    tokens: Tensor  # [B, M]
    question: Tensor  # [B, D]: the last turn, pooled

    def select(self, examples: Tensor) -> "TokenMemory":
        return TokenMemory(self.vectors[examples], self.tokens[examples], self.question[examples])


def follow(trail: Tensor, memory: TokenMemory, said: Tensor) -> Tensor:
    """Update a reply's trail [B, Q, 2, M] with the tokens just said [B, Q].

    For each memory token, the trail holds how many tokens before it match the reply's last ones, and whether
    the reply has been through it. So "go on copying" and "do not repeat" need no knowledge of the words,
    and hold for names and numbers that training never saw.
    """
    run, covered = trail.unbind(2)
    matches = memory.tokens[:, None] == said[:, :, None]
    longer = (run + 1).clamp_(max=_LONGEST_RUN).mul_(matches)
    return torch.stack([pad(longer[..., :-1], (1, 0)), covered | (longer > 1)], 2)


def empty_trail(memory: TokenMemory) -> Tensor:
    examples, size = memory.tokens.shape
    return torch.zeros(examples, 1, _CUES, size, dtype=torch.int8, device=memory.tokens.device)


class _Scorer(nn.Module):
    """Attention scores from content and from the trail. The memory is its own keys: it is long, and queries few."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(size, heads * (size + _CUES))

    def forward(self, x: Tensor, memory: TokenMemory, cues: Tensor) -> Tensor:
        examples, queries, size = x.shape
        content, trust = self.query(x).view(examples, queries * self.heads, -1).split([size, _CUES], 2)
        mask = (memory.tokens == PAD)[:, None] * _MASKED
        scores = torch.baddbmm(mask, content, memory.vectors.transpose(1, 2), alpha=1 / math.sqrt(size))
        return scores + (trust.unflatten(1, (queries, self.heads)) @ cues).flatten(1, 2)  # [B, Q * heads, M]


class _Hop(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.scorer = _Scorer(size, heads)
        self.mix = nn.Sequential(
            nn.Linear((heads + 1) * size, 2 * size), nn.GELU(), nn.Linear(2 * size, size), Dropout(dropout)
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, memory: TokenMemory, cues: Tensor) -> Tensor:
        read = self.scorer(x, memory, cues).softmax(2) @ memory.vectors
        return self.norm(x + self.mix(torch.cat([x, read.view(*x.shape[:2], -1)], 2)))


class FactReader(nn.Module):
    """A vector for each token of each fact: the fact up to it, and the fact as a whole."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gru = GRUStack(config.vector_size, config.hidden_size, 1, 0.0)
        self.so_far = nn.Linear(config.hidden_size, config.vector_size)
        self.whole = nn.Linear(config.hidden_size, config.vector_size, bias=False)

    def forward(self, vectors: Tensor, copyable: Copyable) -> Tensor:
        states, finals = self.gru(vectors, copyable.facts)
        return self.so_far(states) + self.whole(finals).index_select(0, copyable.fact_of_token)


class Copier(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.vector_size
        self.roles = nn.Parameter(torch.empty(ROLES, size))
        self.from_context = nn.Linear(config.hidden_size, size)
        self.from_decoder = nn.Linear(config.hidden_size, size)
        self.question = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU())
        self.from_question = nn.Linear(2 * size, size)
        self.memory_norm, self.query_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.hops = nn.ModuleList(_Hop(size, config.heads, config.dropout) for _ in range(config.hops))
        self.pointer = _Scorer(size, 1)
        self.sentinel = nn.Linear(size, 1)
        self.dropout = Dropout(config.dropout)

    def remember(self, table: Tensor, context: Tensor, facts: Tensor | None, copyable: Copyable) -> TokenMemory:
        states = self.from_context(context) if facts is None else torch.cat([self.from_context(context), facts])
        words = embedding(copyable.flat_tokens, table) + embedding(copyable.roles, self.roles)
        vectors = self.dropout(self.memory_norm(states.float().add(words, alpha=math.sqrt(table.shape[1]) / 2)))
        # What is asked hangs on a few words, which attention is slow to find among those of ten facts.
        asked = embedding(copyable.last_turn_grid, self.question(vectors.index_select(0, copyable.last_turn))).amax(1)
        return TokenMemory(embedding(copyable.grid, vectors), copyable.tokens, self.from_question(asked))

    def forward(self, states: Tensor, memory: TokenMemory, trail: Tensor) -> tuple[Tensor, Tensor]:
        """Decoder states [B, Q, hidden] give the output layer's input [B, Q, D] and a pointer [B, Q, 1 + M].

        The pointer is a log-distribution. Its first entry is "say a word of the vocabulary", the rest "copy this".
        """
        x, cues = self.query_norm(self.from_decoder(states) + memory.question[:, None]), trail.float()
        for hop in self.hops:
            x = hop(x, memory, cues)
        return x, torch.cat([self.sentinel(x), self.pointer(x, memory, cues)], 2).float().log_softmax(2)


def mix_targets(generated: Tensor, pointer: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
    """log P(target) [N], from its log-probability in the vocabulary [N], the pointer [N, 1 + M] and tokens [N, M]."""
    ways = torch.cat([generated[:, None], (tokens != targets[:, None]) * _MASKED], 1)
    return (pointer + ways).logsumexp(1)


def mix_vocabulary(logits: Tensor, offsets: Tensor, pointer: Tensor, copyable: Tensor) -> None:
    """The same for every word, in place: log P is `logits` [B, Q, words] plus `offsets` [B, Q].

    `copyable` [B, M] says which of the words each memory token is.
    """
    tokens = copyable[:, None].expand(-1, pointer.shape[1], -1)
    first = (copyable[:, :, None] == copyable[:, None]).byte().argmax(2)[:, None].expand_as(tokens)
    copied = torch.zeros_like(pointer[..., 1:]).scatter_add_(2, first, pointer[..., 1:].exp()).gather(2, first)
    offsets += pointer[..., 0]
    logits.scatter_(2, tokens, torch.logaddexp(logits.gather(2, tokens), copied.log() - offsets[..., None]))
