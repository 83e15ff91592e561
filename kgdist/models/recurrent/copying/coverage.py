"""What a reply has copied so far, as cues for each memory token.

A token's run is how many tokens before it match the reply's last ones. It is covered once the reply has been through
it. So "go on copying" and "do not repeat" need no knowledge of the words, and hold for names and numbers that training
never saw. Shapes: B examples, M memory tokens, and Q steps of a target or Q hypotheses of a search.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_SHORT_RUN, _DOUBLINGS = 3, 4
_LONGEST_RUN = 2**_DOUBLINGS


def cue_count(long_runs: bool) -> int:
    return 4 if long_runs else 2


@dataclass(frozen=True)
class Coverage:
    run: Tensor  # [B, Q, M], int8
    covered: Tensor  # [B, Q, M]

    @staticmethod
    def empty(memory_tokens: Tensor) -> "Coverage":
        nothing = torch.zeros_like(memory_tokens[:, None], dtype=torch.int8)
        return Coverage(nothing, nothing > 0)

    def after(self, memory_tokens: Tensor, previous: Tensor) -> "Coverage":
        """Once each hypothesis has said its token of `previous` [B, Q]."""
        matched = (self.run + 1).clamp_(max=_LONGEST_RUN).mul_(memory_tokens[:, None] == previous[:, :, None])
        return Coverage(pad(matched, (1, -1)), self.covered | (matched > 1))

    @staticmethod
    def of_all_steps(memory_tokens: Tensor, inputs: Tensor) -> "Coverage":
        """`after`, for all steps of `inputs` [B, Q] at once. A run is a diagonal of matches, measured by doubling."""
        matched = (memory_tokens[:, None] == inputs[:, :, None]).to(torch.int8)
        for reach in (2**n for n in range(_DOUBLINGS) if 2**n < min(matched.shape[1:])):
            matched = matched + (matched == reach) * pad(matched, (reach, -reach, reach, -reach))
        return Coverage(pad(matched, (1, -1)), (matched > 1).cumsum(1, dtype=torch.int16) > 0)

    def select(self, sources: Tensor, parents: Tensor) -> "Coverage":
        return Coverage(self.run[sources[:, None], parents], self.covered[sources[:, None], parents])

    def cues(self, long_runs: bool) -> Tensor:
        """[B, Q, cues, M]. Within 5550 the short runs are all alike, and only the longest one marks the right place."""
        cues = [self.run.clamp(max=_SHORT_RUN), self.covered.to(torch.int8)]
        if long_runs:
            longest = self.run.amax(2, keepdim=True)
            is_longest = (self.run == longest) * longest
            cues += [is_longest.clamp(max=1), is_longest.clamp(max=_SHORT_RUN)]
        return torch.stack(cues, 2).float()
