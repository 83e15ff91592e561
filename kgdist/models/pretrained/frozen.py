"""A frozen base in bf16. Its layers compute as if their weights were fp32, unless products are in bf16 anyway."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)


def is_matrix(layer: nn.Module, shape: torch.Size) -> bool:
    """Whether a weight of this shape is a linear layer's matrix, or a stack of experts' matrices."""
    return len(shape) == 2 if isinstance(layer, LINEAR) else len(shape) == 3 and not isinstance(layer, nn.Conv1d)


def _read(layer: nn.Module, name: str) -> Tensor:
    weight: Any = layer._parameters[name]
    device = weight.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == weight.dtype:
        return weight
    wide = weight.float()
    wide.widened_from = weight
    return wide


@functools.cache
def _widening(kind: type, names: tuple[str, ...]) -> type:
    return type(kind.__name__, (kind,), {name: property(functools.partial(_read, name=name)) for name in names})


def widen_on_use(network: Any) -> None:
    """As torch's parametrizations do, but each weight keeps its name."""
    network.is_narrow = any(weight.dtype == torch.bfloat16 for weight in network.parameters())
    for layer in network.modules():
        if names := tuple(name for name, own in layer.named_parameters(recurse=False) if own.dtype == torch.bfloat16):
            layer.__class__ = _widening(layer.__class__, names)


def _pack(saved: Tensor) -> Any:
    weight = getattr(saved if saved._base is None else saved._base, "widened_from", None)
    return saved.detach() if weight is None else (weight, saved.shape, saved.stride(), saved.storage_offset())


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])


def widening_again(network: Any) -> AbstractContextManager[Any]:
    """Around a forward pass. Without it, the backward pass would keep every wide copy."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if network.is_narrow else nullcontext()
