"""The loss and the gradients of one share. This is all that the first graph of a step holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kgdist.data.tokenizer import PAD
from kgdist.models.protocol import Model, Rows
from kgdist.training.batches.sampler import MicroBatch


@dataclass(frozen=True)
class Gradient:
    """Always dense. A table's has a row for each of `rows`; filler rows are zero."""

    values: Tensor
    rows: Tensor | None = None


@dataclass(frozen=True)
class Gradients:
    loss: Tensor  # this share's part of the mean over all target tokens of the global batch
    by_name: dict[str, Gradient]  # of the parameters in use, times the loss scale

    @property
    def tensors(self) -> list[Tensor]:
        return [gradient.values for gradient in self.by_name.values()]


def _by_global_row(own: Tensor, share: MicroBatch, name: str, table: Tensor) -> Gradient:
    rows = share.global_rows[name] if share.global_rows else torch.arange(len(table), device=table.device)
    return Gradient(own.new_zeros(len(rows), own.shape[1]).index_add_(0, share.places[name], own), rows)


def share_loss(model: Model, share: MicroBatch, rows: Rows, dtype: torch.dtype) -> Tensor:
    # Cached casts of the weights would be stale in the replay of a graph.
    with torch.autocast(model.device.type, dtype, dtype != torch.float32, cache_enabled=not model.has_fixed_shapes):
        log_probs = model(share.batch, rows)
    return -(log_probs * (share.batch.targets != PAD)).sum() / share.global_tokens


@torch.enable_grad()
def compute_gradients(model: Model, share: MicroBatch, dtype: torch.dtype, loss_scale: Tensor) -> Gradients:
    """No autograd graph outlives this call: one that did would make a later capture fail."""
    batch, parameters = share.batch, model.trained_parameters()
    ids = model.table_rows(batch)
    rows = {name: parameters[name].detach().index_select(0, own).requires_grad_() for name, own in ids.items()}
    loss = share_loss(model, share, rows, dtype)
    leaves = parameters | rows
    found = torch.autograd.grad(loss * loss_scale, list(leaves.values()), allow_unused=True)
    by_name = {}
    for name, values in zip(leaves, found):
        if name in share.places:
            by_name[name] = _by_global_row(values, share, name, parameters[name])
        elif values is not None:
            by_name[name] = Gradient(values.to_dense() if values.is_sparse else values.contiguous(), ids.get(name))
    return Gradients(loss.detach(), by_name)
