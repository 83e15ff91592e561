"""The DeepSpeed engine, and one optimizer step on it."""

import contextlib
import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.cluster.device import choose_precision
from kgdist.cluster.group import Group
from kgdist.cluster.identity import deepspeed_variables
from kgdist.errors import KgdistError
from kgdist.kernels.forms import DTYPES
from kgdist.models.protocol import Model
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.optimizer import LossScale, RowOptimizer
from kgdist.training.engines.recurrent.exchange import add_over_ranks
from kgdist.training.engines.recurrent.gradients import Gradients
from kgdist.training.engines.recurrent.paths import StepPath
from kgdist.training.engines.recurrent.self_check import choose_path


@dataclass(frozen=True)
class Outcome:
    loss: float  # the mean over all target tokens of the global batch
    gradient_norm: float
    learning_rate: float
    flags: list[float]  # summed over ranks

    @property
    def applied(self) -> bool:
        return math.isfinite(self.gradient_norm)


class PendingOutcome:
    """A step's figures, on their way from the device. Only `read` waits for it."""

    def __init__(self, figures: Tensor, rate: float) -> None:
        self._figures, self._rate = figures.to("cpu", non_blocking=True), rate
        self._arrived = torch.cuda.current_stream().record_event() if figures.is_cuda else None

    def read(self) -> Outcome:
        if self._arrived:
            self._arrived.synchronize()
        norm, loss, *flags = self._figures.tolist()
        return Outcome(loss, norm, self._rate, flags)


class _Passes(nn.Module):
    """The module that DeepSpeed sees. A graph holds forward and backward together, so its forward does both."""

    def __init__(self, model: Model, path: StepPath) -> None:
        super().__init__()
        self.model, self._path = model, path
        self.gradients: Gradients | None = None
        self._root = torch.zeros((), device=model.device, requires_grad=True)  # all that is left for its backward

    def forward(self, shares: Sequence[Any]) -> Tensor:
        earlier: list[Tensor] = []  # the sums of the passes so far
        for number, share in enumerate(shares, 1):
            self.gradients = self._path.compute(share)
            tensors = [self.gradients.loss, *self.gradients.tensors]
            if earlier:
                torch._foreach_add_(tensors, earlier)
            earlier = [tensor.clone() for tensor in tensors] if number < len(shares) else []
        return tensors[0] + self._root


class _Update(torch.optim.Optimizer):
    """The optimizer that DeepSpeed steps, and whose settings its schedulers change."""

    def __init__(self, model: Model, settings: dict[str, Any], update: Callable[[], None]) -> None:
        super().__init__(model.trained_parameters().values(), settings)
        self._update = update

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._update()


def _initialise(module: nn.Module, optimizer: _Update, settings: dict[str, Any], group: Group) -> Any:
    # DeepSpeed's logger keeps the stream that it finds on import, and standard output is for results.
    with contextlib.redirect_stdout(sys.stderr), deepspeed_variables(group.me, group.device.index):
        logging.disable(logging.WARNING)
        try:
            import deepspeed
        finally:
            logging.disable(logging.NOTSET)
        # On a CPU it would otherwise compile, for 40 s, a shared-memory op that only inference uses.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        # It would clone the world: a second communicator, with a timeout of its own. Two in flight can deadlock NCCL.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
        return deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]


class Engine(ABC):
    """The sampler's model must have its first weights, and no others yet."""

    optimizer: RowOptimizer
    path: StepPath
    path_note: str

    def __init__(self, sampler: BatchSampler, group: Group, users: DeepSpeedFile) -> None:
        self.model, self._sampler, self._group, self._users = sampler.model.to(group.device), sampler, group, users
        self.precision = choose_precision(
            sampler.config.precision, group.device, self.model.width, self.model.fits_fp16
        )
        self._loss_scale = LossScale(self.precision == "fp16", group.device)
        self._loss_scale.load(users.loss_scaling)

    def _start_deepspeed(self, module: nn.Module, own: dict[str, Any]) -> None:
        config, users = self._sampler.config, self._users
        update = _Update(self.model, {"lr": config.learning_rate, "betas": config.betas}, self._update)
        self._settings = update.param_groups[0]
        settings = users.for_deepspeed(config) | {
            "train_micro_batch_size_per_gpu": math.ceil(config.batch_size / self._group.me.size),
            "gradient_clipping": 0.0,  # the optimizer clips; DeepSpeed's default is 1.0, not off
            "timers": {"throughput": {"enabled": False}},  # it waits for the device twice a step
        }
        try:
            self._engine = _initialise(module, update, settings | own, self._group)
        except (ValueError, TypeError, AssertionError) as error:
            if not (users.passed_on or users.zero_stage):
                raise
            raise KgdistError(f"DeepSpeed refuses {users.path}: {error}") from error

    @abstractmethod
    def _update(self) -> None:
        """Move the weights. DeepSpeed calls it within its step."""

    @abstractmethod
    def _step(self, shares: Sequence[Any], flags: Tensor) -> Tensor:
        """Train on this rank's shares. Returns the loss and the flags, summed over ranks."""

    def _set_learning_rate(self, step: int, rate: float) -> float:
        if self._engine.lr_scheduler:
            self._engine.lr_scheduler.step(step - 1)
        else:
            self._settings["lr"] = rate
        self.optimizer.rate.fill_(self._settings["lr"])
        self.optimizer.betas = self._settings["betas"]
        return self._settings["lr"]

    def _seed_dropout(self, step: int) -> None:
        """Seeded afresh each step, the generator has no state that a checkpoint would have to hold."""
        device, seeds = self._group.device, np.random.SeedSequence([self._sampler.seed, step, self._group.me.rank])
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds.generate_state(1)[0]))

    def train_on(self, number: int, rate: float, shares: Sequence[Any], flags: Sequence[float] = ()) -> PendingOutcome:
        """Start a step on what the path has prepared. A DeepSpeed scheduler wins over `rate`.

        `flags` are summed along with the loss, so that ranks agree on them.
        """
        rate, device = self._set_learning_rate(number, rate), self._group.device
        self._seed_dropout(number)
        on_host = torch.tensor(flags, dtype=torch.float64, pin_memory=device.type == "cuda")
        figures = self._step(shares, on_host.to(device, non_blocking=True))
        return PendingOutcome(torch.cat([self.optimizer.gradient_norm.double()[None], figures]), rate)


class ReplicatedEngine(Engine):
    """ZeRO stage 0: each rank has the whole optimizer."""

    def __init__(self, sampler: BatchSampler, group: Group, users: DeepSpeedFile) -> None:
        super().__init__(sampler, group, users)
        self.optimizer = RowOptimizer(self.model.trained_parameters(), sampler.config, self._loss_scale)
        self.path, self.path_note = choose_path(sampler, self.optimizer, DTYPES[self.precision], group, users)
        self._passes = _Passes(self.model, self.path)
        self._start_deepspeed(self._passes, {"zero_optimization": {"stage": 0}})
        self._engine.enable_backward_allreduce = False  # the gradients are not in `.grad`

    def _update(self) -> None:
        assert self._passes.gradients
        self.path.update(self._passes.gradients)
        self._passes.gradients = None

    def _step(self, shares: Sequence[Any], flags: Tensor) -> Tensor:
        loss = self._engine(shares)
        self._engine.backward(loss)
        figures = torch.cat([loss.detach().double()[None], flags])
        if self._group.me.size > 1:
            assert self._passes.gradients
            add_over_ranks(self._passes.gradients.tensors, figures, DTYPES[self._users.exchange_precision])
        self._engine.step()
        return figures
