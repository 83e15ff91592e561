"""What passes between the trainer and a model that starts from a backbone, which may be too large for one rank."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kgdist.models.protocol import Model


class Sharder(Protocol):
    def cut(self, parameters: Iterable[nn.Parameter]) -> None:
        """Keep only this rank's slice of each."""

    def gathering(self, network: nn.Module, device: str | None = None) -> AbstractContextManager[Any]:
        """In here the network can be called all the same."""


SHARDER: ContextVar[Sharder | None] = ContextVar("sharder", default=None)  # of whatever is loaded while it is set


def whole_shape(weight: Tensor) -> torch.Size:
    """A weight that DeepSpeed has cut up is empty between its uses."""
    return getattr(weight, "ds_shape", weight.shape)


class BackboneModel(Model):
    origin: str  # the fingerprint of the backbone's config and weights

    @abstractmethod
    def frozen_weights(self) -> set[str]:
        """Those of `weights()` that adapters leave as they are; none without adapters."""

    @abstractmethod
    def save_adapter(self, folder: Path, weights: Mapping[str, Tensor], step: int) -> None: ...

    @abstractmethod
    def in_fixed_order(self) -> Any:
        """A module with this model's `lay_out` and `forward`, which calls the same layers whatever the batch."""
