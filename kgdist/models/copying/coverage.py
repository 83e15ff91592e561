"""What a reply has copied so far, as two cues for each memory token.

The run is how many tokens before it match the reply's last ones, and the second cue whether the reply has been through
it. So "go on copying" and "do not repeat" need no knowledge of the words, and hold for names and numbers that training
never saw. Cues are [B, Q, CUES, M], for Q steps of a target or Q hypotheses of a search.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

CUES = 2
_LONGEST_RUN = 3


def no_cues(memory_tokens: Tensor) -> Tensor:
    examples, size = memory_tokens.shape
    return torch.zeros(examples, 1, CUES, size, dtype=torch.int8, device=memory_tokens.device)


def next_cues(cues: Tensor, memory_tokens: Tensor, previous: Tensor) -> Tensor:
    """After each hypothesis has said its token of `previous` [B, Q]."""
    run, covered = cues.unbind(2)
    matched = (run + 1).clamp_(max=_LONGEST_RUN).mul_(memory_tokens[:, None] == previous[:, :, None])
    return torch.stack([pad(matched, (1, -1)), covered | (matched > 1)], 2)


def all_cues(memory_tokens: Tensor, inputs: Tensor) -> Tensor:
    """`next_cues` for all steps of `inputs` [B, Q] at once: a run is a diagonal of matches."""
    matched = matches = (memory_tokens[:, None] == inputs[:, :, None]).to(torch.int8)
    for _ in range(_LONGEST_RUN - 1):
        matched = matches * (1 + pad(matched, (1, -1, 1, -1)))
    covered = (matched > 1).cumsum(1, dtype=torch.int16) > 0
    return torch.stack([pad(matched, (1, -1)), covered.to(torch.int8)], 2)
