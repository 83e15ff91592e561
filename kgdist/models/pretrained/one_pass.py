"""transformers' own forward, once for a batch. At ZeRO stage 3 ranks gather each layer together, so they need it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from kgdist.data.examples import Examples, Ragged
from kgdist.errors import KgdistError
from kgdist.models.batch import indices
from kgdist.models.pretrained import frozen
from kgdist.models.pretrained.batch import padded


@dataclass(frozen=True)
class PaddedBatch:
    inputs: dict[str, Tensor]  # the network's arguments
    places: Tensor  # [target tokens]: the cells that predict them
    labels: Tensor


def require_fixed_order(network: nn.Module) -> None:
    for name, layer in network.named_modules():
        if name.endswith(".experts") and isinstance(layer, nn.ModuleList | nn.ModuleDict):
            raise KgdistError(
                "model.backbone calls each expert as a layer of its own, so at ZeRO stage 3 ranks would gather "
                "different weights; use stage 2"
            )


class OnePass(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def lay_out(self, examples: Examples, grounded: bool) -> PaddedBatch:
        model = self.model
        model.lay_out(examples, grounded)  # it refuses what is too long
        prompts, (replies, targets) = model.prompts(examples, grounded), model.replies(examples)
        if model.backbone.is_causal:  # padding on the right needs no mask, since no real token looks ahead
            read = Ragged.join([prompts, replies]).take(np.arange(2 * len(examples)).reshape(2, -1).T.flatten())
            tokens, firsts = padded(Ragged(read.values, prompts.lengths + replies.lengths))[0], prompts.lengths - 1
            inputs = {"input_ids": tokens}
        else:
            tokens = padded(replies.prepend(model.backbone.network.config.decoder_start_token_id))[0]
            inputs = dict(zip(("input_ids", "attention_mask"), padded(prompts)), decoder_input_ids=tokens)
            firsts = np.zeros_like(prompts.lengths)
        steps = np.arange(tokens.shape[1]) - firsts[:, None]
        places = np.flatnonzero((steps >= 0) & (steps < targets.lengths[:, None]))
        return PaddedBatch(inputs, indices(places), indices(targets.values))

    def forward(self, batch: PaddedBatch) -> Tensor:
        def keep_predicting(_: nn.Module, states: tuple[Tensor]) -> Tensor:
            return torch.index_select(states[0].flatten(0, 1), 0, batch.places)[None]

        network = self.model.backbone.network
        with network.get_output_embeddings().register_forward_pre_hook(keep_predicting), frozen.widening_again(network):
            logits = network(**batch.inputs, use_cache=False).logits[0]
        return -cross_entropy(logits.float(), batch.labels, reduction="none")
