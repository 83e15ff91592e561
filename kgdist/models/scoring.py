"""log P(target | source, facts) for any number of examples."""

import numpy as np
import torch

from kgdist.data.examples import Examples
from kgdist.models.network import ConversationModel

_BATCH_TOKENS = 32_000  # source, fact and target tokens together
_COPY_BATCH_TOKENS = 8_000  # attention grows with the product of the longest target and memory


@torch.inference_mode()
def score_examples(model: ConversationModel, examples: Examples, share_prefixes: bool = False) -> np.ndarray:
    """`share_prefixes` pays where neighbouring sources begin alike."""
    scores = np.zeros(len(examples))
    if not len(examples):
        return scores
    fact_tokens = np.bincount(examples.fact_numbers.owners, examples.facts.lengths, len(examples))
    order = np.argsort(examples.target.lengths, kind="stable")
    load = (examples.source.lengths + examples.target.lengths + fact_tokens + 2)[order].cumsum()
    limit = _COPY_BATCH_TOKENS if model.config.copy else _BATCH_TOKENS
    for chosen in np.split(order, np.flatnonzero(np.diff(load // limit)) + 1):
        batch = model.batch(examples.take(chosen), share_prefixes)
        scores[chosen] = np.bincount(batch.owners.cpu(), model.token_log_probs(batch).double().cpu())
    return scores
