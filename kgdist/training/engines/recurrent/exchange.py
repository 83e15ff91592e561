"""How gradients travel between ranks: as dense buffers of the same shapes everywhere, added by DeepSpeed."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_ALONE_FROM = 1 << 18  # elements; smaller tensors travel together


def add_over_ranks(gradients: Sequence[Tensor], figures: Tensor, dtype: torch.dtype) -> None:
    """In place. The gradients travel in `dtype`, and the figures as they are."""
    import deepspeed.comm

    large = [tensor for tensor in gradients if tensor.numel() >= _ALONE_FROM]
    small = [tensor.view(-1) for tensor in gradients if tensor.numel() < _ALONE_FROM]
    buffers = [tensor.to(dtype) for tensor in (*large, torch.cat(small))]
    sent = [deepspeed.comm.all_reduce(one, group=dist.group.WORLD, async_op=True) for one in (figures, *buffers)]
    for work in sent:
        work.wait()  # on a GPU, it is the stream that waits
    torch._foreach_copy_(small, buffers[-1].split([len(tensor) for tensor in small]))
    for tensor, buffer in zip(large, buffers):
        if buffer is not tensor:
            tensor.copy_(buffer)
