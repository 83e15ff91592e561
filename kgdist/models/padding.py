"""Batches of the paper's model, padded to a few shapes, so that one CUDA graph can serve many steps.

The result is an ordinary `Batch` with the same loss and gradients. It has one more example, which owns all the filler
and has no weight in the loss.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgdist.models.batch import Bags, Batch, Candidates, Packed

_NO_WEIGHT = -1e4  # as a logarithm; finite, or a tile of filler would have no maximum


def _coarse(size: int) -> int:
    """The next power of two."""
    return 1 << max(size - 1, 0).bit_length()


def _fine(size: int) -> int:
    """The next power of two or three quarters of one, for the sizes that the arithmetic grows with."""
    return _coarse(size) * 3 // 4 if 4 * size <= 3 * _coarse(size) else _coarse(size)


def _filled(values: Tensor, size: int, filler: float = 0) -> Tensor:
    return pad(values, (0, size - len(values)), value=filler)


def _rectangle(packed: Packed, real_tokens: int | None = None) -> Packed:
    """Every sequence runs for every step. What it reads after its end is never looked at."""
    sizes, width, steps = torch.tensor(packed.step_sizes), len(packed.order) + 1, _fine(len(packed.step_sizes))
    shift = torch.arange(len(sizes)) * width - (sizes.cumsum(0) - sizes)
    cells = torch.arange(len(packed.tokens)) + shift.repeat_interleave(sizes)
    return Packed(
        _filled(packed.types, _coarse(len(packed.types))),
        torch.zeros(steps * width, dtype=torch.long).index_copy_(0, cells, packed.tokens),
        [width] * steps,
        _filled(packed.order, width, width - 1),
        _filled(cells[packed.slots], real_tokens or steps * width),
        _filled(cells[packed.last], width, width - 1),
    )


def _bags(bags: Bags, examples: int) -> Bags:
    facts, width = _coarse(len(bags.starts) + 1), _coarse(bags.width)
    return Bags(
        width,
        _filled(bags.types, _coarse(len(bags.types))),
        _filled(bags.tokens, _coarse(len(bags.tokens))),
        _filled(bags.starts, facts, len(bags.tokens)),
        _filled(bags.owners, facts, examples),
        _filled(bags.owners * width + bags.cells % bags.width, facts, examples * width),
    )


def _candidates(candidates: Candidates) -> Candidates:
    size = _fine(len(candidates.ids))
    return Candidates(
        _filled(candidates.ids, size, int(candidates.ids[-1])), _filled(candidates.log_weights, size, _NO_WEIGHT)
    )


def padded(batch: Batch) -> Batch:
    assert isinstance(batch.source, Packed)
    assert batch.copyable is None
    tokens = _fine(len(batch.targets))
    return Batch(
        _rectangle(batch.source),
        _rectangle(batch.inputs, tokens),
        _filled(batch.targets, tokens, int(batch.targets[0])),
        _filled(batch.owners, tokens, len(batch)),
        bags=_bags(batch.bags, len(batch)) if batch.bags else None,
        candidates=_candidates(batch.candidates) if batch.candidates else None,
        weights=_filled(torch.ones(len(batch.targets)), tokens),
    )
