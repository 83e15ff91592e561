"""Faster forms of a backbone's layers, with the same results."""

from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kgdist.kernels.norm import normalised
from kgdist.models.dropout import Dropout, dropout

ATTENTION = "kgdist"
# By class, what is added to the weight.
_NORMS = {f"{name}RMSNorm": 0 for name in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")}
_NORMS |= {f"{name}RMSNorm": 1 for name in ("Gemma", "Gemma2", "Gemma3")}


def _norm(layer: Any, states: Tensor) -> Tensor:
    if _NORMS[type(layer).__name__]:
        return (normalised(states, layer.eps) * (1 + layer.weight.float())).to(states.dtype)
    return layer.weight * normalised(states, layer.variance_epsilon).to(states.dtype)


def _attention_with_learnt_bias(query: Tensor, key: Tensor, value: Tensor, mask: Any, given: dict[str, Any]) -> Tensor:
    """On a CPU, torch's fused attention has no gradient for a bias such as T5's, and its fallback runs in fp32."""
    scores = (query * given["scaling"]) @ key.mT
    scores = scores + given["position_bias"].to(scores.dtype)
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    return (dropout(scores.softmax(-1), given["dropout"]) @ value).transpose(1, 2)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
    """In a search, all hypotheses of a source attend to one copy of its keys, as the queries of one sequence."""
    if query.is_cpu and query.requires_grad and others.get("position_bias") is not None and not module.is_causal:
        return _attention_with_learnt_bias(query, key, value, mask, others), None
    if len(query) == len(key):
        return sdpa_attention_forward(module, query, key, value, mask, **others)
    beam = len(query) // len(key)
    query = query[:, :, 0].unflatten(0, (-1, beam)).transpose(1, 2)  # [sources, heads, beam, size]
    mask = None if mask is None else mask[::beam]
    others["is_causal"] = False
    output, _ = sdpa_attention_forward(module, query, key, value, mask, **others)
    return output.flatten(0, 1)[:, None], None


transformers.AttentionInterface.register(ATTENTION, _attention)
transformers.AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def _sum_word_gradients_by_row(network: Any) -> None:
    """On a CPU, each of a batch's passes would fill a gradient as large as the table. Only their sum is dense."""
    words = network.get_input_embeddings().weight
    words.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad.to_dense()))
    for table in network.modules():
        if isinstance(table, nn.Embedding) and table.weight is words:
            table.register_forward_pre_hook(lambda table, _: setattr(table, "sparse", table.weight.is_cpu))


def use_faster_layers(network: Any) -> None:
    _sum_word_gradients_by_row(network)
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is NewGELUActivation:  # one pass over its input, not eight
                setattr(parent, name, nn.GELU("tanh"))
            elif type(layer).__name__ in _NORMS:
                layer.forward = MethodType(_norm, layer)
            elif type(layer) is nn.Dropout:
                setattr(parent, name, Dropout(layer.p).train(layer.training))
    if network.config.is_encoder_decoder and network.config._attn_implementation == "sdpa":
        network.set_attn_implementation(ATTENTION)
