"""Clipping and Adam for a model whose tables have gradients by row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from kgdist.config import TrainConfig

_ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 30}  # a CPU keeps so many in cache through all of Adam's passes


def _values(gradient: Tensor) -> Tensor:
    return gradient.values() if gradient.is_sparse else gradient


def _idle_steps(state: dict[str, Tensor], rows: Tensor) -> Tensor:
    """How many of their table's steps the rows have sat out. They are noted as moving in this one."""
    if "moved_at" not in state:
        state["moved_at"] = state["step"].repeat(len(state["mean"]))
    idle = state["step"] - state["moved_at"][rows]
    state["moved_at"][rows] = state["step"] + 1
    return idle


class RowOptimizer(torch.optim.Optimizer):
    """Lazy Adam reads and moves only those rows of a table that have a gradient.

    A parameter without a gradient is left alone. Clipping happens here because DeepSpeed's own
    leaves sparse gradients unscaled.
    """

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        super().__init__(model.parameters(), {"lr": config.learning_rate, "betas": config.betas})
        self._config = config
        self._named = dict(model.named_parameters())
        self.gradient_norm = math.nan  # before clipping; not finite if the step was skipped

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        config, rate = self._config, self.param_groups[0]["lr"]
        gradients = {
            parameter: parameter.grad.coalesce() if parameter.grad.is_sparse else parameter.grad
            for parameter in self._named.values()
            if parameter.grad is not None
        }
        values = [_values(gradient) for gradient in gradients.values()]
        self.gradient_norm = math.sqrt(torch.stack([part.flatten() @ part.flatten() for part in values]).sum())
        if not math.isfinite(self.gradient_norm):
            return
        if 0 < config.clip_norm < self.gradient_norm:
            torch._foreach_mul_(values, config.clip_norm / (self.gradient_norm + 1e-6))
        if config.optimizer == "sgd":
            for parameter, gradient in gradients.items():
                parameter.mul_(1 - rate * config.weight_decay).add_(gradient, alpha=-rate)
        else:
            self._adam(gradients, rate)

    def _adam(self, gradients: Mapping[nn.Parameter, Tensor], rate: float) -> None:
        whole = []
        for parameter, gradient in gradients.items():
            state = self.state[parameter]
            if not state:
                state.update(
                    step=parameter.new_zeros(()), mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter)
                )
            if gradient.is_sparse and self._config.optimizer == "lazy_adam":
                count = max(1, _ELEMENTS_AT_ONCE[parameter.device.type] // parameter.shape[1])
                for rows, values in zip(gradient.indices()[0].split(count), gradient.values().split(count)):
                    self._move_rows(parameter, rows, values, rate)
                state["step"] += 1
            else:
                whole.append((parameter, gradient.to_dense(), state["mean"], state["square"], state["step"]))
        self._move(whole, rate)

    def _move_rows(self, table: nn.Parameter, rows: Tensor, gradient: Tensor, rate: float) -> None:
        state, (beta1, beta2) = self.state[table], self.param_groups[0]["betas"]
        # Rows of zeros do not count, or the result would depend on how the table was reduced.
        touched = gradient.abs().amax(1).nonzero()[:, 0]
        if len(touched) < len(rows):
            rows, gradient = rows[touched], gradient.index_select(0, touched)
        wholes = table, state["mean"], state["square"]
        weights, mean, square = parts = [tensor.index_select(0, rows) for tensor in wholes]
        # Dense Adam would have aged a row's moments while it was idle, and would spread this gradient over
        # the idle steps to come. Without both, rare words learn several times more slowly.
        idle = _idle_steps(state, rows)[:, None]
        mean.lerp_(gradient, 1 - beta1**idle)
        square.mul_(beta2**idle)
        self._move([(weights, gradient, mean, square, state["step"].clone())], rate)
        for tensor, part in zip(wholes, parts):
            tensor.index_copy_(0, rows, part)

    def _move(self, work: Sequence[tuple[Tensor, ...]], rate: float) -> None:
        """Adam on each (weights, gradient, mean, square, step), in place."""
        weights, gradients, means, squares, steps = ([entry[place] for entry in work] for place in range(5))
        beta1, beta2 = self.param_groups[0]["betas"]
        adam(
            weights, gradients, means, squares, [], steps,
            fused=True, amsgrad=False, maximize=False, lr=rate, beta1=beta1, beta2=beta2, eps=self._config.epsilon,
            weight_decay=self._config.weight_decay, decoupled_weight_decay=True,
        )  # fmt: skip

    def tensors(self) -> dict[str, Tensor]:
        state: Any = self.state
        return {
            f"{name}/{key}": value for name, parameter in self._named.items() for key, value in state[parameter].items()
        }

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, key = full_name.split("/")
            self.state[self._named[name]][key] = value.to(self._named[name].device, copy=True)
