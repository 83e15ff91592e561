"""The layers of Llama and its kin, run over tokens that lie end to end.

It calls the network's own projections, norms and feed-forward blocks, in the same order for any batch, and reads no
weight itself. So adapters and hooks on those modules work as they do under transformers' `forward`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kgdist.kernels.attention import Attention, Scoring, attention_for
from kgdist.kernels.forms import product_dtype
from kgdist.models.pretrained.packing import Pack, Part

# The model types whose layers are as in `Stack._layer`. The tests compare each with transformers.
KINDS = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "gemma", "gemma2", "gemma3_text"}
)

# From a layer's number, its queries (if any are wanted), its keys and its values: each [tokens, heads, size].
Attend = Callable[[int, Any, Tensor, Tensor], Any]
Rotation = tuple[Tensor, Tensor]  # cosines and signed sines [tokens, 1, size]


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def _for_products(states: Tensor) -> Tensor:
    """Autocast would make a copy for each product that takes them, and keep each for the backward pass."""
    return states.to(product_dtype(states.device)) if torch.is_autocast_enabled(states.device.type) else states


def _fed_forward(block: Any, states: Tensor) -> Tensor:
    if hasattr(block, "experts"):  # they take a batch, and add up in their input's type
        return block(states[None])[0]

    def down(gate: Tensor, up: Tensor) -> Tensor:
        return block.down_proj(block.act_fn(gate) * up)

    states = _for_products(states)
    if not (torch.is_grad_enabled() and type(block.down_proj) is nn.Linear):
        return block(states)
    # This halves what the block keeps. The second pass stops short of the product, unless an adapter follows that.
    gate, up = block.gate_proj(states), block.up_proj(states)
    return checkpoint(down, gate, up, use_reentrant=False, preserve_rng_state=False)


class Stack:
    def __init__(self, decoder: Any) -> None:
        self._decoder, config = decoder, decoder.config
        self._layers = list(decoder.layers)
        self.scorings = [
            Scoring(
                own.scaling,
                getattr(own, "sliding_window", getattr(config, "sliding_window", None)),
                getattr(own, "attn_logit_softcapping", None),
            )
            for own in (layer.self_attn for layer in self._layers)
        ]
        self._shape = config.num_attention_heads, config.num_key_value_heads, self._layers[0].self_attn.head_dim
        # Gemma 3 turns its local and its global layers at different rates.
        self._rotation_kinds = [(kind,) for kind in config.layer_types] if config.model_type == "gemma3_text" else None

    def _rotations(self, states: Tensor, positions: Tensor) -> list[Rotation]:
        @functools.cache
        def rotation(*kind: str) -> Rotation:
            cos, sin = (part[0, :, None] for part in self._decoder.rotary_emb(states, positions[None], *kind))
            first, second = sin.chunk(2, -1)
            return _for_products(cos), _for_products(torch.cat([-first, second], -1))

        return [rotation(*kind) for kind in self._rotation_kinds or [()] * len(self._layers)]

    def _layer(self, number: int, states: Tensor, rotation: Rotation, attend: Attend, skipped: int) -> Tensor:
        """The first `skipped` tokens give only their keys and values."""
        layer = self._layers[number]
        own, normed = layer.self_attn, _for_products(layer.input_layernorm(states))

        def heads(name: str, start: int) -> Tensor:
            projected = getattr(own, f"{name}_proj")(normed[start:] if start else normed)
            projected = projected.unflatten(1, (-1, own.head_dim))
            if hasattr(own, f"{name}_norm"):
                projected = _for_products(getattr(own, f"{name}_norm")(projected))
            if name == "v" or not getattr(own, "use_rope", True):
                return projected
            return _rotated(projected, *(part[start:] for part in rotation))

        if skipped == len(states):
            attend(number, None, heads("k", 0), heads("v", 0))
            return states[:0]
        attended = own.o_proj(attend(number, heads("q", skipped), heads("k", 0), heads("v", 0)).flatten(1))
        states = states[skipped:] if skipped else states
        if hasattr(layer, "pre_feedforward_layernorm"):  # Gemma 2 and 3 norm each block's output too
            states = states + layer.post_attention_layernorm(attended)
            fed = _fed_forward(layer.mlp, layer.pre_feedforward_layernorm(states))
            return states + layer.post_feedforward_layernorm(fed)
        states = states + attended
        return states + _fed_forward(layer.mlp, layer.post_attention_layernorm(states))

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend, skipped: int = 0) -> Tensor:
        """The last states of all but the first `skipped` tokens, which need little of the last layer."""
        states = self._decoder.embed_tokens(tokens)
        for number, (layer, rotation) in enumerate(zip(self._layers, self._rotations(states, positions))):
            given = number, states, rotation, attend, skipped if layer is self._layers[-1] else 0
            if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
                states = checkpoint(self._layer, *given, use_reentrant=False)
            else:
                states = self._layer(*given)
        return self._decoder.norm(states) if len(states) else states

    def _attention(self, device: torch.device) -> Callable[[int, Tensor, Tensor, Tensor, Part], Tensor]:
        caps = any(scoring.cap for scoring in self.scorings)
        form: Attention = attention_for(device, product_dtype(device), self._shape, caps)

        def attention(number: int, query: Tensor, key: Tensor, value: Tensor, part: Part) -> Tensor:
            keys, values = key.index_select(0, part.key_places), value.index_select(0, part.key_places)
            return form(query, keys, values, part.spans, self.scorings[number])

        return attention

    def __call__(self, pack: Pack, keep: Callable[[Tensor, Tensor], None] | None = None) -> Tensor:
        """The last states of the tails [tokens, width]. `keep` gets each layer's keys and values of the whole pack."""
        heads, tails, attention = pack.heads, pack.tails, self._attention(pack.tails.tokens.device)

        def attend(number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if keep:
                keep(key, value)
            if len(query) < len(key):
                return attention(number, query, key, value, tails)
            queries = query.split([len(heads.tokens), len(tails.tokens)])
            return torch.cat([attention(number, own, key, value, part) for own, part in zip(queries, (heads, tails))])

        tokens, positions = torch.cat([heads.tokens, tails.tokens]), torch.cat([heads.positions, tails.positions])
        return self.run(tokens, positions, attend, len(heads.tokens))

    def with_fixed_heads(self, pack: Pack) -> Tensor:
        """The same states, but to the backward pass the heads' keys and values are constants."""
        heads, tails, attention = pack.heads, pack.tails, self._attention(pack.tails.tokens.device)
        kept: list[tuple[Tensor, Tensor]] = []

        def among_heads(number: int, query: Tensor | None, key: Tensor, value: Tensor) -> Tensor | None:
            kept.append((key, value))
            return None if query is None else attention(number, query, key, value, heads)

        def from_tails(number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = (torch.cat(pair) for pair in zip(kept[number], (key, value)))
            return attention(number, query, keys, values, tails)

        with torch.no_grad():
            self.run(heads.tokens, heads.positions, among_heads, len(heads.tokens))
        torch.clear_autocast_cache()  # weights that were cast without a gradient must not be used with one
        return self.run(tails.tokens, tails.positions, from_tails)
