"""The two ways to run a step: the plain path on shares as they come, and the tuned path over fixed shapes."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kgdist.errors import first_line
from kgdist.kernels.forms import Form, can_try_triton, using
from kgdist.models.batch import to_device
from kgdist.models.protocol import Model
from kgdist.progress import notice
from kgdist.training.batches.sampler import MicroBatch, Step
from kgdist.training.engines.optimizer import RowOptimizer
from kgdist.training.engines.recurrent.capacities import Capacities, Packed
from kgdist.training.engines.recurrent.gradients import Gradients, compute_gradients
from kgdist.training.engines.recurrent.graphs import Program, Recorder

_KEPT_PROGRAMS = 10  # each has its own memory for activations and gradients


class StepPath(Protocol):
    tuned: bool

    def prepare(self, step: Step) -> Sequence[Any]:
        """The step's shares as `compute` takes them. It runs in the loader's thread."""

    def compute(self, share: Any) -> Gradients:
        """The next call may overwrite the result."""

    def update(self, gradients: Gradients) -> None: ...


class PlainPath:
    tuned = False

    def __init__(self, model: Model, optimizer: RowOptimizer, dtype: torch.dtype) -> None:
        self._model, self._optimizer, self._dtype = model, optimizer, dtype

    def prepare(self, step: Step) -> list[MicroBatch]:
        return [to_device(share, self._model.device) for share in step.shares]

    def compute(self, share: MicroBatch) -> Gradients:
        return compute_gradients(self._model, share, self._dtype, self._optimizer.loss_scale.value)

    def update(self, gradients: Gradients) -> None:
        self._optimizer.allocate(gradients)
        self._optimizer.apply(gradients, in_one_piece=self._model.device.type == "cuda")


class TunedPath:
    """On a CPU it has the same shapes, but no graphs, and the Triton kernels only under Triton's interpreter."""

    tuned = True

    def __init__(self, model: Model, optimizer: RowOptimizer, dtype: torch.dtype, capacities: Capacities) -> None:
        self._model, self._optimizer, self._dtype = model, optimizer, dtype
        self._capacities, self._recorder = capacities, Recorder(model.device)
        self._form: Form | None = "triton" if can_try_triton(model.device) else None
        self._programs: dict[tuple, tuple[Tensor, Program]] = {}  # by shape, the least recently used first
        self._may_record = True

    def prepare(self, step: Step) -> list[Packed]:
        return self._capacities.pack(step)

    def _program(self, packed: Packed, loss_scale: Tensor) -> tuple[Tensor, Program]:
        """A buffer on the device, and the step that reads it."""
        buffer = packed.buffer.to(self._model.device, copy=True)
        share = packed.unpack(buffer)

        def compute() -> Gradients:
            with using(self._form):
                return compute_gradients(self._model, share, self._dtype, loss_scale)

        program = Program(compute, lambda gradients: self._optimizer.apply(gradients, in_one_piece=True))
        self._optimizer.allocate(self._recorder.warm_up(program))
        return buffer, program

    def rehearse(self, packed: Packed, loss_scale: Tensor) -> tuple[Gradients, object]:
        """Build, capture and replay the first half of a step, or raise. The second result owns the first's memory."""
        buffer, program = self._program(packed, loss_scale)
        recorded = self._recorder.record(program)
        return recorded.compute(), (buffer, recorded)

    def _recorded(self, program: Program) -> Program:
        """A capture that fails in mid-run, for want of memory say, costs only speed: other ranks need not know."""
        try:
            return self._recorder.record(program) if self._may_record else program
        except RuntimeError as error:
            notice(f"going on without CUDA graphs, since a capture failed: {first_line(error)}")
            self._may_record = False
            self._programs.clear()
            return program

    def compute(self, packed: Packed) -> Gradients:
        if (entry := self._programs.pop(packed.shapes, None)) is None:
            buffer, program = self._program(packed, self._optimizer.loss_scale.value)
            if len(self._programs) == _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            entry = buffer, self._recorded(program)
        buffer, self._current = self._programs[packed.shapes] = entry
        buffer.copy_(packed.buffer, non_blocking=True)
        return self._current.compute()

    def update(self, gradients: Gradients) -> None:
        self._current.update(gradients)
