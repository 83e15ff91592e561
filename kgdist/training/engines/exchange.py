"""How gradients travel between ranks at stage 0: as dense buffers of the same shapes everywhere, added by DeepSpeed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

_ALONE_FROM = 1 << 18  # elements; smaller tensors travel together
_BUCKET_ELEMENTS = 6_000_000


def start_adding(gradients: Sequence[Tensor], dtype: torch.dtype) -> Callable[[], None]:
    """Send them in `dtype`. The result waits for their sums over all ranks, and puts those in their place."""
    import deepspeed.comm

    large = [tensor for tensor in gradients if tensor.numel() >= _ALONE_FROM]
    small = [tensor.view(-1) for tensor in gradients if tensor.numel() < _ALONE_FROM]
    buffers = [tensor.to(dtype) for tensor in ([*large, torch.cat(small)] if small else large)]
    sent = [deepspeed.comm.all_reduce(buffer, group=dist.group.WORLD, async_op=True) for buffer in buffers]

    def finish() -> None:
        for work in sent:
            work.wait()  # on a GPU, it is the stream that waits
        if small:
            torch._foreach_copy_(small, buffers[-1].split([len(tensor) for tensor in small]))
        for tensor, buffer in zip(large, buffers):
            if buffer is not tensor:
                tensor.copy_(buffer)

    return finish


@contextmanager
def adding_during_backward(parameters: Sequence[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """DeepSpeed's stage 0 would wait for the backward pass to end. This sends each bucket as soon as it is whole.

    Buckets go in one order, the last layers first, so ranks agree even where they use different parameters.
    """
    buckets, ready = deque[list[Tensor]](), set[Tensor]()
    for parameter in reversed(parameters):
        if not buckets or sum(map(torch.numel, buckets[-1])) >= _BUCKET_ELEMENTS:
            buckets.append([])
        buckets[-1].append(parameter)

    def send() -> None:
        gradients = []
        for parameter in buckets.popleft():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        finishes.append(start_adding(gradients, dtype))

    def arrived(parameter: Tensor) -> None:
        ready.add(parameter)
        while buckets and ready.issuperset(buckets[0]):
            send()

    finishes: list[Callable[[], None]] = []
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))
        yield
    while buckets:
        send()
    for finish in finishes:
        finish()
