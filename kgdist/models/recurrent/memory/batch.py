"""Examples laid out for the paper's model."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kgdist.data.examples import Examples, Ragged
from kgdist.knowledge.store import offsets
from kgdist.models.batch import indices
from kgdist.models.recurrent.batch import Candidates, Sequences, distinct


@dataclass(frozen=True)
class PrefixTree:
    """Sequences with each shared prefix once, level by level. The hypotheses of an N-best list share most of theirs."""

    types: Tensor  # [nodes]: the token of each
    parents: Tensor  # [nodes], as indices into the level before
    level_sizes: list[int]
    last: Tensor  # [sequences]: the node at which each ends

    @staticmethod
    def of(sequences: Ragged) -> "PrefixTree":
        node, levels = np.zeros(len(sequences), np.int64), []
        for place in range(sequences.lengths.max()):
            alive = sequences.lengths > place
            edges = node[alive] << 32 | sequences.values[sequences.starts[alive] + place]  # a parent and a token
            level, node[alive] = np.unique(edges, return_inverse=True)
            levels.append(level)
        edges, sizes = np.concatenate(levels), list(map(len, levels))
        last = offsets(sizes)[sequences.lengths - 1] + node
        return PrefixTree(
            types=indices(edges & 0xFFFFFFFF), parents=indices(edges >> 32), level_sizes=sizes, last=indices(last)
        )


@dataclass(frozen=True)
class Bags:
    """Facts as bags of words, in a grid with a row for each example."""

    types: Tensor  # [distinct tokens], sorted
    tokens: Tensor  # [tokens], as indices into `types`, fact after fact
    lengths: Tensor  # [examples, most facts]
    counts: Tensor  # [examples]: how many cells of each row hold a fact

    @staticmethod
    def of(examples: Examples, vocabulary: int) -> "Bags":
        types, tokens = distinct(examples.facts.values, vocabulary)
        holds_fact = np.arange(max(1, examples.fact_counts.max())) < examples.fact_counts[:, None]
        lengths = np.zeros(holds_fact.shape, np.int64)
        lengths[holds_fact] = examples.facts.lengths
        return Bags(
            types=indices(types), tokens=indices(tokens), lengths=indices(lengths), counts=indices(examples.fact_counts)
        )


@dataclass(frozen=True)
class MemoryBatch:
    source: Sequences | PrefixTree  # the context, then EOS
    bags: Bags | None
    inputs: Sequences  # BOS, then the target
    targets: Tensor
    candidates: Candidates | None
