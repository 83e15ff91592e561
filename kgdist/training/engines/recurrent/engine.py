"""The engine of the GRU families, at ZeRO stage 0. It adds their gradients up itself, since tables have them by row."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.errors import KgdistError
from kgdist.kernels.forms import DTYPES
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.exchange import start_adding
from kgdist.training.engines.protocol import Engine
from kgdist.training.engines.recurrent.gradients import Gradients
from kgdist.training.engines.recurrent.lazy_adam import RowOptimizer
from kgdist.training.engines.recurrent.paths import PlainPath
from kgdist.training.engines.recurrent.self_check import choose_path


class _Passes(nn.Module):
    """The module that DeepSpeed sees. A graph holds forward and backward together, so its forward does both."""

    def __init__(self, model: RecurrentModel, path: PlainPath) -> None:
        super().__init__()
        self.model, self._path = model, path
        self._root = torch.zeros((), device=model.device, requires_grad=True)  # all that is left for its backward

    def forward(self, micro_batches: Sequence[Any]) -> tuple[Tensor, Gradients]:
        earlier: list[Tensor] = []  # the sums of the passes so far
        for number, micro_batch in enumerate(micro_batches, 1):
            gradients = self._path.compute(micro_batch)
            tensors = [gradients.loss, *gradients.tensors]
            if earlier:
                torch._foreach_add_(tensors, earlier)
            earlier = [tensor.clone() for tensor in tensors] if number < len(micro_batches) else []
        return gradients.loss + self._root, gradients


class RecurrentEngine(Engine):
    optimizer: RowOptimizer

    def __init__(
        self, model: RecurrentModel, sampler: BatchSampler, group: Group, deepspeed_file: DeepSpeedFile
    ) -> None:
        if deepspeed_file.zero_stage:
            raise KgdistError(
                f"{deepspeed_file.path}: zero_optimization.stage is {deepspeed_file.zero_stage}, but the GRU models "
                "run at ZeRO stage 0: they train their tables by row, and fit any card. "
                "Stages 1 to 3 are for model.backbone"
            )
        super().__init__(model, sampler, group, deepspeed_file)
        self.optimizer = RowOptimizer(model.trained_parameters(), sampler.config, self._loss_scale)
        self._path, self.path_note = choose_path(
            model, sampler, self.optimizer, DTYPES[self.precision], group, deepspeed_file
        )
        self.steps_in_flight = self._path.steps_in_flight
        self._start_deepspeed(_Passes(model, self._path), {"zero_optimization": {"stage": 0}})
        self._engine.enable_backward_allreduce = False  # the gradients are not in `.grad`

    def prepare(self, step: Step) -> Sequence[Any]:
        return self._path.prepare(step)

    def _step(self, micro_batches: Sequence[Any], flags: Tensor) -> Tensor:
        loss, gradients = self._engine(micro_batches)
        self._engine.backward(loss)
        figures = torch.cat([loss.detach().double()[None], flags])
        if self._group.me.size > 1:
            finish = start_adding(gradients.tensors, DTYPES[self._file.exchange_precision])
            dist.all_reduce(figures)
            finish()
        self.optimizer.pending = functools.partial(self._path.update, gradients)
        self._engine.step()
        return figures
