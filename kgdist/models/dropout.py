"""Dropout that is cheap on a CPU, where drawing a number for each element costs as much as a small layer."""

import torch
from torch import Tensor, nn


def dropout(inputs: Tensor, share: float) -> Tensor:
    """One 64-bit draw decides four elements."""
    if not share:
        return inputs
    bits = torch.empty((inputs.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: inputs.numel()].view(inputs.shape) >= int(share * 2**16) - 2**15
    return inputs * kept.to(inputs.dtype).div_(1 - share)


class Dropout(nn.Dropout):
    def forward(self, inputs: Tensor) -> Tensor:
        return dropout(inputs, self.p) if self.training and inputs.is_cpu else super().forward(inputs)
