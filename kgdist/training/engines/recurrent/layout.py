"""A rank's micro-batches laid out on the host, with the table rows that they read."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgdist.data.tokenizer import EOS
from kgdist.models.batch import indices
from kgdist.models.recurrent.batch import Sample
from kgdist.models.recurrent.network import RecurrentModel, Rows
from kgdist.training.batches.sampler import Step

# A global batch with more examples than one for so many words names much of the vocabulary. Finding out which
# words would cost a rank more time than reducing the tables whole.
_WORDS_PER_EXAMPLE = 16


@dataclass(frozen=True)
class MicroBatch:
    """When a step has several, a table's gradient is laid out by the rows of the global batch, or by all of its rows.

    It then has the same shape for each micro-batch on every rank, and they can be added as they lie.
    """

    batch: Any
    global_tokens: Tensor  # []: the target tokens of the global batch
    global_rows: Rows = field(default_factory=dict)  # their ids, unless a table goes whole
    places: Rows = field(default_factory=dict)  # where each of this batch's rows lies among those


def sample_vocabulary(needed: np.ndarray, size: int, samples: int, seed: int, step: int) -> Sample:
    """Ids for a sampled softmax, and how many words each stands for.

    The step's own words are all there. Of the others, word i is drawn with a chance proportional to 1 / i,
    as ids are roughly in order of frequency, and is weighted by the inverse, so the normaliser stays unbiased.
    """
    certain = samples / (1 + math.log(max(size / samples, 1)))
    for _ in range(8):  # solve certain * (1 + log(size / certain)) = samples
        certain = samples / (1 + math.log(max(size / certain, 1)))
    chance = np.minimum(1.0, certain / np.arange(1, size + 1))
    chance[needed] = 1.0
    ids = np.flatnonzero(np.random.default_rng([seed, step, 1]).random(size) < chance)
    return Sample(ids, 1 / chance[ids])


def lay_out(model: RecurrentModel, step: Step, longest_first: bool) -> list[MicroBatch]:
    """The Triton GRU likes its sources `longest_first`."""
    config, several, sample, parts = step.sampler.config, step.sampler.passes > 1, None, step.micro_batches()
    if 0 < config.softmax_samples < model.vocabulary:
        needed = np.append(step.possible_targets(), EOS)
        sample = sample_vocabulary(needed, model.vocabulary, config.softmax_samples, step.sampler.seed, step.number)
    if longest_first:
        parts = [part.take(np.argsort(-part.source.lengths, kind="stable")) for part in parts]
    batches = [model.lay_out(part, step.grounded, sample=sample) for part in parts]

    global_rows: Rows = {}
    if several and model.table_rows(batches[0]) and config.batch_size * _WORDS_PER_EXAMPLE <= model.vocabulary:
        whole = step.examples(np.arange(config.batch_size))
        global_rows = model.table_rows(model.lay_out(whole, step.grounded, sample=sample))

    def places(batch: Any) -> Rows:
        return {
            name: indices(global_rows[name].numpy().searchsorted(ids.numpy())) if global_rows else ids
            for name, ids in model.table_rows(batch).items()
        }

    return [MicroBatch(one, torch.tensor(step.tokens), global_rows, places(one) if several else {}) for one in batches]
