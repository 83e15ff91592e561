"""The optimizer of a model whose tables have gradients by row."""

from collections.abc import Callable

import torch
from torch import Tensor

from kgdist.training.engines.optimizer import Optimizer, State
from kgdist.training.engines.recurrent.gradients import Gradients

_CPU_ELEMENTS_AT_ONCE = 1 << 18  # so many stay in cache through all of Adam's passes


class RowOptimizer(Optimizer):
    """Lazy Adam reads and moves only those rows of a table that have a gradient."""

    pending: Callable[[], None]  # what DeepSpeed's next step runs: `apply`, or a graph of it

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.pending()
        del self.pending

    def allocate(self, gradients: Gradients) -> None:
        """Make Adam's state for the parameters in use, which must happen outside a capture."""
        self._allocate(gradients.by_name)
        for name, gradient in gradients.by_name.items() if self._config.optimizer == "lazy_adam" else ():
            if gradient.rows is not None and "moved_at" not in (state := self._state[name]):
                state["moved_at"] = state["step"].repeat(len(self._parameters[name]))

    @torch.no_grad()
    def apply(self, gradients: Gradients, fused: bool) -> None:
        """The gradients are used up."""
        self.allocate(gradients)
        whole = {name: gradient.values for name, gradient in gradients.by_name.items()}
        with self._stepping(whole, fused) as (divisor, skipped):
            for name, gradient in gradients.by_name.items():
                if gradient.rows is None:
                    continue
                table, values = self._parameters[name], whole.pop(name)
                if self._config.optimizer == "lazy_adam":
                    count = len(values) if fused else max(1, _CPU_ELEMENTS_AT_ONCE // values.shape[1])
                    for rows, part in zip(gradient.rows.split(count), values.split(count)):
                        self._move_rows(table, self._state[name], rows, part, divisor, skipped)
                elif self._config.optimizer == "sgd":
                    self._sgd(table, values, divisor, skipped, gradient.rows)
                else:
                    whole[name] = torch.zeros_like(table).index_add_(0, gradient.rows, values)
            self._move(whole, divisor, skipped)

    def _move_rows(
        self, table: Tensor, state: State, rows: Tensor, gradient: Tensor, divisor: Tensor, skipped: Tensor
    ) -> None:
        # Rows of zeros do not count, or the result would depend on filler and on how the table was reduced. To keep
        # the shape, each is replaced by a row that does count, which is then written several times, all alike.
        counts, entries = gradient.abs().amax(1) > 0, torch.arange(len(rows), device=rows.device)
        entries = torch.where(counts, entries, (entries * counts).amax())
        moving = counts.float().amax() * (1 - skipped)
        rows, gradient = rows[entries], (gradient.index_select(0, entries) / divisor).nan_to_num_()

        wholes, (beta1, beta2) = (table, state["mean"], state["square"]), self.settings["betas"]
        weights, mean, square = parts = [tensor.index_select(0, rows) for tensor in wholes]
        # Dense Adam would have aged a row's moments while it was idle, and would spread this gradient over
        # the idle steps to come. Without both, rare words learn several times more slowly.
        moved_at = state["moved_at"][rows]
        idle = ((state["step"] - 1 - moved_at) * moving)[:, None]
        state["moved_at"].index_copy_(0, rows, torch.where(moving > 0, state["step"], moved_at))
        mean.lerp_(gradient, 1 - beta1**idle)
        square.mul_(beta2**idle)
        self._adam([gradient], [state | {"weights": weights, "mean": mean, "square": square}], None, 1 - moving)
        for tensor, part in zip(wholes, parts):
            tensor.index_copy_(0, rows, part)
