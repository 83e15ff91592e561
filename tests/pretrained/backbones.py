"""The smallest real backbone of each kind, and tiny untrained ones of other architectures."""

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


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def theirs(name):
    return auto_class(transformers.AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=torch.float32).eval()


def tiny_backbone(kind, folder):
    lender, sizes = TINY[kind]
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(from_hub(lender)), {T5: 32_128, GPT2: 50_257}[lender]
    config = transformers.AutoConfig.for_model(kind, vocab_size=size, **sizes)
    torch.manual_seed(0)
    network = auto_class(config).from_config(config)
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
