"""A GRU layer as two Triton kernels.

A program owns UNITS hidden units of ROWS sequences and keeps its slice of the recurrent weight on chip. Lengths are
read on the device, so one CUDA graph serves every batch that fits its buffers. Launched once for all steps, the
programs of a group of sequences meet at a counter after each step. Launched once a step they never wait, which is how
Triton's interpreter runs the same code.

H is the width and K the next power of two. For each token, `before` holds the state that it starts from, and `saved`
the gates r, z and n and the state's part of n.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from kgdist.kernels.forms import product_fp32
from kgdist.kernels.tiling import padded_width, tiling_on

_CACHE_LINE = 32  # counters of 32 bits


@triton.jit
def _arrive(counter: tl.tensor, SHARED: tl.constexpr) -> None:
    tl.debug_barrier()
    if SHARED:
        tl.atomic_add(counter, 1, sem="release", scope="gpu")


@triton.jit
def _wait(counter: tl.tensor, steps_done: tl.tensor, SHARED: tl.constexpr) -> None:
    if SHARED:
        while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < steps_done * tl.num_programs(0):
            pass
        tl.debug_barrier()


@triton.jit(do_not_specialize=["first", "last"])
def _forward(
    projected: tl.tensor, weight: tl.tensor, bias: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    state: tl.tensor, before: tl.tensor, out: tl.tensor, saved: tl.tensor, counters: tl.tensor, sequences: tl.tensor,
    first: tl.tensor, last: tl.tensor, H: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:  # fmt: skip
    unit, k = (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[None, :], tl.arange(0, K)
    w, real = weight + unit * H + k[:, None], (unit < H) & (k[:, None] < H)
    w_r, w_z, w_n = tl.load(w, real, 0.0), tl.load(w + H * H, real, 0.0), tl.load(w + 2 * H * H, real, 0.0)
    b_r, b_z = tl.load(bias + unit, unit < H, 0.0), tl.load(bias + H + unit, unit < H, 0.0)
    b_n = tl.load(bias + 2 * H + unit, unit < H, 0.0)
    for group in range(tl.program_id(1), tl.cdiv(sequences, ROWS), tl.num_programs(1)):
        row = (group * ROWS + tl.arange(0, ROWS))[:, None]
        length, start = tl.load(lengths + row, row < sequences, 0), tl.load(starts + row, row < sequences, 0)
        h = tl.load(state + row * H + unit, (row < sequences) & (unit < H), 0.0)
        for t in range(first, tl.minimum(last, tl.max(length))):
            token, own = start + t, (t < length) & (unit < H)
            x = projected + token * 3 * H + unit
            x_r, x_z, x_n = tl.load(x, own, 0.0), tl.load(x + H, own, 0.0), tl.load(x + 2 * H, own, 0.0)
            _wait(counters + group * 32, t - first, SHARED)
            reads = (t < length) & (k[None, :] < H)
            previous = tl.load(before + token * H + k[None, :], reads, 0.0, cache_modifier=".cg")
            r = tl.sigmoid(x_r + b_r + tl.dot(previous, w_r))
            z = tl.sigmoid(x_z + b_z + tl.dot(previous, w_z))
            from_state = b_n + tl.dot(previous, w_n)
            n = 2 * tl.sigmoid(2 * (x_n + r * from_state)) - 1
            h = tl.where(own, n + z * (h - n), h)
            tl.store(before + (token + 1) * H + unit, h, own & (t + 1 < length))
            _arrive(counters + group * 32, SHARED)
            tl.store(out + token * H + unit, h, own)
            keep = saved + token * 4 * H + unit
            tl.store(keep, r, own)
            tl.store(keep + H, z, own)
            tl.store(keep + 2 * H, n, own)
            tl.store(keep + 3 * H, from_state, own)
        tl.store(state + row * H + unit, h, (row < sequences) & (unit < H))


@triton.jit(do_not_specialize=["first", "last"])
def _backward(
    d_out: tl.tensor, weight: tl.tensor, starts: tl.tensor, lengths: tl.tensor, d_state: tl.tensor,
    before: tl.tensor, saved: tl.tensor, d_projected: tl.tensor, d_recurrent: tl.tensor, counters: tl.tensor,
    sequences: tl.tensor, first: tl.tensor, last: tl.tensor, H: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    UNITS: tl.constexpr, SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """Steps `last - 1` down to `first`. Step -1 only carries the gradient into the initial state."""
    unit, k = (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[None, :], tl.arange(0, K)
    w, real = weight + k[:, None] * H + unit, (unit < H) & (k[:, None] < H)
    w_r, w_z, w_n = tl.load(w, real, 0.0), tl.load(w + H * H, real, 0.0), tl.load(w + 2 * H * H, real, 0.0)
    for group in range(tl.program_id(1), tl.cdiv(sequences, ROWS), tl.num_programs(1)):
        row = (group * ROWS + tl.arange(0, ROWS))[:, None]
        length, start = tl.load(lengths + row, row < sequences, 0), tl.load(starts + row, row < sequences, 0)
        d_h = tl.load(d_state + row * H + unit, (row < sequences) & (unit < H), 0.0)
        top = tl.minimum(last, tl.max(length))
        for done in range(top - first):
            t = top - 1 - done
            token, own = start + t, (t >= 0) & (t < length) & (unit < H)
            keep = saved + token * 4 * H + unit
            r, z = tl.load(keep, own, 0.0).to(tl.float32), tl.load(keep + H, own, 0.0).to(tl.float32)
            n, from_state = tl.load(keep + 2 * H, own, 0.0).to(tl.float32), tl.load(keep + 3 * H, own, 0.0)
            previous = tl.load(before + token * H + unit, own, 0.0)
            d_h += tl.load(d_out + token * H + unit, own, 0.0)
            _wait(counters + group * 32, done, SHARED)
            later, follows = d_recurrent + (token + 1) * 3 * H + k[None, :], (t + 1 < length) & (k[None, :] < H)
            d_h += (
                tl.dot(tl.load(later, follows, 0.0, cache_modifier=".cg"), w_r)
                + tl.dot(tl.load(later + H, follows, 0.0, cache_modifier=".cg"), w_z)
                + tl.dot(tl.load(later + 2 * H, follows, 0.0, cache_modifier=".cg"), w_n)
            )
            d_n = d_h * (1 - z) * (1 - n * n)
            d_r, d_z = d_n * from_state * r * (1 - r), d_h * (previous - n) * z * (1 - z)
            place = token * 3 * H + unit
            tl.store(d_recurrent + place, d_r, own)
            tl.store(d_recurrent + place + H, d_z, own)
            tl.store(d_recurrent + place + 2 * H, d_n * r, own)
            _arrive(counters + group * 32, SHARED)
            tl.store(d_projected + place, d_r, own)
            tl.store(d_projected + place + H, d_z, own)
            tl.store(d_projected + place + 2 * H, d_n, own)
            d_h = tl.where(own, d_h * z, d_h)
        tl.store(d_state + row * H + unit, d_h, (row < sequences) & (unit < H))


def _launch(kernel: Any, tensors: tuple[Tensor, ...], state: Tensor, lengths: Tensor, backward: bool) -> None:
    (sequences, width), first = state.shape, -1 if backward else 0
    tiling = tiling_on(state.device, width)
    slices, groups = triton.cdiv(width, tiling.units), triton.cdiv(sequences, tiling.rows)
    shared = slices > 1 and state.is_cuda
    counters = torch.zeros(groups * _CACHE_LINE, dtype=torch.int32, device=state.device)
    if shared:  # waiting programs must all be on the chip at once
        groups = min(groups, torch.cuda.get_device_properties(state.device).multi_processor_count // slices)
    spans = [(first, 2**30)] if state.is_cuda else [(t, t + 1) for t in range(first, lengths.numpy().max())]
    with torch.cuda.device_of(state):
        for span in reversed(spans) if backward else spans:
            kernel[slices, groups](
                *tensors, counters, sequences, *span,
                H=width, K=padded_width(width), ROWS=tiling.rows, UNITS=tiling.units, SHARED=shared,
                num_warps=tiling.warps, num_stages=1, launch_cooperative_grid=shared,
            )  # fmt: skip


class _Recurrence(torch.autograd.Function):
    """(projected [tokens, 3H], initial [sequences, H]) give (states [tokens, H], final [sequences, H]).

    Products run in `projected`'s type, and the state stays fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, initial: Tensor, weight: Tensor, bias: Tensor, starts: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, width = len(projected), weight.shape[1]
        weight, state = weight.to(projected.dtype), initial.float().clone(memory_format=torch.contiguous_format)
        before, out = projected.new_zeros(tokens + 1, width), projected.new_zeros(tokens, width)
        before.index_copy_(0, starts, state.to(before.dtype))
        saved = projected.new_empty(tokens, 4 * width)
        tensors = projected.contiguous(), weight, bias, starts, lengths, state, before, out, saved
        _launch(_forward, tensors, state, lengths, backward=False)
        ctx.save_for_backward(weight, starts, lengths, before[:tokens], saved)
        return out, state

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        weight, starts, lengths, before, saved = ctx.saved_tensors
        d_state = d_final.clone(memory_format=torch.contiguous_format)
        d_projected, d_recurrent = before.new_zeros(2, len(before), len(weight))
        tensors = d_out.contiguous(), weight, starts, lengths, d_state, before, saved, d_projected, d_recurrent
        _launch(_backward, tensors, d_state, lengths, backward=True)
        d_weight, d_bias = product_fp32(d_recurrent.t(), before), d_recurrent.sum(0, dtype=torch.float32)
        return d_projected, d_state, d_weight, d_bias, None, None


class TritonGRU:
    """It works on the tokens as they lie. Sequences sorted by length share groups best."""

    def __init__(self, lengths: Tensor, tokens: int) -> None:
        # An empty sequence starts at a spare row past the last token, where its state harms nobody's.
        self._starts = (lengths.cumsum(0) - lengths).masked_fill(lengths == 0, tokens)
        self._lengths = lengths.int()

    def arrange(self, tokens: Tensor) -> Tensor:
        return tokens

    def restore(self, states: Tensor) -> Tensor:
        return states

    def layer(self, layer: Any, inputs: Tensor, rows: Tensor | None, initial: Tensor) -> tuple[Tensor, Tensor]:
        inputs = inputs if rows is None else inputs.index_select(0, rows)
        projected = linear(inputs, layer.weight_ih_l0, layer.bias_ih_l0)
        return _Recurrence.apply(projected, initial, layer.weight_hh_l0, layer.bias_hh_l0, self._starts, self._lengths)
