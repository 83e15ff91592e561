"""Steers a search towards the words that the facts make likelier than they would be without them.

A model's habits, such as "but others disagree", are as likely without facts, and so they lose.
"""

import math

import torch
from torch import Tensor

_PLAUSIBLE = math.log(0.2)  # of the likeliest word's probability


def contrast_gains(own: Tensor, without_facts: Tensor, strength: float) -> Tensor:
    """What to add to the log-probabilities `own` [B, K, size]. The sums are log-probabilities again."""
    gains = strength * (own - without_facts).nan_to_num(0.0, 0.0, 0.0)
    implausible = own < own.amax(2, keepdim=True) + _PLAUSIBLE
    # Or the rarest words would win, since their ratios are the wildest.
    gains = torch.where(implausible, gains.masked_fill(implausible, math.inf).amin(2, keepdim=True), gains)
    return gains - (own + gains).logsumexp(2, keepdim=True)
