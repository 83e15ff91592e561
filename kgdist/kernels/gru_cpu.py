"""A GRU layer over packed sequences, with a backward pass that suits a CPU.

`nn.GRU` differentiates each step by itself, which leaves a CPU with many thin products. Here the loops hold only
the recurrence: the gates' derivatives are formed for all steps at once, and the weight gradient in one product.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.kernels.packing import Packing


def _head(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else rows[:count]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, projected: Tensor, initial: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        width = weight.shape[1]
        gates = projected + bias  # [tokens, 3 * width]; becomes r, z and (W_hn h + b_hn)
        gates[:, 2 * width :] = bias[2 * width :]
        new = projected[:, 2 * width :].clone(memory_format=torch.contiguous_format)  # becomes n
        states = torch.empty_like(new)
        state, recurrent = initial, weight.t().contiguous()
        by_step = (part.split(sizes) for part in (gates, gates[:, : 2 * width], *gates.chunk(3, 1), new, states))
        for size, all_gates, r_and_z, r, z, from_state, n, out in zip(sizes, *by_step):
            state = _head(state, size)
            all_gates.addmm_(state, recurrent)
            r_and_z.sigmoid_()
            state = torch.lerp(n.addcmul_(r, from_state).tanh_(), state, z, out=out)
        ctx.save_for_backward(gates, new, states, initial, weight)
        ctx.sizes = sizes
        return states

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gates, n, states, initial, weight = ctx.saved_tensors
        sizes, width = ctx.sizes, weight.shape[1]
        r, z, from_state = gates.chunk(3, 1)
        earlier = np.arange(sizes[0], len(states)) - np.repeat(sizes[:-1], sizes[1:]).astype(np.int64)
        previous = torch.empty_like(states)
        previous[: sizes[0]] = initial
        torch.index_select(states, 0, torch.from_numpy(earlier), out=previous[sizes[0] :])

        # Each gate's gradient is the state's gradient times a factor that is known beforehand.
        aten = torch.ops.aten
        to_new = aten.tanh_backward(1 - z, n)
        d_gates = torch.empty_like(gates)
        to_r, to_z, to_from_state = d_gates.chunk(3, 1)
        aten.sigmoid_backward(to_new * from_state, r, grad_input=to_r)
        aten.sigmoid_backward(previous - n, z, grad_input=to_z)
        torch.mul(to_new, r, out=to_from_state)

        d_states, d_initial = upstream.clone(memory_format=torch.contiguous_format), torch.zeros_like(initial)
        steps = d_states.split(sizes)
        by_step = (part.split(sizes) for part in (d_states[:, None], z, d_gates, d_gates.view(-1, 3, width)))
        for size, d_before, d_state, d_spread, kept, d_all, d_each in reversed(
            list(zip(sizes, (d_initial, *steps), steps, *by_step))
        ):
            d_each.mul_(d_spread)
            _head(d_before, size).addcmul_(d_state, kept).addmm_(d_all, weight)

        d_weight, d_bias = d_gates.t() @ previous, d_gates.sum(0)
        torch.mul(d_states, to_new, out=to_from_state)  # the projection differs from the gates in its last third
        return d_gates, d_initial, d_weight, d_bias, None


class CpuGRU(Packing):
    def recur(self, layer: Any, inputs: Tensor, rows: Tensor | None, initial: Tensor) -> Tensor:
        """With `rows`, a word that occurs many times is projected once."""
        projected = nn.functional.linear(inputs, layer.weight_ih_l0, layer.bias_ih_l0)
        if rows is not None:
            projected = projected.index_select(0, rows)
        return _Recurrence.apply(projected, initial, layer.weight_hh_l0, layer.bias_hh_l0, self.step_sizes)
