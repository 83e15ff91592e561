"""Forward and backward as one CUDA graph for each padded shape. A GPU does a step's sums faster than Python asks.

On a CPU all but the capture happens, so that the rest can be tested there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kgdist.models.batch import Batch
from kgdist.models.network import ConversationModel

_MOST_GRAPHS = 32  # each keeps its own gradients; further shapes run without a graph
_Pass = Callable[[], tuple[Tensor | None, ...]]


def shape_of(batch: Batch) -> tuple:
    """All that a graph takes as fixed."""
    return tuple(leaf.shape if isinstance(leaf, Tensor) else repr(leaf) for leaf in batch.leaves())


def _captured(run: _Pass, pool: Any) -> _Pass:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()  # cuDNN and cuBLAS set themselves up on first use, which a capture cannot hold
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):  # the loader goes on copying
        results = run()

    def replay() -> tuple[Tensor | None, ...]:
        graph.replay()
        return results

    return replay


class _Replay(torch.autograd.Function):
    """Hands a pass's gradients to autograd, and so to DeepSpeed, in memory that the next replay leaves alone."""

    @staticmethod
    def forward(ctx: Any, run: Any, *_parameters: Tensor) -> Tensor:
        loss, *ctx.gradients = run()
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if gradient is None else gradient.clone().mul_(upstream) for gradient in ctx.gradients)


class GraphedModel(nn.Module):
    """The model's `forward`, for padded batches. The backward pass must follow before the next call."""

    def __init__(self, model: ConversationModel) -> None:
        super().__init__()
        self.model = model
        self._graphs: dict[tuple, tuple[Batch, _Pass]] = {}
        self._pool = torch.cuda.graph_pool_handle() if model.device.type == "cuda" else None

    def _record(self, batch: Batch, parameters: list[nn.Parameter]) -> _Pass:
        device = self.model.device.type
        dtype, mixed = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        @torch.enable_grad()
        def run() -> tuple[Tensor | None, ...]:
            with torch.autocast(device, dtype, mixed, cache_enabled=False):  # cached casts would be stale in a replay
                loss = self.model(batch)
            with torch.autocast(device, enabled=False):
                return loss.detach(), *torch.autograd.grad(loss, parameters, allow_unused=True)

        return _captured(run, self._pool) if device == "cuda" else run

    def forward(self, batch: Batch) -> Tensor:
        parameters, shape = [p for p in self.model.parameters() if p.requires_grad], shape_of(batch)
        if shape not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                return self.model(batch)
            self._graphs[shape] = batch, self._record(batch, parameters)
        recorded, run = self._graphs[shape]
        for place, value in zip(recorded.leaves(), batch.leaves()):
            if isinstance(place, Tensor):
                place.copy_(value)
        return _Replay.apply(run, *parameters)
