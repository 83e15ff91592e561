"""ZeRO stages 1 and 2. DeepSpeed lays all weights end to end, and gives each rank one part of them to optimise.

kgdist's optimizer moves that part, so clipping, loss scaling and Adam are the same at every stage. A checkpoint has the
optimizer's state by parameter, as at stage 0, so a run continues at any stage and on any number of ranks.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.config import TrainConfig
from kgdist.errors import KgdistError
from kgdist.kernels.forms import DTYPES
from kgdist.models.protocol import Model
from kgdist.training.batches.sampler import BatchSampler, MicroBatch
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.optimizer import LossScale, RowOptimizer
from kgdist.training.engines.protocol import Engine
from kgdist.training.engines.recurrent.gradients import Gradient, Gradients, share_loss
from kgdist.training.engines.recurrent.paths import PlainPath

_PART, _MOMENTS = "part", ("mean", "square")
_BUCKET_ELEMENTS = 25_000_000  # DeepSpeed's 500 million would hold a small model's gradients whole, and save nothing


class PartOptimizer(RowOptimizer):
    def __init__(
        self, model: Model, flat: Tensor, part: Tensor, group: Group, config: TrainConfig, loss_scale: LossScale
    ) -> None:
        """The model's parameters are views of `flat`, and `part` is a copy of this rank's share of it."""
        super().__init__({_PART: part}, config, loss_scale)
        self._group, self._part = group, part
        self._places = {
            name: ((parameter.data_ptr() - flat.data_ptr()) // flat.element_size(), parameter.shape)
            for name, parameter in model.trained_parameters().items()
        }

    def _norm(self, gradients: Gradients, in_one_piece: bool) -> Tensor:
        # In pieces: one sum of a hundred million squares loses digits in fp32.
        square = torch.stack(torch._foreach_norm(gradients.tensors[0].split(1 << 18))).square().sum()
        dist.all_reduce(square)
        return square.sqrt()

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._part.nbytes

    def move_part(self) -> None:
        assert self._part.grad is not None
        gradients = Gradients(torch.empty(0), {_PART: Gradient(self._part.grad)})
        self.allocate(gradients)
        self.apply(gradients, in_one_piece=True)

    def _gathered(self, own: Tensor) -> Tensor:
        """On rank 0's host, so that no GPU has to hold it."""
        whole = torch.empty(self._group.me.size if self._group.leader else 0, len(own))
        dist.gather(own.cpu(), list(whole) or None, 0, self._group.control)
        return whole.flatten()

    def tensors(self) -> dict[str, Tensor]:
        state, tensors = self._state.get(_PART, {}), {}
        for key in _MOMENTS if state else ():
            whole = self._gathered(state[key])
            for name, (start, shape) in self._places.items() if self._group.leader else ():
                tensors[f"{name}/{key}"] = whole[start : start + shape.numel()].view(shape)
                tensors[f"{name}/step"] = state["step"].clone()
        return tensors

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        size, own = len(self._part), {}
        for full_name, value in tensors.items():
            name, key = full_name.split("/")
            if key not in _MOMENTS:
                own[key] = value
                continue
            if key not in own:
                own[key] = torch.zeros(size)
            start = self._places[name][0] - self._group.me.rank * size
            first, end = max(start, 0), min(start + value.numel(), size)
            if first < end:
                own[key][first:end] = value.flatten()[first - start : end - start]
        super().load_tensors({f"{_PART}/{key}": value for key, value in own.items()})


class _Loss(nn.Module):
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._dtype = model, dtype

    def forward(self, share: MicroBatch) -> Tensor:
        return share_loss(self.model, share, {}, self._dtype)


class ZeroEngine(Engine):
    optimizer: PartOptimizer

    def __init__(self, sampler: BatchSampler, group: Group, users: DeepSpeedFile) -> None:
        if not sampler.model.can_partition:
            raise KgdistError(
                f"{users.path}: zero_optimization.stage is {users.zero_stage}, but the GRU models run at ZeRO stage 0: "
                "they train their tables by row, and fit any card. Stages 1 and 2 are for model.backbone"
            )
        super().__init__(sampler, group, users)
        for table in self.model.modules():
            if isinstance(table, nn.Embedding):
                table.sparse = False  # ZeRO takes only dense gradients
        buckets = {"reduce_bucket_size": _BUCKET_ELEMENTS, "allgather_bucket_size": _BUCKET_ELEMENTS}
        settings = {
            "zero_optimization": buckets | users.zero,
            "zero_allow_untested_optimizer": True,
            "gradient_accumulation_steps": sampler.config.accumulation,
            "communication_data_type": users.exchange_precision,
        }
        self._start_deepspeed(_Loss(self.model, DTYPES[self.precision]), settings)
        zero = self._engine.optimizer
        # By either check DeepSpeed would skip a step itself. kgdist's optimizer must see it, to lower the loss scale.
        zero.check_grad_overflow = zero.compute_grad_norm = False
        [flat], [part] = zero.bit16_groups_flat, zero.single_partition_of_fp32_groups
        self.optimizer = PartOptimizer(self.model, flat, part, group, sampler.config, self._loss_scale)
        self.path = PlainPath(self.model, self.optimizer, DTYPES[self.precision])
        self.path_note, self._has_stepped = f"the plain path, at ZeRO stage {users.zero_stage}", False

    def _update(self) -> None:
        self.optimizer.move_part()

    def _step(self, shares: Sequence[MicroBatch], flags: Tensor) -> Tensor:
        if not self._has_stepped:  # a checkpoint or a warm start may have replaced the weights
            self._engine.optimizer.refresh_fp32_params()
            self._has_stepped = True
        figures = torch.cat([flags.new_zeros(1), flags])
        for share in shares:
            loss = self._engine(share)
            figures[0] += loss.detach()
            # DeepSpeed averages over ranks, and each loss is already its share's part of the mean.
            self._engine.backward(loss * self._loss_scale.value * self._group.me.size, scale_wrt_gas=False)
            self._engine.step()
        dist.all_reduce(figures)
        return figures
