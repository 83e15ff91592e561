"""log P(target) under a large output layer, without ever allocating the logits.

The vocabulary is taken in tiles that stay in cache from the product to its exponentials. Those go to a buffer that
is kept between steps, since fresh memory costs a page fault for every 4 KiB.
"""

import math
from typing import Any

import torch
from torch import Tensor

TILE_ELEMENTS = 3 << 20
KEPT_ELEMENTS = 256 << 20  # 1 GiB; tiles past it are computed again in the backward pass
_SCORING_TILE_WIDTH = 2048  # scoring takes its many rows in chunks, or the tiles would be too thin
LOG2_E = 1 / math.log(2)

_spare: dict[str, Tensor] = {}  # a thread takes the buffer out while it uses it


def _borrow(elements: int) -> Tensor:
    buffer = _spare.pop("buffer", None)
    if buffer is None or len(buffer) < elements:
        del buffer
        with torch.inference_mode(False):
            return torch.empty(elements + elements // 4)
    return buffer


def product(left: Tensor, right: Tensor, out: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """A product in `dtype` into an fp32 `out`."""
    if dtype == torch.float32:
        return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
    out.copy_(left.to(dtype) @ right.to(dtype))
    return out if bias is None else out.add_(bias)


def _shifted_exp(logits: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    """exp(logits - shift), as a power of two, which is the cheaper function."""
    return torch.add(shift * -LOG2_E, logits, alpha=LOG2_E, out=out).exp2_()


class _Tiles:
    def __init__(self, hidden: Tensor, vocabulary: int, targets: Tensor, keep: bool) -> None:
        self.rows = len(hidden)
        self.width = min(vocabulary, max(256, TILE_ELEMENTS // self.rows // 256 * 256))
        self.columns = [slice(start, min(start + self.width, vocabulary)) for start in range(0, vocabulary, self.width)]
        self.kept = min(len(self.columns), KEPT_ELEMENTS // (self.rows * self.width)) if keep else 0
        self.buffer = _borrow(min(self.kept + 1, len(self.columns)) * self.rows * self.width)
        self.target_tile, self.target_column = (targets // self.width)[:, None], (targets % self.width)[:, None]

    def space(self, tile: int) -> Tensor:
        width = self.columns[tile].stop - self.columns[tile].start
        return self.buffer[min(tile, self.kept) * self.rows * self.width :][: self.rows * width].view(self.rows, width)

    def targets_in(self, space: Tensor) -> Tensor:
        return self.target_column.clamp(max=space.shape[1] - 1)

    def release(self) -> None:
        _spare["buffer"] = self.buffer
        del self.buffer


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype, keep: bool
    ) -> Tensor:
        tiles = _Tiles(hidden, len(weight), targets, keep)
        picked, maxima, sums = [], [], []
        for tile, columns in enumerate(tiles.columns):
            logits = product(hidden, weight[columns].t(), tiles.space(tile), dtype, bias[columns])
            picked.append(logits.gather(1, tiles.targets_in(logits)))
            maxima.append(logits.amax(1, keepdim=True))
            sums.append(_shifted_exp(logits, maxima[-1], logits).sum(1, keepdim=True))
        shifts = torch.cat(maxima, 1)  # [tokens, tiles]
        normaliser = (shifts + torch.cat(sums, 1).log()).logsumexp(1, keepdim=True)
        if keep:
            ctx.save_for_backward(hidden, weight, bias, shifts, normaliser)
            ctx.tiles, ctx.dtype = tiles, dtype
        else:
            tiles.release()
        return (torch.cat(picked, 1).gather(1, tiles.target_tile) - normaliser).squeeze(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, shifts, normaliser = ctx.saved_tensors
        tiles, dtype, upstream = ctx.tiles, ctx.dtype, upstream[:, None]
        scales = -upstream * (shifts - normaliser).exp()  # turn a tile's exponentials into -upstream * softmax
        d_hidden, d_weight, d_bias = torch.zeros_like(hidden), torch.empty_like(weight), torch.empty_like(bias)
        part = torch.empty_like(hidden)
        for tile, columns in enumerate(tiles.columns):
            d_logits = tiles.space(tile)
            if tile >= tiles.kept:
                product(hidden, weight[columns].t(), d_logits, dtype, bias[columns])
                _shifted_exp(d_logits, shifts[:, tile, None], d_logits)
            d_logits.mul_(scales[:, tile, None])
            d_logits.scatter_add_(1, tiles.targets_in(d_logits), upstream * (tiles.target_tile == tile))
            torch.sum(d_logits, 0, out=d_bias[columns])
            d_logits = d_logits.to(dtype)
            d_hidden += product(d_logits, weight[columns], part, dtype)
            product(d_logits.t(), hidden, d_weight[columns], dtype)
        tiles.release()
        return d_hidden, d_weight, d_bias, None, None, None


def tiled_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        if torch.is_grad_enabled():
            return _TargetLogProbs.apply(hidden.float(), weight, bias, targets, dtype, True)
        rows = max(1, TILE_ELEMENTS // _SCORING_TILE_WIDTH)
        chunks = zip(hidden.float().split(rows), targets.split(rows))
        return torch.cat([_TargetLogProbs.apply(part, weight, bias, own, dtype, False) for part, own in chunks])
