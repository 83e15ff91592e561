"""A batch is a frozen dataclass of tensors. Index arithmetic happens on the host, before the step."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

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
