"""The output layer's loss and its gradient, in one pass over half-precision logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgdist.kernels.forms import product_fp32

TILE, WARPS = 8192, 16


@triton.jit
def _log_prob_and_gradient(
    logits: tl.tensor, targets: tl.tensor, log_probs: tl.tensor, size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites a row of logits with the gradient of its target's log-probability: one-hot minus softmax."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * size
    target = tl.load(targets + row)
    picked, top, total = tl.load(logits + target).to(tl.float32), -1e30, 0.0
    for start in range(0, size, TILE):
        word = start + tl.arange(0, TILE)
        x = tl.load(logits + word, word < size, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        total, top = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher)), higher
    normaliser = top + tl.log(total)
    tl.store(log_probs + row, picked - normaliser)
    for start in range(0, size, TILE):
        word = start + tl.arange(0, TILE)
        x = tl.load(logits + word, word < size, 0.0).to(tl.float32)
        tl.store(logits + word, (word == target).to(tl.float32) - tl.exp(x - normaliser), word < size)


class TargetLogProbs(torch.autograd.Function):
    """`-cross_entropy(hidden @ weight.T + bias, targets, reduction="none")`, with products in `hidden`'s type."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        weight, log_probs = weight.to(hidden.dtype), torch.empty(len(hidden), device=hidden.device)
        logits = torch.addmm(bias.to(hidden.dtype), hidden, weight.t())
        with torch.cuda.device_of(logits):
            _log_prob_and_gradient[(len(hidden),)](logits, targets, log_probs, len(weight), TILE=TILE, num_warps=WARPS)
        ctx.save_for_backward(hidden, weight, logits)
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Each token's factor goes on the small side of a product, so the logits are never scaled."""
        hidden, weight, d_logits = ctx.saved_tensors
        d_hidden = (d_logits @ weight) * upstream[:, None]
        d_weight = product_fp32(d_logits.t(), (hidden * upstream[:, None]).to(hidden.dtype))
        d_bias = product_fp32(upstream.to(hidden.dtype).repeat(8, 1), d_logits)[0]
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None
