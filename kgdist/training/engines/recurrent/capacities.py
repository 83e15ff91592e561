"""Micro-batches padded to a few shapes and packed into one buffer, so that one graph serves many steps.

A shape follows from the data's statistics and the step alone, never from the steps before it. So a resumed run pads,
and rounds, as an unbroken one does.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kgdist.models.batch import map_tensors, tensors_of
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.engines.recurrent.layout import MicroBatch, lay_out

Shapes = dict[str, tuple[int, ...]]  # by a tensor's path within a micro-batch

_MEASURED_STEPS, _MEASURED_EXAMPLES = 32, 32_768
_HEADROOM = 1.06  # over the largest of those
_GROWTH = 1.3  # from one shape to the next, for a batch that does not fit


@dataclass(frozen=True)
class Packed:
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    buffer: Tensor  # of 64-bit elements
    unpadded: MicroBatch

    def unpack(self, buffer: Tensor) -> MicroBatch:
        """The padded micro-batch, as views of a copy of the buffer."""
        shapes = dict(self.shapes)
        parts = dict(zip(shapes, buffer.split([math.prod(shape) for shape in shapes.values()])))
        return map_tensors(lambda path, own: parts[path].view(own.dtype).view(shapes[path]), self.unpadded)


def _rounded(size: float) -> int:
    return math.ceil(size / 8) * 8


def _largest(micro_batches: Iterable[Mapping[str, Tensor]], pick: Callable[[Iterable[int]], int] = max) -> Shapes:
    shapes: dict[str, list[torch.Size]] = {}
    for micro_batch in micro_batches:
        for path, tensor in micro_batch.items():
            shapes.setdefault(path, []).append(tensor.shape)
    return {path: tuple(map(pick, zip(*seen))) for path, seen in shapes.items()}


def _bucket_size(size: int) -> int:
    return _rounded(_GROWTH ** math.ceil(math.log(max(size, 1), _GROWTH) + 1e-9))


def _fitting(usual: Shapes, needed: Shapes) -> Shapes:
    """The usual shapes if all fit, or else all of them grown. Sizes that are equal by construction stay equal."""
    if not needed.keys() <= usual.keys():  # facts, in a stream that seldom has any
        return {path: tuple(map(_bucket_size, shape)) for path, shape in needed.items()}
    if all(size <= room for path, shape in needed.items() for size, room in zip(shape, usual[path])):
        return {path: usual[path] for path in needed}
    grown = {path: [_rounded(room * _GROWTH) for room in usual[path]] for path in needed}
    return {
        path: tuple(room if size <= room else _bucket_size(size) for size, room in zip(shape, grown[path]))
        for path, shape in needed.items()
    }


def pack(micro_batch: MicroBatch, shapes: Shapes, pinned: bool) -> Packed:
    buffer = torch.empty(sum(map(math.prod, shapes.values())), dtype=torch.int64, pin_memory=pinned)
    flat, start, tensors = buffer.numpy(), 0, tensors_of(micro_batch)
    flat[:] = 0
    for path, shape in shapes.items():
        array, end = tensors[path].numpy(), start + math.prod(shape)
        flat[start:end].view(array.dtype).reshape(shape)[tuple(map(slice, array.shape))] = array
        start = end
    return Packed(tuple(shapes.items()), buffer, micro_batch)


class Capacities:
    def __init__(self, model: RecurrentModel, sampler: BatchSampler) -> None:
        """Measures the first batches of each stream."""
        count = min(_MEASURED_STEPS, max(2, _MEASURED_EXAMPLES // sampler.config.batch_size))
        self._model, self._pinned, self._usual = model, model.device.type == "cuda", {}
        for stream in sampler.streams:
            steps = (Step(sampler, stream, earlier, earlier) for earlier in range(count))
            micro_batches = [tensors_of(one) for step in steps for one in lay_out(model, step, longest_first=False)]
            least, most = _largest(micro_batches, min), _largest(micro_batches)
            self._usual[stream.mix] = {
                path: tuple(
                    max(1, high) if low == high else _rounded(high * _HEADROOM)
                    for low, high in zip(least[path], most[path])
                )
                for path in most
            }

    def pack(self, step: Step) -> list[Packed]:
        """All micro-batches of a step get one shape. That of the global rows is the same on every rank, as they are."""
        micro_batches = lay_out(self._model, step, longest_first=True)
        needed, usual = _largest(map(tensors_of, micro_batches)), self._usual[step.mix]
        common = {path: shape for path, shape in needed.items() if path.startswith("/global_rows/")}
        own = {path: shape for path, shape in needed.items() if path not in common}
        shapes = _fitting(usual, own) | _fitting(usual, common)
        return [pack(micro_batch, shapes, self._pinned) for micro_batch in micro_batches]
