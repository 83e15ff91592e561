"""Loss scaling, clipping, Adam and SGD, the same in every engine. Nothing here asks the host."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kgdist.cluster.group import Group
from kgdist.config import TrainConfig

State = dict[str, Tensor]  # Adam's, for one parameter
MOMENTS = ("mean", "square")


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


class Optimizer(torch.optim.Optimizer):
    """A parameter without a gradient is left alone, and a step whose gradient is not finite moves nothing.

    A graph may hold the addresses of all tensors here, so they are only ever changed in place.
    """

    def __init__(self, parameters: Mapping[str, Tensor], config: TrainConfig, loss_scale: LossScale) -> None:
        super().__init__(parameters.values(), {"lr": config.learning_rate, "betas": config.betas})
        self._config, self._parameters, self.loss_scale = config, parameters, loss_scale
        self._state: dict[str, State] = {}
        self.settings = self.param_groups[0]  # which DeepSpeed's schedulers change
        self.rate = torch.full_like(loss_scale.value, config.learning_rate)  # their "lr", on the device
        self.gradient_norm = torch.zeros_like(self.rate)  # before clipping; not finite if the step was skipped

    def take_part(self, zero: Any, group: Group) -> None:
        """Under ZeRO, move only this rank's part from now on. `zero` is DeepSpeed's wrapper of this optimizer."""

    def _allocate(self, names: Iterable[str]) -> None:
        for name in names if self._config.optimizer != "sgd" else ():
            if name not in self._state:
                moments = {key: torch.zeros_like(self._parameters[name]) for key in MOMENTS}
                self._state[name] = moments | {"step": torch.zeros_like(self.rate)}

    def _norm(self, gradients: list[Tensor], fused: bool) -> Tensor:
        if fused:
            return torch.stack(torch._foreach_norm(gradients)).norm()
        return torch.stack([part.flatten() @ part.flatten() for part in gradients]).sum().sqrt()

    @contextmanager
    def _stepping(self, gradients: Mapping[str, Tensor], fused: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives what to divide the gradients by, and 1 if the step is skipped. `fused` makes few large calls."""
        divisor, skipped = self._begin(gradients, self._norm(list(gradients.values()), fused))
        yield divisor, skipped
        self.loss_scale.update(skipped)

    def _begin(self, gradients: Mapping[str, Tensor], scaled_norm: Tensor) -> tuple[Tensor, Tensor]:
        norm = self.gradient_norm.copy_(scaled_norm / self.loss_scale.value)
        skipped, divisor = (~norm.isfinite()).float(), self.loss_scale.value
        if self._config.clip_norm:
            divisor = divisor * ((norm + 1e-6) / self._config.clip_norm).clamp(min=1)
        if self._config.optimizer != "sgd":
            torch._foreach_add_([self._state[name]["step"] for name in gradients], [1 - skipped] * len(gradients))
        return divisor, skipped

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {name: one.grad for name, one in self._parameters.items() if one.grad is not None}
        self._allocate(gradients)
        with self._stepping(gradients, self.rate.is_cuda) as (divisor, skipped):
            self._move(gradients, divisor, skipped)

    def _move(self, gradients: Mapping[str, Tensor], divisor: Tensor, skipped: Tensor) -> None:
        if self._config.optimizer == "sgd":
            for name, gradient in gradients.items():
                self._sgd(self._parameters[name], gradient, divisor, skipped)
            return
        states = [self._state[name] | {"weights": self._parameters[name]} for name in gradients]
        self._adam(list(gradients.values()), states, divisor, skipped)

    def _sgd(
        self, weights: Tensor, gradient: Tensor, divisor: Tensor, skipped: Tensor, rows: Tensor | None = None
    ) -> None:
        rate = self.rate * (1 - skipped)
        weights.mul_(1 - rate * self._config.weight_decay)
        change = (gradient / divisor).nan_to_num_() * -rate
        weights.add_(change) if rows is None else weights.index_add_(0, rows, change)

    def _adam(self, gradients: list[Tensor], states: list[State], divisor: Tensor | None, skipped: Tensor) -> None:
        """In place, on each state and its "weights". The steps are already counted."""
        weights, means, squares, steps = ([state[key] for state in states] for key in ("weights", *MOMENTS, "step"))
        config, (beta1, beta2) = self._config, self.settings["betas"]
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

    def own_slices(self) -> dict[str, tuple[Tensor, torch.Size]]:
        """The state that `tensors` leaves out: this rank's flat slices, and the shapes of the wholes."""
        return {}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, key = full_name.split("/")
            state = self._state.setdefault(name, {})
            state.setdefault(key, torch.empty_like(value, device=self.rate.device)).copy_(value)
