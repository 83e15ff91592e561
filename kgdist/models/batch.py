"""The parts from which each family builds its batch. Index arithmetic happens on the host, before the step.

A batch is a frozen dataclass of tensors. Any of them may be made longer with zeros, in any dimension, and the loss and
its gradients stay the same. That is all that a step of fixed shapes asks of a family.
"""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kgdist.data.examples import Ragged
from kgdist.data.tokenizer import PAD

T = TypeVar("T")


def indices(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64, copy=False))


def map_tensors(change: Callable[[str, Tensor], Any], tree: T, path: str = "") -> T:
    """A copy of nested dataclasses, lists and dicts, with `change(path, tensor)` in each tensor's place."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if isinstance(tree, list):
        return type(tree)(map_tensors(change, part, f"{path}/{number}") for number, part in enumerate(tree))
    if not (isinstance(tree, dict) or is_dataclass(tree)):
        return tree
    parts = tree if isinstance(tree, dict) else vars(tree)
    kind: Any = type(tree)
    return kind(**{name: map_tensors(change, part, f"{path}/{name}") for name, part in parts.items()})


def tensors_of(tree: object) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found


def to_device(tree: T, device: torch.device) -> T:
    if device.type == "cpu":
        return tree
    return map_tensors(lambda _, tensor: tensor.pin_memory().to(device, non_blocking=True), tree)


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
    """The candidates of a step, which all shares of its batch have in common."""

    ids: np.ndarray
    weights: np.ndarray  # float64
