"""The two ways to run a step: the plain path on micro-batches as they come, and the tuned path over fixed shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgdist.errors import first_line
from kgdist.kernels.forms import Form, can_try_triton, using
from kgdist.models.batch import to_device
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.progress import notice
from kgdist.training.batches.sampler import Step
from kgdist.training.engines.recurrent.capacities import Capacities, Packed
from kgdist.training.engines.recurrent.gradients import Gradients, compute_gradients
from kgdist.training.engines.recurrent.graphs import Program, Recorder
from kgdist.training.engines.recurrent.layout import lay_out
from kgdist.training.engines.recurrent.lazy_adam import RowOptimizer

_KEPT_PROGRAMS = 10  # each has its own memory for activations and gradients


class PlainPath:
    steps_in_flight = 0

    def __init__(self, model: RecurrentModel, optimizer: RowOptimizer, dtype: torch.dtype) -> None:
        self._model, self._optimizer, self._dtype = model, optimizer, dtype

    def prepare(self, step: Step) -> Sequence[Any]:
        return to_device(lay_out(self._model, step, longest_first=False), self._model.device)

    def compute(self, micro_batch: Any) -> Gradients:
        """The next call may overwrite the result."""
        return compute_gradients(self._model, micro_batch, self._dtype, self._optimizer.loss_scale.value)

    def update(self, gradients: Gradients) -> None:
        self._optimizer.apply(gradients, fused=self._model.device.type == "cuda")


class TunedPath(PlainPath):
    """On a CPU it has the same shapes, but no graphs, and the Triton kernels only under Triton's interpreter."""

    steps_in_flight = 1  # so that the device never waits for the host

    def __init__(
        self, model: RecurrentModel, optimizer: RowOptimizer, dtype: torch.dtype, capacities: Capacities
    ) -> None:
        super().__init__(model, optimizer, dtype)
        self._capacities, self._recorder = capacities, Recorder(model.device)
        self._form: Form | None = "triton" if can_try_triton(model.device) else None
        self._programs: dict[tuple, tuple[Tensor, Program]] = {}  # by shape, the least recently used first
        self._may_record = True
        self._shapes: tuple = ()  # of the step in hand

    def prepare(self, step: Step) -> list[Packed]:
        return self._capacities.pack(step)

    def build(self, packed: Packed) -> tuple[Tensor, Program]:
        """A buffer on the device, and the step that reads it: warmed up and captured, while graphs are in use."""
        buffer = packed.buffer.to(self._model.device, copy=True)
        micro_batch = packed.unpack(buffer)

        def compute() -> Gradients:
            with using(self._form):
                return compute_gradients(self._model, micro_batch, self._dtype, self._optimizer.loss_scale.value)

        program = Program(compute, lambda gradients: self._optimizer.apply(gradients, fused=True))
        if not self._may_record:
            return buffer, program
        self._optimizer.allocate(self._recorder.warm_up(program))
        return buffer, self._recorder.record(program)

    def _build_in_mid_run(self, packed: Packed) -> tuple[Tensor, Program]:
        """A warm-up or capture that fails, for want of memory say, costs only speed: other ranks need not know."""
        self._recorder.wait()
        if len(self._programs) == _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        try:
            return self.build(packed)
        except RuntimeError as error:
            notice(f"going on without CUDA graphs, since a new shape failed: {first_line(error)}")
        self._may_record = False
        self._programs.clear()
        return self.build(packed)

    def compute(self, packed: Packed) -> Gradients:
        self._shapes = packed.shapes
        entry = self._programs.pop(packed.shapes, None) or self._build_in_mid_run(packed)
        buffer, program = self._programs[packed.shapes] = entry
        buffer.copy_(packed.buffer, non_blocking=True)
        return program.compute()

    def update(self, gradients: Gradients) -> None:
        self._programs[self._shapes][1].update(gradients)
