"""What the trainer asks of an engine, and the part of DeepSpeed that all of them share."""

import contextlib
import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.cluster.device import choose_precision
from kgdist.cluster.group import Group
from kgdist.cluster.identity import deepspeed_variables
from kgdist.errors import KgdistError
from kgdist.models.protocol import Model
from kgdist.models.storage import Lazy, lazy
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.optimizer import LossScale, Optimizer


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


@contextlib.contextmanager
def started_deepspeed(group: Group) -> Iterator[Any]:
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
        yield deepspeed


def _initialise(module: nn.Module, optimizer: Optimizer, settings: dict[str, Any], group: Group) -> Any:
    with started_deepspeed(group) as deepspeed:
        return deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]


class Engine(ABC):
    """The model must have its first weights, and no others yet."""

    optimizer: Optimizer
    path_note: str  # how it takes its steps, for the user
    steps_in_flight = 0  # how many may be begun before the one before them is read

    def __init__(self, model: Model, sampler: BatchSampler, group: Group, deepspeed_file: DeepSpeedFile) -> None:
        self.model, self._group, self._file = model.to(group.device), group, deepspeed_file
        self._config, self._seed = sampler.config, sampler.seed
        self.precision = choose_precision(self._config.precision, group.device, model.width, model.fits_fp16)
        home = torch.device("cpu") if "offload_optimizer" in deepspeed_file.offloaded else group.device
        self._loss_scale = LossScale(self.precision == "fp16", home)
        self._loss_scale.load(deepspeed_file.loss_scaling)

    def _start_deepspeed(self, module: nn.Module, own: dict[str, Any]) -> None:
        settings = self._file.for_deepspeed(self._config) | {
            "train_micro_batch_size_per_gpu": math.ceil(self._config.batch_size / self._group.me.size),
            "gradient_clipping": 0.0,  # the optimizer clips; DeepSpeed's default is 1.0, not off
            "timers": {"throughput": {"enabled": False}},  # it waits for the device twice a step
        }
        try:
            self._engine = _initialise(module, self.optimizer, settings | own, self._group)
        except (ValueError, TypeError, AssertionError) as error:
            if not (self._file.passed_on or self._file.zero_stage):
                raise
            raise KgdistError(f"DeepSpeed refuses {self._file.path}: {error}") from error

    @abstractmethod
    def prepare(self, step: Step) -> Sequence[Any]:
        """This rank's micro-batches, as `train_on` takes them. It runs in the thread that reads ahead."""

    @abstractmethod
    def _step(self, micro_batches: Sequence[Any], flags: Tensor) -> Tensor:
        """Returns the loss and the flags, summed over ranks."""

    @contextlib.contextmanager
    def gathering(self, other: Model | None = None) -> Iterator[Lazy]:
        """All ranks enter together. In here each may call the model, or `other`, and has its whole weights."""
        yield lazy((other or self.model).weights())

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """A model that is loaded in here is shared out over the ranks as this engine's is."""
        return contextlib.nullcontext()

    def own_slices(self) -> dict[str, tuple[Tensor, torch.Size]]:
        """Of the weights that no rank has whole: this rank's flat slice, and the shape of the whole."""
        return {}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_weights(weights)

    def _set_learning_rate(self, step: int, rate: float) -> float:
        if self._engine.lr_scheduler:
            self._engine.lr_scheduler.step(step - 1)
            rate = self.optimizer.settings["lr"]
        self.optimizer.settings["lr"] = rate
        self.optimizer.rate.fill_(rate)
        return rate

    def _seed_dropout(self, step: int) -> None:
        """Seeded afresh each step, the generator has no state that a checkpoint would have to hold."""
        device, seeds = self._group.device, np.random.SeedSequence([self._seed, step, self._group.me.rank])
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds.generate_state(1)[0]))

    def train_on(
        self, number: int, rate: float, micro_batches: Sequence[Any], flags: Sequence[float]
    ) -> PendingOutcome:
        """Start a step. A DeepSpeed scheduler wins over `rate`.

        `flags` are summed along with the loss, so that ranks agree on them.
        """
        rate, device = self._set_learning_rate(number, rate), self._group.device
        self._seed_dropout(number)
        on_host = torch.tensor(flags, dtype=torch.float64, pin_memory=device.type == "cuda")
        figures = self._step(micro_batches, on_host.to(device, non_blocking=True))
        return PendingOutcome(torch.cat([self.optimizer.gradient_norm.to(figures)[None], figures]), rate)
