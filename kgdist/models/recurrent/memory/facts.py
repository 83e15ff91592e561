"""The facts encoder: a one-layer memory network, equations 1 to 5 of the paper."""

import torch
from torch import Tensor, nn

from kgdist.kernels.bags import bags_of_words
from kgdist.models.recurrent.memory.batch import Bags


class FactsEncoder(nn.Module):
    def __init__(self, vocabulary: int, size: int, combine: str, scale_attention: bool) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(vocabulary, size))
        self.C = nn.Parameter(torch.empty(vocabulary, size))
        self.scale = size**-0.5 if scale_attention else 1.0  # it could be folded into A; without it p saturates
        self.projection = nn.Linear(2 * size, size) if combine == "concat" else None

    def forward(self, u: Tensor, bags: Bags, A: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        """u [examples, size] gives û [examples, size] and p [examples, facts]. An example without facts has o = 0.

        `A` and `C` are the rows of those tables for `bags.types`.
        """
        times_r = bags_of_words(bags.tokens, bags.lengths, len(bags.types))  # r counts a fact's words
        no_fact = torch.arange(bags.lengths.shape[1], device=u.device) >= bags.counts[:, None]
        m = times_r(A)  # (1)
        c = times_r(C)  # (2)
        p = (self.scale * u[:, None] * m).sum(2).masked_fill(no_fact, -1e30).softmax(1)  # (3)
        o = (p[..., None] * c).sum(1)  # (4)
        return (o + u if self.projection is None else self.projection(torch.cat([o, u], 1))), p  # (5)
