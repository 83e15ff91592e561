"""log P(target | source, facts) for any number of examples."""

import numpy as np
import torch

from kgdist.data.examples import Examples
from kgdist.kernels.forms import without_tf32
from kgdist.knowledge.store import offsets
from kgdist.models.protocol import Model


@torch.inference_mode()
def score_examples(model: Model, examples: Examples, share_prefixes: bool = False) -> np.ndarray:
    """`share_prefixes` pays where neighbouring sources begin alike."""
    scores = np.zeros(len(examples))
    if not len(examples):
        return scores
    fact_tokens = np.bincount(examples.fact_numbers.owners, examples.facts.lengths, len(examples))
    order = model.scoring_order(examples)
    load = (examples.source.lengths + examples.target.lengths + fact_tokens + 2)[order].cumsum()
    for chosen in np.split(order, np.flatnonzero(np.diff(load // model.scoring_tokens)) + 1):
        batch = model.batch(examples.take(chosen), share_prefixes)
        with without_tf32(model.device):
            log_probs = model(batch).double().cpu().numpy()
        scores[chosen] = np.add.reduceat(log_probs, offsets(examples.target.lengths[chosen] + 1)[:-1])
    return scores
