"""One pass over a search's logits gives each row's normaliser and its best permitted logit in each block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS, WARPS = 32, 4


@triton.jit
def _summarise(
    logits: tl.tensor, kinds: tl.tensor, allowed: tl.tensor, maxima: tl.tensor, normalisers: tl.tensor,
    size: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * size
    permitted, top, total = tl.load(allowed + row), -1e30, 0.0
    for start in range(0, size // BLOCK, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        word = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        x = tl.load(logits + word, word < size, -float("inf")).to(tl.float32)
        sayable = (tl.load(kinds + word, word < size, 0) & permitted) != 0
        best = tl.max(tl.where(sayable, x, -float("inf")), 1)
        tl.store(maxima + row * (size // BLOCK) + block, best, block < size // BLOCK)
        higher = tl.maximum(top, tl.max(x))
        total, top = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher)), higher
    tl.store(normalisers + row, top + tl.log(total))


def summarise(logits: Tensor, kinds: Tensor, allowed: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """For contiguous logits [B, K, size]: block maxima [B, K, size / block] and log-sums over all words [B, K]."""
    size = logits.shape[2]
    maxima = torch.empty(*allowed.shape, size // block, device=logits.device)
    normalisers = torch.empty(allowed.shape, device=logits.device)
    with torch.cuda.device_of(logits):  # Triton launches on the current device, wherever the tensors are
        _summarise[(allowed.numel(),)](
            logits, kinds, allowed.contiguous(), maxima, normalisers, size, BLOCK=block, BLOCKS=BLOCKS, num_warps=WARPS
        )
    return maxima, normalisers
