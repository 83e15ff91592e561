"""The optimizer at ZeRO stages 1 and 2. DeepSpeed lays all weights end to end, and gives each rank one part of them.

A checkpoint has the state by parameter, as at stage 0, so a run continues at any stage and on any number of ranks.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kgdist.cluster.group import Group
from kgdist.training.engines.optimizer import MOMENTS, Optimizer

_PART = "part"


class PartOptimizer(Optimizer):
    def take_part(self, zero: Any, group: Group) -> None:
        """From now on, move only this rank's part. `zero` is DeepSpeed's wrapper of this optimizer."""
        # By either check DeepSpeed would skip a step itself. This optimizer must see it, to lower the loss scale.
        zero.check_grad_overflow = zero.compute_grad_norm = False
        [flat], [self._part] = zero.bit16_groups_flat, zero.single_partition_of_fp32_groups
        self._places = {
            name: ((parameter.data_ptr() - flat.data_ptr()) // flat.element_size(), parameter.shape)
            for name, parameter in self._parameters.items()
        }
        self._group, self._parameters = group, {_PART: self._part}

    def _norm(self, gradients: list[Tensor], fused: bool) -> Tensor:
        # In pieces: one sum of a hundred million squares loses digits in fp32.
        square = torch.stack(torch._foreach_norm(gradients[0].split(1 << 18))).square().sum()
        dist.all_reduce(square)
        return square.sqrt()

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._part.nbytes

    def _gathered(self, own: Tensor) -> Tensor:
        """On rank 0's host, so that no GPU has to hold it."""
        whole = torch.empty(self._group.me.size if self._group.leader else 0, len(own))
        dist.gather(own.cpu(), list(whole) or None, 0, self._group.control)
        return whole.flatten()

    def tensors(self) -> dict[str, Tensor]:
        state, tensors = self._state.get(_PART, {}), {}
        for key in MOMENTS if state else ():
            whole = self._gathered(state[key])
            for name, (start, shape) in self._places.items() if self._group.leader else ():
                tensors[f"{name}/{key}"] = whole[start : start + shape.numel()].view(shape)
                tensors[f"{name}/step"] = state["step"].clone()
        return tensors

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        size, own = len(self._part), {}
        for full_name, value in tensors.items():
            name, key = full_name.split("/")
            if key not in MOMENTS:
                own[key] = value
                continue
            if key not in own:
                own[key] = torch.zeros(size)
            start = self._places[name][0] - self._group.me.rank * size
            first, end = max(start, 0), min(start + value.numel(), size)
            if first < end:
                own[key][first:end] = value.flatten()[first - start : end - start]
        super().load_tensors({f"{_PART}/{key}": value for key, value in own.items()})
