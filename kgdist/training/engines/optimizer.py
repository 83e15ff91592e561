"""Loss scaling, clipping and Adam, for a model whose tables have gradients by row. Nothing here asks the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kgdist.config import TrainConfig
from kgdist.training.engines.recurrent.gradients import Gradient, Gradients

_CPU_ELEMENTS_AT_ONCE = 1 << 18  # so many stay in cache through all of Adam's passes


class LossScale:
    """fp16's dynamic loss scale. Its stored state is that of torch's `GradScaler`. In other precisions it stays 1."""

    def __init__(self, dynamic: bool, device: torch.device) -> None:
        self._dynamic, self._growth_interval = dynamic, 2000
        self.value = torch.tensor(2.0**16 if dynamic else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        if self._dynamic:
            torch._amp_update_scale_(self.value, self._good_steps, overflowed, 2.0, 0.5, self._growth_interval)

    def state(self) -> dict[str, Any]:
        counts = {"growth_interval": self._growth_interval, "_growth_tracker": int(self._good_steps)}
        return {"scale": float(self.value)} | counts if self._dynamic else {}

    def load(self, state: Mapping[str, Any]) -> None:
        if state and self._dynamic:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state.get("_growth_tracker", 0))
            self._growth_interval = state["growth_interval"]


class RowOptimizer:
    """Lazy Adam reads and moves only those rows of a table that have a gradient.

    A parameter without a gradient is left alone, and a step whose gradient is not finite moves nothing. A graph holds
    the addresses of all tensors here, so they are only ever changed in place.
    """

    def __init__(self, parameters: Mapping[str, Tensor], config: TrainConfig, loss_scale: LossScale) -> None:
        self._config, self._parameters = config, parameters
        self._state: dict[str, dict[str, Tensor]] = {}
        self.loss_scale, self.betas = loss_scale, config.betas
        self.rate = torch.full_like(loss_scale.value, config.learning_rate)
        self.gradient_norm = torch.zeros_like(self.rate)  # before clipping; not finite if the step was skipped

    def _is_lazy(self, gradient: Gradient) -> bool:
        return gradient.rows is not None and self._config.optimizer == "lazy_adam"

    def allocate(self, gradients: Gradients) -> None:
        """Make Adam's state for the parameters in use, which must happen outside a capture."""
        for name, gradient in gradients.by_name.items() if self._config.optimizer != "sgd" else ():
            parameter, state = self._parameters[name], self._state.setdefault(name, {})
            if not state:
                state |= {key: torch.zeros_like(parameter) for key in ("mean", "square")}
                state["step"] = parameter.new_zeros(())
            if self._is_lazy(gradient) and "moved_at" not in state:
                state["moved_at"] = state["step"].repeat(len(parameter))

    def _norm(self, gradients: Gradients, in_one_piece: bool) -> Tensor:
        if in_one_piece:
            return torch.stack(torch._foreach_norm(gradients.tensors)).norm()
        return torch.stack([part.flatten() @ part.flatten() for part in gradients.tensors]).sum().sqrt()

    @torch.no_grad()
    def apply(self, gradients: Gradients, in_one_piece: bool) -> None:
        """`in_one_piece` makes few large calls, which suits a GPU. The gradients are used up."""
        norm = self.gradient_norm.copy_(self._norm(gradients, in_one_piece) / self.loss_scale.value)
        skipped, divisor = (~norm.isfinite()).float(), self.loss_scale.value
        if self._config.clip_norm:
            divisor = divisor * ((norm + 1e-6) / self._config.clip_norm).clamp(min=1)
        if self._config.optimizer == "sgd":
            self._sgd(gradients, divisor, skipped)
        else:
            self._adam(gradients, divisor, skipped, in_one_piece)
        self.loss_scale.update(skipped)

    def _sgd(self, gradients: Gradients, divisor: Tensor, skipped: Tensor) -> None:
        rate = self.rate * (1 - skipped)
        for name, gradient in gradients.by_name.items():
            parameter = self._parameters[name].mul_(1 - rate * self._config.weight_decay)
            change = (gradient.values / divisor).nan_to_num_() * -rate
            parameter.add_(change) if gradient.rows is None else parameter.index_add_(0, gradient.rows, change)

    def _adam(self, gradients: Gradients, divisor: Tensor, skipped: Tensor, in_one_piece: bool) -> None:
        steps = [self._state[name]["step"] for name in gradients.by_name]
        torch._foreach_add_(steps, [1 - skipped] * len(steps))
        whole = []
        for name, gradient in gradients.by_name.items():
            parameter, state, values = self._parameters[name], self._state[name], gradient.values
            if gradient.rows is not None and self._is_lazy(gradient):
                count = len(values) if in_one_piece else max(1, _CPU_ELEMENTS_AT_ONCE // values.shape[1])
                for rows, part in zip(gradient.rows.split(count), values.split(count)):
                    self._move_rows(parameter, state, rows, part, divisor, skipped)
                continue
            if gradient.rows is not None:
                values = torch.zeros_like(parameter).index_add_(0, gradient.rows, values)
            whole.append((parameter, values, state["mean"], state["square"], state["step"]))
        self._move(whole, divisor, skipped)

    def _move_rows(
        self, table: Tensor, state: dict[str, Tensor], rows: Tensor, gradient: Tensor, divisor: Tensor, skipped: Tensor
    ) -> None:
        # Rows of zeros do not count, or the result would depend on filler and on how the table was reduced. To keep
        # the shape, each is replaced by a row that does count, which is then written several times, all alike.
        counts, entries = gradient.abs().amax(1) > 0, torch.arange(len(rows), device=rows.device)
        entries = torch.where(counts, entries, (entries * counts).amax())
        moving = counts.float().amax() * (1 - skipped)
        rows, gradient = rows[entries], (gradient.index_select(0, entries) / divisor).nan_to_num_()

        wholes, (beta1, beta2) = (table, state["mean"], state["square"]), self.betas
        weights, mean, square = parts = [tensor.index_select(0, rows) for tensor in wholes]
        # Dense Adam would have aged a row's moments while it was idle, and would spread this gradient over
        # the idle steps to come. Without both, rare words learn several times more slowly.
        moved_at = state["moved_at"][rows]
        idle = ((state["step"] - 1 - moved_at) * moving)[:, None]
        state["moved_at"].index_copy_(0, rows, torch.where(moving > 0, state["step"], moved_at))
        mean.lerp_(gradient, 1 - beta1**idle)
        square.mul_(beta2**idle)
        self._move([(weights, gradient, mean, square, state["step"])], None, 1 - moving)
        for tensor, part in zip(wholes, parts):
            tensor.index_copy_(0, rows, part)

    def _move(self, work: Sequence[tuple[Tensor, ...]], divisor: Tensor | None, skipped: Tensor) -> None:
        """Adam on each (weights, gradient, mean, square, step), in place. The steps are already counted."""
        weights, gradients, means, squares, steps = ([entry[place] for entry in work] for place in range(5))
        config, (beta1, beta2) = self._config, self.betas
        (torch._fused_adamw_ if config.weight_decay else torch._fused_adam_)(
            weights, gradients, means, squares, [], steps,
            lr=self.rate, beta1=beta1, beta2=beta2, weight_decay=config.weight_decay, eps=config.epsilon,
            amsgrad=False, maximize=False, grad_scale=divisor, found_inf=skipped,
        )  # fmt: skip

    @property
    def nbytes(self) -> int:
        """What it holds on this rank, beside the model."""
        return sum(value.nbytes for state in self._state.values() for value in state.values())

    def tensors(self) -> dict[str, Tensor]:
        """Its state by parameter, for a checkpoint. All ranks call this together, and rank 0's result counts."""
        return {f"{name}/{key}": value for name, state in self._state.items() for key, value in state.items()}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, key = full_name.split("/")
            state = self._state.setdefault(name, {})
            state.setdefault(key, torch.empty_like(value, device=self.rate.device)).copy_(value)
