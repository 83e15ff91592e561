"""Dropout that is cheap on a CPU, where drawing a number for each element costs as much as a small layer."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p and inputs.is_cpu):
            return super().forward(inputs)
        # One 64-bit draw decides four elements.
        bits = torch.empty((inputs.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = bits[: inputs.numel()].view(inputs.shape) >= int(self.p * 2**16) - 2**15
        return inputs * kept.to(inputs.dtype).div_(1 - self.p)
