"""One way to call any network of transformers, which stops short of its output layer wherever it can."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from kgdist.errors import KgdistError
from kgdist.models.pretrained.layers import ATTENTION, use_faster_layers


class Backbone(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        use_faster_layers(network)
        self.network, self.is_causal = network, not network.config.is_encoder_decoder
        self.shares_keys = network.get_decoder().config._attn_implementation == ATTENTION
        self.positions: int = getattr(network.config, "max_position_embeddings", None) or 1 << 30
        self._takes_positions = "position_ids" in inspect.signature(network.forward).parameters
        self._scale: float | None = None
        self._scale = self._probe()

    @torch.no_grad()
    def _probe(self) -> float | None:
        """The factor between the last states and the output layer's input; None if the logits take more than that."""
        tokens = torch.arange(10, 13)[None]
        encoded = None if self.is_causal else self.encode(tokens, None)
        logits = self(tokens, encoded=encoded)[0]
        if not torch.allclose(self(tokens[:, :2], encoded=encoded)[0], logits[:, :2], atol=1e-3 * logits.abs().max()):
            raise KgdistError("model.backbone looks at later words, as an encoder does, so it cannot write replies")
        self._scale, (weight, bias) = 1.0, self.output_layer
        states = self(tokens, encoded=encoded)[0]
        for scale in (1.0, states.shape[-1] ** -0.5) if states.shape[-1] == weight.shape[1] else ():
            if torch.allclose(linear(states * scale, weight, bias), logits, atol=1e-4):
                return scale
        return None

    @property
    def gives_logits(self) -> bool:
        """Whether `forward` goes through the output layer, as it must where logits are capped or scaled."""
        return self._scale is None

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        head = self.network.get_output_embeddings()
        bias = getattr(self.network, "final_logits_bias", None) if head.bias is None else head.bias
        return head.weight, head.weight.new_zeros(len(head.weight)) if bias is None else bias.flatten()

    def encode(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        return self.network.get_encoder()(input_ids=tokens, attention_mask=mask).last_hidden_state

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        encoded: Tensor | None = None,
        cache: Any = None,
        keep_cache: bool = False,
    ) -> tuple[Tensor, Any]:
        """States or logits [rows, tokens, size], and the cache. `mask` is over `encoded`, or else all tokens so far."""
        given: dict[str, Any] = {"cache": cache, "use_cache": keep_cache}
        if self.is_causal:
            if cache is not None and all(cache.is_linear):  # a recurrent network's state has left the padding behind
                mask = None
            given |= {"input_ids": tokens, "attention_mask": mask}
            if mask is not None and self._takes_positions:
                given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        elif self.gives_logits:
            given |= {"decoder_input_ids": tokens, "encoder_outputs": (encoded,), "attention_mask": mask}
        else:
            given |= {"input_ids": tokens, "encoder_hidden_states": encoded, "encoder_attention_mask": mask}
        output = (self.network if self.gives_logits else self.network.get_decoder())(**given)
        return output[0] if self._scale in (None, 1.0) else output[0] * self._scale, output.get("cache")
