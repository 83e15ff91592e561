"""The state of one search on a backbone: transformers' cache of keys and values, and what goes with it."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from kgdist.data.tokenizer import DECLINE, EOS
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.protocol import Prediction


def _decline_if_empty(logits: Tensor, offsets: Tensor, places: Tensor) -> None:
    logits[..., DECLINE] = logits[..., EOS]


class BackboneDecoder:
    def __init__(self, backbone: Backbone, ids: Tensor, first: Tensor, mask: Tensor, encoded: Tensor | None) -> None:
        """`first` [B, tokens] is read first: a start token, or a causal model's prompts padded on the left.

        `ids` gives the backbone's id for each of kgdist's.
        """
        self._backbone, self._ids = backbone, ids
        self._first, self._mask, self._encoded = first, mask, encoded
        self._cache: Any = None
        self._sources, self._width = len(first), 1

    def step(self, tokens: Tensor) -> Prediction:
        is_first, backbone = self._cache is None, self._backbone
        inputs = self._first if is_first else self._ids[tokens].view(-1, 1)
        if backbone.is_causal and not is_first:
            self._mask = pad(self._mask, (0, 1), value=True)
        # Once the cache has the prompt's keys and values, only the shape of its states is looked at.
        encoded = self._encoded if is_first or self._encoded is None else self._encoded[:1].expand(len(inputs), -1, -1)
        outputs, self._cache = backbone(inputs, self._mask, encoded, self._cache, keep_cache=True)
        return Prediction(outputs[:, -1].float().unflatten(0, tokens.shape), _decline_if_empty if is_first else None)

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        rows = (sources[:, None] * self._width + parents).flatten()
        self._mask = self._mask[rows]
        if not self._backbone.shares_keys:
            self._cache.reorder_cache(rows)
        else:
            self._cache.self_attention_cache.reorder_cache(rows)
            if len(sources) < self._sources:
                self._cache.cross_attention_cache.reorder_cache(sources)
        self._sources, self._width = parents.shape
