"""One way to call any network of transformers, which stops short of its output layer wherever it can."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from transformers.modeling_outputs import BaseModelOutput
from transformers.pytorch_utils import Conv1D

from kgdist.data.examples import Ragged
from kgdist.errors import KgdistError
from kgdist.kernels.attention import capped
from kgdist.kernels.loss import target_log_probs
from kgdist.models.batch import to_device
from kgdist.models.pretrained.layers import ATTENTION, use_faster_layers
from kgdist.models.pretrained.packing import pack
from kgdist.models.pretrained.stack import KINDS, Stack


def _agree(found: Tensor, expected: Tensor) -> bool:
    """But for rounding."""
    share = max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found, expected, atol=share * float(expected.abs().max()))


def _with_linear_layers_in(dtype: torch.dtype, layer: Any, unused: nn.Module | None) -> Any:
    """A copy that shares all other weights."""
    if layer is None or layer is unused:
        return layer
    twin = copy.copy(layer)
    twin._modules = {name: _with_linear_layers_in(dtype, own, unused) for name, own in layer._modules.items()}
    if isinstance(layer, nn.Linear | Conv1D):
        twin._parameters = {
            name: None if own is None else own.detach().to(dtype) for name, own in layer._parameters.items()
        }
    return twin


class Backbone(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        if network.config.model_type == "t5gemma":  # it has two tables of words, and its output is tied to this one
            network.get_input_embeddings = network.get_decoder().get_input_embeddings
        use_faster_layers(network)
        self.network, self.is_causal = network, not network.config.is_encoder_decoder
        sizes = network.config.get_text_config(decoder=True)
        self.positions: int = getattr(sizes, "max_position_embeddings", None) or 1 << 30
        self._takes_positions = "position_ids" in inspect.signature(network.forward).parameters
        self._cap = getattr(sizes, "final_logit_softcapping", None) or getattr(sizes, "logits_soft_cap", None)
        self._scale: float | None = None
        self._scale = self._probe_output(getattr(sizes, "logit_scale", None) or 1 / getattr(sizes, "logits_scaling", 1))
        self.stack = self._probe_stack() if self.is_causal and sizes.model_type in KINDS and self._scale == 1 else None
        self.has_cache = self.stack is not None or not self.is_causal or self._probe_cache()
        self.shares_keys = self.stack is not None or network.get_decoder().config._attn_implementation == ATTENTION

    @torch.no_grad()
    def _probe_output(self, stated: float) -> float | None:
        """The factor between the last states and the output layer's input; None if the logits take more than that."""
        tokens = torch.arange(10, 13, device=self.network.device)[None]
        encoded = None if self.is_causal else self.encode(tokens, None)
        logits = self(tokens, encoded=encoded)[0]
        if not _agree(self(tokens[:, :2], encoded=encoded)[0], logits[:, :2]):
            raise KgdistError("model.backbone looks at later words, as an encoder does, so it cannot write replies")
        self._scale, (weight, bias) = 1.0, self.output_layer
        states = self(tokens, encoded=encoded)[0]
        for scale in (1.0, states.shape[-1] ** -0.5, stated) if states.shape[-1] == weight.shape[1] else ():
            if torch.allclose(capped(linear(states * scale, weight, bias), self._cap), logits, atol=1e-4):
                return scale
        return None

    @torch.no_grad()
    def _probe_stack(self) -> Stack | None:
        """None unless it gives the network's own states, for two sequences that begin alike."""
        tokens, stack = np.array([[10, 11, 12, 13, 14], [10, 11, 15, 16, 17]]), Stack(self.network.get_decoder())
        found = stack(to_device(pack(Ragged(tokens.flatten(), np.full(2, 5)), np.full(2, 2)), self.network.device))
        plain = self(torch.as_tensor(tokens, device=self.network.device))[0][:, -2:].flatten(0, 1)
        return stack if _agree(found, plain) else None

    @torch.no_grad()
    def _probe_cache(self) -> bool:
        """Whether it keeps its state in a cache that can follow the hypotheses of a search."""
        return hasattr(
            self(torch.arange(10, 13, device=self.network.device)[None], keep_cache=True)[1], "reorder_cache"
        )

    @property
    def gives_logits(self) -> bool:
        """Whether predictions are logits already, as they must be where logits are more than a product."""
        return self._scale is None or self._cap is not None

    def predictions(self, outputs: Tensor) -> Tensor:
        """From some of `forward`'s or the stack's outputs."""
        if self._scale is None or self._cap is None:
            return outputs
        return capped(self.network.get_output_embeddings()(outputs), self._cap)

    def log_probs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """In training and scoring, only here is a weight read without a call of its module."""
        if self.gives_logits:
            return -cross_entropy(self.predictions(outputs).float(), labels, reduction="none")
        return target_log_probs(outputs, *self.output_layer, labels)

    def with_products_in(self, dtype: torch.dtype) -> "Backbone":
        """For use under autocast, which then has nothing left to cast. Weights that ZeRO has cut up are not copied."""
        if not all(weight.numel() for weight in self.parameters()):
            return self
        twin = _with_linear_layers_in(dtype, self, None if self.gives_logits else self.network.get_output_embeddings())
        twin.stack = self.stack and Stack(twin.network.get_decoder())
        return twin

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
        elif self._scale is None:
            given |= {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(encoded), "attention_mask": mask}
        else:
            given |= {"input_ids": tokens, "encoder_hidden_states": encoded, "encoder_attention_mask": mask}
        output = (self.network if self._scale is None else self.network.get_decoder())(**given)
        return output[0] if self._scale in (None, 1.0) else output[0] * self._scale, output.get("cache")
