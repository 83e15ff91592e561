"""The parts from which the GRU families build their batches.

Any tensor of such a batch may be made longer with zeros, in any dimension, and the loss and its gradients stay the
same. That is all that a step of fixed shapes asks of a family.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgdist.data.examples import Ragged
from kgdist.data.tokenizer import PAD
from kgdist.models.batch import indices


def distinct(ids: np.ndarray, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, without a sort. Padding is always among them, so they are never empty."""
    ids = ids.astype(np.intp)
    present = np.zeros(vocabulary, bool)
    present[PAD] = present[ids] = True
    types, places = np.flatnonzero(present), np.empty(vocabulary, np.int64)
    places[types] = np.arange(len(types))
    return types, places[ids]


@dataclass(frozen=True)
class Sequences:
    """Sequences end to end. Each distinct token is looked up once, so a table's gradient comes out by row."""

    types: Tensor  # [distinct tokens], sorted
    tokens: Tensor  # [tokens], as indices into `types`
    lengths: Tensor  # [sequences]

    @staticmethod
    def of(sequences: Ragged, vocabulary: int) -> "Sequences":
        types, tokens = distinct(sequences.values, vocabulary)
        return Sequences(types=indices(types), tokens=indices(tokens), lengths=indices(sequences.lengths))


@dataclass(frozen=True)
class Candidates:
    """The part of the vocabulary that a sampled softmax normalises over."""

    ids: Tensor  # [candidates], sorted
    weights: Tensor  # [candidates]: how many words each stands for
    targets: Tensor  # [target tokens], as indices into `ids`

    @staticmethod
    def of(sample: "Sample | None", targets: np.ndarray) -> "Candidates | None":
        if sample is None:
            return None
        places = indices(sample.ids.searchsorted(targets))
        return Candidates(ids=indices(sample.ids), weights=torch.from_numpy(sample.weights), targets=places)


@dataclass(frozen=True)
class Sample:
    """The candidates of a step, which all its micro-batches have in common."""

    ids: np.ndarray
    weights: np.ndarray  # float64
