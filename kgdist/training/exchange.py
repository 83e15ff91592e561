"""How gradients travel between ranks: the output layer during the backward pass, and the rest after it."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kgdist.cluster.group import Group
from kgdist.models.network import ConversationModel


def crowded(rows: float, table_rows: int) -> bool:
    """Whether a table is better reduced whole. Gathering brings each rank everyone's rows; a ring, the table twice."""
    return rows > 2 * table_rows


class Exchange:
    def __init__(self, model: ConversationModel, engine: Any, group: Group, overlap: bool) -> None:
        self._model, self._engine, self._group = model, engine, group
        self._early: tuple[Tensor, Any] | None = None
        engine.enable_backward_allreduce = False  # `finish` calls it, once the rows are coalesced
        if overlap and group.me.size > 1 and model.output_weight is not None:
            model.output_weight.register_post_accumulate_grad_hook(self._send_early)

    def _send_early(self, weight: Any) -> None:
        """The output layer's gradient is the first to be ready, and four fifths of the dense ones.

        Under a sampled softmax it has rows, but the same ones on every rank, so their values can be added as they lie.
        """
        if not self._engine.is_gradient_accumulation_boundary():
            return
        if weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
        values = weight.grad.values() if weight.grad.is_sparse else weight.grad
        self._early = weight, dist.all_reduce(values.div_(self._group.me.size), async_op=True)

    def finish(self, figures: Sequence[float]) -> list[float]:
        """Average the gradients, and sum the figures, over ranks."""
        if self._group.me.size == 1:
            return list(figures)
        early, self._early = self._early, None
        if early:
            early[0].requires_grad_(False)  # so DeepSpeed passes it over
        tables: list[Any] = [
            p for p in self._model.parameters() if p.requires_grad and p.grad is not None and p.grad.is_sparse
        ]
        for table in tables:
            table.grad = table.grad.coalesce()
        sums = self._group.sum(*figures, *(table.grad._nnz() for table in tables))
        whole = [table for table, rows in zip(tables, sums[len(figures) :]) if crowded(rows, len(table))]
        for table in whole:
            table.grad = table.grad.to_dense()
        self._engine.allreduce_gradients()
        for table in whole:
            table.grad = table.grad.to_sparse(1)
        if early:
            early[0].requires_grad_(True)
            early[1].wait()
        return sums[: len(figures)]
