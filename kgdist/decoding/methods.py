"""Beam search and sampling, each over one batch of sources.

With `fixed` shapes, as on a GPU, nothing is dropped and the host looks only every few steps, to see whether all is
done. Otherwise it looks after each step, and drops what can no longer matter. The lists are the same. Both functions
yield just before the host would wait, so that their caller can do other work meanwhile.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import EOS
from kgdist.decoding.finished import FinishedLists
from kgdist.decoding.hypotheses import Hypotheses

STEPS_BETWEEN_LOOKS = 4


def beam_search(
    hypotheses: Hypotheses, lists: FinishedLists, width: int, config: DecodeConfig, fixed: bool
) -> Iterator[None]:
    floors = lists.floors
    so_far = torch.zeros_like(floors)  # [B, K]
    for step in range(config.max_tokens + 1):
        scores, ending = hypotheses.next_scores()
        ended = so_far + ending
        lists.note_limits(so_far)
        so_far, parents, tokens = scores.best(so_far, width)
        if so_far.shape[1] == width:  # a hypothesis ends if its EOS would have had a place in the beam
            ended = ended.masked_fill(ended < so_far[:, -1:], -math.inf)
        if step >= config.min_length and (fixed or (ended > floors).any()):
            lists.add(ended)
            floors = lists.floors
        if step == config.max_tokens:
            return
        if fixed:
            hypotheses.extend(parents, tokens)
            if hypotheses.steps % STEPS_BETWEEN_LOOKS == 0:
                yield
                if not (so_far > floors).any():
                    return
            continue
        # Scores only fall, so whatever is already below its list's floor can be dropped without loss.
        alive = (so_far > floors).sum(1)
        kept, most = alive.nonzero()[:, 0], int(alive.max())
        if not most:
            return
        so_far, parents, tokens = so_far[:, :most], parents[:, :most], tokens[:, :most]
        if len(kept) == len(alive):
            hypotheses.extend(parents, tokens)
        else:
            so_far, floors = so_far[kept], floors[kept]
            hypotheses.extend(parents[kept], tokens[kept], kept)


def random_draws(examples: Examples, config: DecodeConfig, seed: int) -> np.ndarray:
    """[steps, sources, samples, 1]. Each source has its own, so a reply does not depend on the rest of the batch."""
    randoms = (np.random.default_rng([seed, *examples.source[number].tolist()]) for number in range(len(examples)))
    return np.stack([random.random((config.max_tokens + 1, config.samples, 1), np.float32) for random in randoms], 1)


def sample(
    hypotheses: Hypotheses, lists: FinishedLists, draws: np.ndarray, config: DecodeConfig, fixed: bool
) -> Iterator[None]:
    so_far = torch.zeros_like(lists.floors).expand(-1, config.samples)
    for step, draw in enumerate(torch.as_tensor(draws, device=so_far.device)):
        scores, ending = hypotheses.next_scores()
        logits = scores.permitted()
        logits[..., EOS] = ending - scores.offsets
        _, alive, size = logits.shape  # at the first step, one hypothesis stands for all
        parents = torch.arange(config.samples, device=draw.device).clamp(max=alive - 1).expand_as(so_far)
        considered = min(config.top_k, size) if config.method == "top-k" else size
        best, words = (part.expand(-1, config.samples, -1) for part in logits.topk(considered))
        weights = (best / config.temperature).softmax(2).nan_to_num()
        if config.method == "nucleus":
            weights = weights * (weights.cumsum(2) - weights < config.top_p)
        total = weights.cumsum(2)
        choice = (total < draw[hypotheses.sources] * total[..., -1:]).sum(2, keepdim=True)
        tokens, so_far = words.gather(2, choice)[..., 0], so_far + scores.offsets + best.gather(2, choice)[..., 0]
        if step:
            lists.add(so_far.masked_fill(tokens != EOS, -math.inf))
        so_far = so_far.masked_fill(tokens == EOS, -math.inf)
        if step == config.max_tokens:
            return
        if fixed:
            hypotheses.extend(parents, tokens)
            if hypotheses.steps % STEPS_BETWEEN_LOOKS == 0:
                yield
                if not so_far.isfinite().any():
                    return
            continue
        kept = so_far.isfinite().any(1).nonzero()[:, 0]
        if not len(kept):
            return
        so_far = so_far[kept]
        hypotheses.extend(parents[kept], tokens[kept], kept)
