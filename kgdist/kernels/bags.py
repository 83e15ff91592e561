"""A table times bags of words."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from kgdist.kernels.forms import form_on, product_dtype


def bags_of_words(tokens: Tensor, lengths: Tensor, types: int) -> Callable[[Tensor], Tensor]:
    """A function that sums the rows of a table [types, size] over each bag, giving [*lengths.shape, size].

    `tokens` lie bag after bag. Those past the last bag are filler.
    """
    ends, bags = lengths.flatten().cumsum(0), lengths.numel()
    if form_on(tokens.device) != "triton":
        starts = pad(ends, (1, 0))  # one more bag takes the filler
        return lambda table: embedding_bag(tokens, table, starts, mode="sum")[:bags].unflatten(0, lengths.shape)
    # Beside the Triton kernels, as a product with the word counts: it has a fixed shape, and needs no sort.
    bags_ended = ends.new_zeros(len(tokens) + 1).index_add_(0, ends, torch.ones_like(ends))
    bag_of_token = bags_ended.cumsum(0)[:-1]
    counts = tokens.new_zeros(bags + 1, types, dtype=product_dtype(tokens.device))
    counts.view(-1).index_add_(0, bag_of_token * types + tokens, counts.new_ones(len(tokens)))
    return lambda table: (counts[:bags] @ table).unflatten(0, lengths.shape)
