"""The facts encoder: a one-layer memory network, equations 1 to 5 of the paper."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from kgdist.models.batch import Bags


def _times_bags(table: Tensor, bags: Bags) -> Tensor:
    """The table times each fact's vector of word counts."""
    return embedding_bag(bags.tokens, embedding(bags.types, table, sparse=True), bags.starts, mode="sum")


def _softmax_by_example(scores: Tensor, bags: Bags, examples: int) -> Tensor:
    grid = scores.new_full((examples * bags.width,), torch.finfo(scores.dtype).min).index_copy(0, bags.cells, scores)
    return grid.view(examples, bags.width).softmax(1).flatten().index_select(0, bags.cells)


class FactsEncoder(nn.Module):
    def __init__(self, vocabulary: int, size: int, combine: str) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(vocabulary, size))
        self.C = nn.Parameter(torch.empty(vocabulary, size))
        self.projection = nn.Linear(2 * size, size) if combine == "concat" else None

    def forward(self, u: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """u [examples, size] gives û [examples, size] and p [facts]. An example without facts has o = 0."""
        m = _times_bags(self.A, bags)  # (1)
        c = _times_bags(self.C, bags)  # (2)
        p = _softmax_by_example((u.index_select(0, bags.owners) * m).sum(1), bags, len(u))  # (3)
        o = torch.zeros_like(u).index_add(0, bags.owners, p[:, None] * c)  # (4)
        return (o + u if self.projection is None else self.projection(torch.cat([o, u], 1))), p  # (5)
