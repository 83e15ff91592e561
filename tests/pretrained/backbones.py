"""The smallest real backbone of each kind, and tiny untrained ones of other architectures."""

from collections import ChainMap

import pytest
import torch
import transformers

from kgdist.models.families import family_vocabulary
from kgdist.preparing.prepare import prepare
from kgdist.settings import build_config, read_recipe
from tests.helpers import from_hub

T5, GPT2 = "google/flan-t5-small", "distilbert/distilgpt2"
REAL = [pytest.param(name, marks=pytest.mark.slow) for name in (T5, GPT2)]
_SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
# Each has its quirk: scaled states, a bias on the logits, capped logits, shared keys, or no attention at all.
TINY = {
    "t5": (T5, {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}),
    "bart": (GPT2, _BART | {"init_std": 0.3}),
    "gpt2": (GPT2, {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 160, "initializer_range": 0.3}),
    "llama": (T5, _SMALL | {"num_key_value_heads": 1, "initializer_range": 0.3}),
    "gemma2": (
        GPT2,
        _SMALL | {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 2.0, "initializer_range": 0.3},
    ),
    "mamba": (T5, {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
}
_GROUPED = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
_LOCAL = _GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}
# One of each kind that runs on tokens end to end, with a window wherever it can have one.
STACKED = {
    "llama": _GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mistral": _GROUPED | {"sliding_window": 4},
    "mixtral": _GROUPED | _EXPERTS | {"sliding_window": 4, "num_local_experts": 4},
    "qwen2": _LOCAL | {"use_sliding_window": True},
    "qwen3": _LOCAL | {"use_sliding_window": True},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "smollm3": _LOCAL | {"use_sliding_window": True, "no_rope_layers": [0, 1], "pad_token_id": 0},
    "gemma": _GROUPED,
    "gemma2": _LOCAL | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _LOCAL,
}
_EYES = _SMALL | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_HYBRID |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "head_dim": 32, "attention_dropout": 0.3}
# A text model inside a larger one, two in one, no start token, LayerDrop, no cache, scaled logits.
UNUSUAL = {
    "qwen3_5": {
        "text_config": _GROUPED | _HYBRID,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 16,
        },
    },
    "gemma3": {"text_config": _LOCAL | {"attention_dropout": 0.3}, "vision_config": _EYES, "mm_tokens_per_image": 4},
    "t5gemma": {"encoder": _LOCAL, "decoder": _LOCAL, "dropout_rate": 0.3},
    "mbart": _BART | {"init_std": 0.3, "eos_token_id": 1, "pad_token_id": 0},
    "m2m_100": _BART | {"init_std": 0.3, "encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2},
    "granite": _GROUPED | {"logits_scaling": 3.0},
}
ALL_TINY = ChainMap(
    TINY, {kind: (GPT2 if "qwen" in kind else T5, sizes) for kind, sizes in (STACKED | UNUSUAL).items()}
)


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def theirs(name):
    return auto_class(transformers.AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=torch.float32).eval()


def tiny_network(kind, sizes, vocabulary):
    parts = {
        key: own | {"vocab_size": vocabulary}
        for key, own in sizes.items()
        if key in ("text_config", "encoder", "decoder")
    }
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocabulary, **sizes | parts)
    torch.manual_seed(0)
    kinds = transformers.AutoModelForImageTextToText if "vision_config" in sizes else auto_class(config)
    return kinds.from_config(config).eval()


def tiny_backbone(kind, folder):
    lender, sizes = ALL_TINY[kind]
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(from_hub(lender)), {T5: 32_128, GPT2: 50_257}[lender]
    network = tiny_network(kind, sizes, size)
    if kind == "bart":
        network.final_logits_bias.normal_()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def recipe(backbone):
    own = {"model.backbone": backbone, "knowledge.retriever": "lexical", "knowledge.top_k": 3, "holdout.rows": 8}
    return [read_recipe("pretrained"), own]


def prepared_for(backbone, corpus, folder):
    config = build_config(*recipe(backbone), {"paths": corpus | {"out": str(folder)}, "prepare.workers": 1})
    return prepare(config, family_vocabulary(config))
