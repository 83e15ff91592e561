"""A step as two CUDA graphs, since a GPU does its sums faster than Python can ask for them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kgdist.training.engines.recurrent.gradients import Gradients


@dataclass(frozen=True)
class Program:
    """The two halves of a step on fixed buffers. Ranks add their gradients up in between."""

    compute: Callable[[], Gradients]
    update: Callable[[Gradients], None]  # of what `compute` last returned


def capture(program: Program, stream: torch.cuda.Stream) -> Program:
    """The same program as graphs. It must have run on `stream` before, so that its kernels are built."""
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    untouched = generator.clone_state()
    try:
        # A capture that fails leaves its stream as the current one; the outer block puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()):
            # The loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(first, stream=stream, capture_error_mode="thread_local"):
                gradients = program.compute()
            with torch.cuda.graph(second, first.pool(), stream, capture_error_mode="thread_local"):
                program.update(gradients)
    except Exception:
        generator.graphsafe_set_state(untouched)  # or it would believe that the capture goes on, and refuse to draw
        raise

    def compute() -> Gradients:
        first.replay()
        return gradients

    return Program(compute, lambda _: second.replay())


class Recorder:
    """Turns programs into graphs on a GPU. On a CPU they run as they are, so all else can be tested there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None

    def warm_up(self, program: Program) -> Gradients:
        """Build the kernels. No weight changes, and no random number is used up."""
        if self._stream is None:
            with torch.random.fork_rng([]):
                return program.compute()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.random.fork_rng([self._device]):
            gradients = program.compute()
        torch.cuda.synchronize()
        return gradients

    def wait(self) -> None:
        """Until no graph is being replayed, so that any may be freed."""
        if self._stream is not None:
            torch.cuda.synchronize()

    def record(self, program: Program) -> Program:
        return program if self._stream is None else capture(program, self._stream)
