"""A backbone at ZeRO stage 3: each rank has one slice of every weight, of its gradient and of its optimizer state."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.cluster.identity import deepspeed_variables
from kgdist.models.protocol import Model
from kgdist.models.sharding import BackboneModel, whole_shape
from kgdist.models.storage import Lazy, lazy, outline
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.dense import BUCKET_ELEMENTS, DenseEngine
from kgdist.training.engines.slices import Slices, is_cut, own_range
from kgdist.training.engines.zero import SliceOptimizer


@contextlib.contextmanager
def _forgetful_linear() -> Iterator[None]:
    """torch's own would keep a view of each gathered weight for the backward pass, and so the whole model."""
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    usual, nn.functional.linear = nn.functional.linear, zero3_linear_wrap
    try:
        yield
    finally:
        nn.functional.linear = usual


class ShardedEngine(DenseEngine):
    optimizer: SliceOptimizer
    optimizer_class = SliceOptimizer

    def __init__(
        self, model: BackboneModel, sampler: BatchSampler, group: Group, deepspeed_file: DeepSpeedFile, slices: Slices
    ) -> None:
        slices.cut(model.parameters())  # any adapters
        super().__init__(model, sampler, group, deepspeed_file, model.in_fixed_order())
        self._slices = slices
        self.path_note += "".join(f", with {key}" for key in deepspeed_file.offloaded)

    def _usual_zero(self) -> dict[str, Any]:
        """DeepSpeed would gather a thousand million weights ahead, keep as many, and copy as many gradients."""
        sizes = [whole_shape(weight).numel() for weight in self.model.parameters()]
        few = min(BUCKET_ELEMENTS, sum(sizes) // 20)
        keys = (
            "reduce_bucket_size",
            "sub_group_size",
            "stage3_prefetch_bucket_size",
            "stage3_model_persistence_threshold",
        )
        limits = {"stage3_max_live_parameters": max(sizes) + few, "stage3_max_reuse_distance": 0}
        return super()._usual_zero() | dict.fromkeys(keys, few) | limits

    def _step(self, micro_batches: Sequence[tuple[Any, int]], flags: Tensor) -> Tensor:
        with _forgetful_linear(), deepspeed_variables(self._group.me, self._group.device.index):
            figures = super()._step(micro_batches, flags)
        self.optimizer.end_step()
        return figures

    def _leave_steps(self) -> None:
        """DeepSpeed frees what it has gathered, and no longer fetches ahead in the order of a step."""
        self._engine.optimizer.empty_partition_cache()
        if not (coordinator := self._engine.optimizer._get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()

    @contextlib.contextmanager
    def gathering(self, other: Model | None = None) -> Iterator[Lazy]:
        self._leave_steps()
        weights = (model := other or self.model).weights()
        outlines = {name: outline(whole_shape(one), one.dtype) for name, one in weights.items()}
        is_whole = not any(map(is_cut, weights.values()))
        with contextlib.nullcontext(torch.detach) if is_whole else self._slices.gathering(model) as whole:
            yield Lazy(outlines, lambda name: whole(weights[name]))

    def loading(self) -> contextlib.AbstractContextManager[None]:
        return self._slices.loading()

    def own_slices(self) -> dict[str, tuple[Tensor, torch.Size]]:
        cut: dict[str, Any] = {name: one for name, one in self.model.weights().items() if is_cut(one)}
        counts = {name: len(range(*own_range(one, self._group.me.rank))) for name, one in cut.items()}
        return {name: (one.ds_tensor[: counts[name]], one.ds_shape) for name, one in cut.items()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._leave_steps()
        own: dict[str, Any] = self.model.weights()
        for name in weights:
            if is_cut(own[name]):
                start, end = own_range(own[name], self._group.me.rank)
                own[name].ds_tensor[: end - start] = lazy(weights).flat(name, start, end)
            else:
                own[name].copy_(weights[name])
