"""log P(target) under a large output layer."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from kgdist.kernels.forms import form_on, product_dtype
from kgdist.kernels.loss_cpu import tiled_log_probs

_PLAIN_LOGITS_AT_ONCE = 128 << 20


def target_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """`-cross_entropy(linear(hidden, weight, bias), targets, reduction="none")`, in fp32."""
    form, dtype = form_on(hidden.device), product_dtype(hidden.device)
    if form == "cpu":
        return tiled_log_probs(hidden, weight, bias, targets, dtype)
    if form == "triton":
        from kgdist.kernels.loss_triton import TargetLogProbs

        return TargetLogProbs.apply(hidden.to(dtype), weight, bias, targets)
    rows = max(1, _PLAIN_LOGITS_AT_ONCE // len(weight))
    chunks = zip(hidden.split(rows), targets.split(rows))
    return -torch.cat(
        [cross_entropy(linear(part, weight, bias).float(), own, reduction="none") for part, own in chunks]
    )
