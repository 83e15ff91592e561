"""The state of one search on a backbone: the keys and values so far, in transformers' cache or beside a `Stack`."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgdist.data.tokenizer import DECLINE, EOS
from kgdist.kernels.attention import capped, left_padded
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.pretrained.packing import Pack
from kgdist.models.pretrained.stack import Stack
from kgdist.models.protocol import Prediction


def _decline_if_empty(logits: Tensor, offsets: Tensor, places: Tensor) -> None:
    logits[..., DECLINE] = logits[..., EOS]


def products_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, is_half)


class Reader(Protocol):
    def begin(self) -> Tensor:
        """The backbone's outputs [B, size] after the prompts."""

    def read(self, tokens: Tensor) -> Tensor:
        """Its outputs [B * K, size] after one more of its own ids [B, K]."""

    def reorder(self, sources: Tensor, parents: Tensor) -> None: ...


class BackboneDecoder:
    def __init__(self, backbone: Backbone, ids: Tensor, reader: Reader, dtype: torch.dtype) -> None:
        """`ids` gives the backbone's id for each of kgdist's."""
        self._backbone, self._ids, self._reader, self._dtype = backbone, ids, reader, dtype
        self._has_begun, self.reorder = False, reader.reorder

    def step(self, tokens: Tensor) -> Prediction:
        is_first, self._has_begun = not self._has_begun, True
        with products_in(self._dtype, tokens.device):
            outputs = self._reader.begin() if is_first else self._reader.read(self._ids[tokens])
            hidden = self._backbone.predictions(outputs).float().unflatten(0, tokens.shape)
        return Prediction(hidden, _decline_if_empty if is_first else None)


class CacheReader:
    """By transformers' cache. An encoder's keys are held once for each source, and all others for each hypothesis."""

    def __init__(self, backbone: Backbone, first: Tensor, mask: Tensor, encoded: Tensor | None) -> None:
        """`first` [B, tokens] is read first: a start token, or a causal model's prompts padded on the left."""
        self._backbone, self._first, self._mask, self._encoded = backbone, first, mask, encoded
        self._cache: Any = None
        self._sources, self._width = len(first), 1

    def _outputs(self, inputs: Tensor, encoded: Tensor | None) -> Tensor:
        outputs, self._cache = self._backbone(inputs, self._mask, encoded, self._cache, keep_cache=True)
        return outputs[:, -1]

    def begin(self) -> Tensor:
        return self._outputs(self._first, self._encoded)

    def read(self, tokens: Tensor) -> Tensor:
        if self._encoded is None:
            self._mask = pad(self._mask, (0, 1), value=True)
            return self._outputs(tokens.view(-1, 1), None)
        # Once the cache has the prompt's keys and values, only the shape of its states is looked at.
        return self._outputs(tokens.view(-1, 1), self._encoded[:1].expand(tokens.numel(), -1, -1))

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


class Rereader:
    """For a causal model without such a cache: each step reads every hypothesis from its start."""

    def __init__(self, backbone: Backbone, prompts: Tensor, mask: Tensor) -> None:
        """`prompts` [B, tokens] are padded on the right."""
        self._backbone, self._tokens, self._lengths = backbone, prompts[:, None], mask.sum(1)[:, None, None]

    def begin(self) -> Tensor:
        outputs = self._backbone(self._tokens.flatten(0, 1))[0].unflatten(0, self._tokens.shape[:2])
        return outputs.take_along_dim(self._lengths[..., None] - 1, 2).flatten(0, 2)

    def read(self, tokens: Tensor) -> Tensor:
        self._tokens = pad(self._tokens, (0, 1)).scatter(2, self._lengths.expand(*tokens.shape, 1), tokens[..., None])
        self._lengths = self._lengths + 1
        return self.begin()

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        self._tokens, self._lengths = self._tokens[sources[:, None], parents], self._lengths[sources]


class StackReader:
    """All hypotheses of a source attend to one copy of its prompt's keys, and each to those of its own reply."""

    def __init__(self, stack: Stack, prompts: Pack) -> None:
        """Each prompt's last token is its tail."""
        self._stack, self._pack, tails = stack, prompts, prompts.tails
        places, self._mask = left_padded(tails.spans.starts[1], max(tails.spans.keys))  # [B, longest prompt]
        self._places, self._positions = tails.key_places[places], tails.positions
        self._prompts: list[Tensor] = []  # for each layer, keys and values [2, B, key heads, longest prompt, size]
        self._replies: list[Tensor] = []  # and [2, B, K, key heads, steps, size]

    def begin(self) -> Tensor:
        def keep(key: Tensor, value: Tensor) -> None:
            self._prompts.append(torch.stack([key, value])[:, self._places].transpose(2, 3).contiguous())
            self._replies.append(self._prompts[-1][:, :, None, :, :0])

        return self._stack(self._pack, keep)

    def _attend(self, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (keys, values), scoring = self._prompts[number], self._stack.scorings[number]
        sources, key_heads, longest, size = keys.shape
        new = torch.stack([key, value]).view(2, sources, -1, key_heads, 1, size)
        own_keys, own_values = self._replies[number] = torch.cat([self._replies[number], new], 4)
        beam = own_keys.shape[1]
        query = (query * scoring.scale).view(sources, beam, key_heads, -1, size)  # the fourth is a key head's group

        def with_prompts(left: Tensor, right: Tensor) -> Tensor:
            return (left.transpose(1, 2).flatten(2, 3) @ right).unflatten(2, (beam, -1)).transpose(1, 2)

        scores = capped(torch.cat([with_prompts(query, keys.mT), query @ own_keys.mT], 4), scoring.cap)
        scores[..., :longest].masked_fill_(~self._mask[:, None, None, None], -torch.inf)
        if scoring.window:
            scores[..., : -scoring.window] = -torch.inf
        weights = scores.softmax(4)
        return (with_prompts(weights[..., :longest], values) + weights[..., longest:] @ own_values).flatten(0, 1)

    def read(self, tokens: Tensor) -> Tensor:
        self._positions = self._positions + 1
        return self._stack.run(tokens.flatten(), self._positions[:, None].expand_as(tokens).flatten(), self._attend)

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        if len(sources) < len(self._mask):
            self._mask, self._positions = self._mask[sources], self._positions[sources]
            for number, layer in enumerate(self._prompts):
                self._prompts[number] = layer[:, sources]
        for number, layer in enumerate(self._replies):
            self._replies[number] = layer[:, sources[:, None], parents]
