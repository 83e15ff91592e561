"""The optimizer under ZeRO, where each rank moves its own share of the weights.

A checkpoint has the state by parameter, as at stage 0, so a run continues at any stage and on any number of ranks.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kgdist.cluster.group import Group
from kgdist.models.storage import lazy
from kgdist.training.engines.optimizer import MOMENTS, Optimizer
from kgdist.training.engines.slices import own_range

_PART = "part"


class PartOptimizer(Optimizer):
    """At stages 1 and 2 DeepSpeed lays all weights end to end, and gives each rank one part of them."""

    def take_part(self, zero: Any, group: Group) -> None:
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


class SliceOptimizer(Optimizer):
    """At stage 3 a rank's slices lie end to end in several groups. DeepSpeed takes the norm, then steps each group."""

    def take_part(self, zero: Any, group: Group) -> None:
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._zero, self._slices = zero, dict[str, tuple[str, slice, int, torch.Size]]()
        self._parameters = {str(number): flat for number, flat in enumerate(zero.fp32_partitioned_groups_flat)}
        for flat, members in zip(self._parameters, zero.fp16_groups):
            offset = 0
            for member in members:
                start, end = own_range(member, group.me.rank)
                self._slices[names[member]] = flat, slice(offset, offset + end - start), start, member.ds_shape
                offset += member.ds_tensor.numel()
        self._allocate(self._parameters)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [flat] = self.settings["params"]
        gradients = dict.fromkeys((name for name, one in self._parameters.items() if one is flat), flat.grad)
        self._move(gradients, *self._begin(gradients, self._zero._global_grad_norm.to(self.rate)))

    def end_step(self) -> None:
        """If the norm was not finite, DeepSpeed has stepped no group."""
        if self._zero.overflow:
            self.gradient_norm.fill_(torch.inf)
        self.loss_scale.update(torch.full_like(self.rate, bool(self._zero.overflow)))

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}/step": self._state[flat]["step"] for name, (flat, *_) in self._slices.items() if self._state}

    def own_slices(self) -> dict[str, tuple[Tensor, torch.Size]]:
        return {
            f"{name}/{key}": (self._state[flat][key][place], shape)
            for name, (flat, place, _, shape) in self._slices.items()
            for key in (MOMENTS if self._state else ())
        }

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name in tensors:
            name, key = full_name.split("/")
            flat, place, start, _ = self._slices[name]
            if key in MOMENTS:
                self._state[flat][key][place] = lazy(tensors).flat(full_name, start, start + place.stop - place.start)
            else:
                self._state[flat][key].copy_(tensors[full_name])
