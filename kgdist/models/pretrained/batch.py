"""Sequences in a few buckets of like lengths, so that little work is spent on padding."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgdist.data.examples import Ragged
from kgdist.knowledge.retrieval import joined_ranges
from kgdist.models.batch import indices

# What one more pass through a network costs, in tokens. A GPU needs many to be busy at all.
PASS_COST = {"cpu": 100, "cuda": 4_000}
_MOST_CUTS = 64  # the places between sequences that are considered


@dataclass(frozen=True)
class LengthBucket:
    numbers: Tensor  # [rows]: which sequences these are
    tokens: Tensor  # [rows, longest], padded on the right
    mask: Tensor  # [rows, longest]: true for real tokens


@dataclass(frozen=True)
class BucketedBatch:
    prompts: list[LengthBucket]  # what an encoder reads; none for a causal model
    prompt_places: Tensor  # [examples, longest prompt]: where each token lies among those buckets' cells
    prompt_mask: Tensor  # [examples, longest prompt]
    inputs: list[LengthBucket]  # what the decoder reads
    places: Tensor  # [target tokens]: the cells of `inputs` that predict them
    labels: Tensor  # [target tokens], in the backbone's ids


def padded(sequences: Ragged) -> tuple[Tensor, Tensor]:
    """[sequences, longest], and the mask of the real tokens."""
    mask = np.arange(sequences.lengths.max(initial=0)) < sequences.lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = sequences.values
    return indices(tokens), torch.from_numpy(mask)


def _cheapest_cuts(lengths: list[int], pass_cost: int) -> list[int]:
    """Where to cut sorted lengths into groups, for the fewest cells and passes."""
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}  # for the first so many: their cost, and their groups' starts
    for end in [*range(0, len(lengths), 1 + len(lengths) // _MOST_CUTS), len(lengths)][1:]:
        best[end] = min(
            (cost + pass_cost + (end - start) * lengths[end - 1], [*starts, start])
            for start, (cost, starts) in best.items()
        )
    return best[len(lengths)][1][1:]


def by_length(sequences: Ragged, pass_cost: int) -> tuple[list[LengthBucket], Ragged]:
    """Also, for each token, its place among all the buckets' cells."""
    order = np.argsort(sequences.lengths, kind="stable")
    buckets, starts, cells = [], np.empty(len(sequences), np.int64), 0
    for numbers in np.split(order, _cheapest_cuts(sequences.lengths[order].tolist(), pass_cost)):
        tokens, mask = padded(sequences.take(numbers))
        buckets.append(LengthBucket(indices(numbers), tokens, mask))
        starts[numbers] = cells + np.arange(len(numbers)) * tokens.shape[1]
        cells += tokens.numel()
    return buckets, Ragged(joined_ranges(starts, sequences.lengths), sequences.lengths)


def in_buckets(prompts: Ragged, inputs: Ragged, targets: Ragged, pass_cost: int, may_share: bool) -> BucketedBatch:
    """An encoder reads `prompts`, if there are any; with `may_share`, it reads equal ones once."""
    encoded, prompt_places = list[LengthBucket](), prompts
    if len(prompts):
        first: dict[bytes | int, int] = {}
        same = [first.setdefault(prompts[one].tobytes() if may_share else one, one) for one in range(len(prompts))]
        distinct, numbers = np.unique(same, return_inverse=True)
        encoded, prompt_places = by_length(prompts.take(distinct), pass_cost)
        prompt_places = prompt_places.take(numbers)
    buckets, cells = by_length(inputs, pass_cost)
    places = indices(cells.tails(targets.lengths).values)
    return BucketedBatch(encoded, *padded(prompt_places), buckets, places, indices(targets.values))
