"""States divided by their root mean square."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from kgdist.kernels.forms import form_on


class _Normalised(torch.autograd.Function):
    """On a CPU torch has no kernel for it, and keeps both the input and the output. This keeps the output."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, epsilon: float) -> Tensor:
        factor = (torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / states.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(output := states * factor, factor)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        output, factor = ctx.saved_tensors
        along = (product := upstream * output).mean(-1, keepdim=True)
        return torch.addcmul(upstream, output, -along, out=product).mul_(factor), None


def normalised(states: Tensor, epsilon: float) -> Tensor:
    """In fp32."""
    if form_on(states.device) == "cpu":
        return _Normalised.apply(states.float(), epsilon)
    return rms_norm(states.float(), states.shape[-1:], eps=epsilon)
