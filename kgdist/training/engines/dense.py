"""The engine of any network whose gradients are dense: forward, backward and step, at any ZeRO stage."""

import contextlib
from collections.abc import Callable, Sequence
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

BUCKET_ELEMENTS = 25_000_000  # DeepSpeed's 500 million would hold a small model's gradients whole, and save nothing


class _Loss(nn.Module):
    """Autocast is entered in here, since DeepSpeed turns off any from outside."""

    def __init__(self, passes: nn.Module, autocast: Callable[[], torch.autocast]) -> None:
        super().__init__()
        self.passes, self._autocast = passes, autocast

    def forward(self, batch: Any, global_tokens: int) -> Tensor:
        with self._autocast():
            return -self.passes(batch).sum() / global_tokens


class DenseEngine(Engine):
    optimizer_class: type[Optimizer] = PartOptimizer  # under ZeRO

    def __init__(
        self, model: Model, sampler: BatchSampler, group: Group, deepspeed_file: DeepSpeedFile, passes: Any = None
    ) -> None:
        """`passes` lays out and scores the steps' batches in the model's stead."""
        if 0 < sampler.config.softmax_samples < model.vocabulary:
            raise KgdistError("train.softmax_samples is for the GRU models; set it to 0 with model.backbone")
        super().__init__(model, sampler, group, deepspeed_file)
        self._passes, self._stage, self._has_stepped = passes or model, deepspeed_file.zero_stage, False
        self.path_note = f"the plain path, at ZeRO stage {self._stage}"
        kind = self.optimizer_class if self._stage else Optimizer
        self.optimizer = kind(model.trained_parameters(), sampler.config, self._loss_scale)
        settings = {
            "zero_optimization": self._usual_zero() | deepspeed_file.zero if self._stage else {"stage": 0},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam runs on the host too, and needs no compiler
            "gradient_accumulation_steps": sampler.config.accumulation,
            "communication_data_type": deepspeed_file.exchange_precision,
        }
        self._start_deepspeed(_Loss(self._passes, self._autocast), settings)
        self._engine.enable_backward_allreduce = self._stage > 0
        self.optimizer.take_part(self._engine.optimizer, group)

    def _usual_zero(self) -> dict[str, Any]:
        return {"reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS, "overlap_comm": True}

    def _autocast(self) -> torch.autocast:
        """At stage 3 its cache would come to hold the whole model."""
        return torch.autocast(
            self._group.device.type, DTYPES[self.precision], self.precision != "fp32", self._stage < 3
        )

    def prepare(self, step: Step) -> list[tuple[Any, int]]:
        batches = [self._passes.lay_out(examples, step.grounded) for examples in step.micro_batches()]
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
