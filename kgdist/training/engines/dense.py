"""The engine of any network whose gradients are dense: forward, backward and step, at ZeRO stage 0, 1 or 2."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.errors import KgdistError
from kgdist.kernels.forms import DTYPES
from kgdist.models.batch import to_device
from kgdist.models.protocol import Model
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.exchange import adding_during_backward
from kgdist.training.engines.optimizer import Optimizer
from kgdist.training.engines.protocol import Engine
from kgdist.training.engines.zero import PartOptimizer

_BUCKET_ELEMENTS = 25_000_000  # DeepSpeed's 500 million would hold a small model's gradients whole, and save nothing
_ZERO = {"reduce_bucket_size": _BUCKET_ELEMENTS, "allgather_bucket_size": _BUCKET_ELEMENTS, "overlap_comm": True}


class _Loss(nn.Module):
    """Autocast is entered in here, since DeepSpeed turns off any from outside."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._dtype = model, dtype

    def forward(self, batch: Any, global_tokens: int) -> Tensor:
        with torch.autocast(self.model.device.type, self._dtype, self._dtype != torch.float32):
            return -self.model(batch).sum() / global_tokens


class DenseEngine(Engine):
    def __init__(self, model: Model, sampler: BatchSampler, group: Group, deepspeed_file: DeepSpeedFile) -> None:
        if 0 < sampler.config.softmax_samples < model.vocabulary:
            raise KgdistError("train.softmax_samples is for the GRU models; set it to 0 with model.backbone")
        super().__init__(model, sampler, group, deepspeed_file)
        self._stage, self._has_stepped = deepspeed_file.zero_stage, False
        self.path_note = f"the plain path, at ZeRO stage {self._stage}"
        kind = PartOptimizer if self._stage else Optimizer
        self.optimizer = kind(model.trained_parameters(), sampler.config, self._loss_scale)
        settings = {
            "zero_optimization": _ZERO | deepspeed_file.zero if self._stage else {"stage": 0},
            "zero_allow_untested_optimizer": True,
            "gradient_accumulation_steps": sampler.config.accumulation,
            "communication_data_type": deepspeed_file.exchange_precision,
        }
        self._start_deepspeed(_Loss(model, DTYPES[self.precision]), settings)
        self._engine.enable_backward_allreduce = self._stage > 0
        if isinstance(self.optimizer, PartOptimizer):
            self.optimizer.take_part(self._engine.optimizer, group)

    def prepare(self, step: Step) -> list[tuple[Any, int]]:
        batches = [self.model.lay_out(examples, step.grounded) for examples in step.micro_batches()]
        return [(to_device(batch, self._group.device), step.tokens) for batch in batches]

    def _reducing(self) -> contextlib.AbstractContextManager[None]:
        if self._stage or self._group.me.size == 1 or not self._engine.is_gradient_accumulation_boundary():
            return contextlib.nullcontext()
        return adding_during_backward(self.optimizer.settings["params"], DTYPES[self._file.exchange_precision])

    def _step(self, micro_batches: Sequence[tuple[Any, int]], flags: Tensor) -> Tensor:
        if self._stage and not self._has_stepped:  # a checkpoint or a warm start may have replaced the weights
            self._engine.optimizer.refresh_fp32_params()
        self._has_stepped, figures = True, torch.cat([flags.new_zeros(1), flags])
        # ZeRO averages over ranks, and each loss is already its micro-batch's part of the mean.
        scale = self._loss_scale.value * (self._group.me.size if self._stage else 1)
        for micro_batch in micro_batches:
            loss = self._engine(*micro_batch)
            with self._reducing():
                self._engine.backward(loss * scale, scale_wrt_gas=False)
            self._engine.step()
            figures[0] += loss.detach()
        dist.all_reduce(figures)
        return figures
