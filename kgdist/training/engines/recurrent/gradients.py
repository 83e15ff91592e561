"""The loss and the gradients of one micro-batch. This is all that the first graph of a step holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kgdist.data.tokenizer import PAD
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.training.engines.recurrent.layout import MicroBatch


@dataclass(frozen=True)
class Gradient:
    """Always dense. A table's has a row for each of `rows`; filler rows are zero."""

    values: Tensor
    rows: Tensor | None = None


@dataclass(frozen=True)
class Gradients:
    loss: Tensor  # this micro-batch's part of the mean over all target tokens of the global batch
    by_name: dict[str, Gradient]  # of the parameters in use, times the loss scale

    @property
    def tensors(self) -> list[Tensor]:
        return [gradient.values for gradient in self.by_name.values()]


def _by_global_row(own: Tensor, micro_batch: MicroBatch, name: str, table: Tensor) -> Gradient:
    rows = micro_batch.global_rows[name] if micro_batch.global_rows else torch.arange(len(table), device=table.device)
    return Gradient(own.new_zeros(len(rows), own.shape[1]).index_add_(0, micro_batch.places[name], own), rows)


@torch.enable_grad()
def compute_gradients(
    model: RecurrentModel, micro_batch: MicroBatch, dtype: torch.dtype, loss_scale: Tensor
) -> Gradients:
    """No autograd graph outlives this call: one that did would make a later capture fail."""
    batch, parameters = micro_batch.batch, model.trained_parameters()
    ids = model.table_rows(batch)
    rows = {name: parameters[name].detach().index_select(0, own).requires_grad_() for name, own in ids.items()}
    # Cached casts of the weights would be stale in the replay of a graph.
    with torch.autocast(model.device.type, dtype, dtype != torch.float32, cache_enabled=False):
        log_probs = model(batch, rows)
    loss = -(log_probs * (batch.targets != PAD)).sum() / micro_batch.global_tokens
    leaves = parameters | rows
    found = torch.autograd.grad(loss * loss_scale, list(leaves.values()), allow_unused=True)
    by_name = {}
    for name, values in zip(leaves, found):
        if name in micro_batch.places:
            by_name[name] = _by_global_row(values, micro_batch, name, parameters[name])
        elif values is not None:
            by_name[name] = Gradient(values.contiguous(), ids.get(name))
    return Gradients(loss.detach(), by_name)
