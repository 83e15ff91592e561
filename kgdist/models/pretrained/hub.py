"""Backbones and their tokenizers in transformers' own files: read from the hub or a folder, and written for export."""

from pathlib import Path
from typing import Any

import msgspec
import transformers
from msgspec.structs import replace

from kgdist.config import TokenizerConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer, StoredBackbone
from kgdist.files import json_document
from kgdist.knowledge.hub import NO_CODE, SAFE_WEIGHTS, loading


def load_tokenizer(name: str, config: TokenizerConfig) -> BackboneTokenizer:
    with loading("model.backbone", name):
        size = transformers.AutoConfig.from_pretrained(name, **NO_CODE).get_text_config(decoder=True).vocab_size
        own = transformers.AutoTokenizer.from_pretrained(name, **NO_CODE)
        if not hasattr(own, "backend_tokenizer") or own.eos_token_id is None:
            raise ValueError("its tokenizer has no tokenizer.json form, or no token that ends a text")
        bare, whole = own("a", add_special_tokens=False).input_ids, own("a").input_ids
        start = whole.index(bare[0])
        stored = StoredBackbone(
            definition=own.backend_tokenizer.to_str(),
            size=size,
            end=own.eos_token_id,
            unknown=None if own.unk_token_id == own.eos_token_id else own.unk_token_id,
            before=whole[:start],
            after=whole[start + len(bare) :],
        )
    return BackboneTokenizer(msgspec.json.encode(stored), replace(config, type="backbone"))


def load_network(name: str | Path, dropout: float = 0.0, weights: dict[str, Any] | None = None) -> Any:
    """With `weights`, only the config is read. `dropout` replaces every rate in that."""
    with loading("model.backbone", name):
        config = transformers.AutoConfig.from_pretrained(name, **NO_CODE)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
                setattr(config, key, dropout)
        kinds: Any = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if config.is_encoder_decoder
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if type(config) not in kinds:
            raise ValueError(f"a {config.model_type} model is neither an encoder-decoder nor a causal language model")
        network, report = kinds[type(config)].from_pretrained(
            None if weights else name, config=config, state_dict=weights, output_loading_info=True, **SAFE_WEIGHTS
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    return network


def files_for_transformers(network: Any, tokenizer: BackboneTokenizer) -> dict[str, bytes]:
    """With these beside the weights, `from_pretrained` loads the model and its tokenizer."""
    stored, start = tokenizer.stored, getattr(network.config, "decoder_start_token_id", None)
    end, unknown = map(tokenizer.backbone_token, (stored.end, stored.end if stored.unknown is None else stored.unknown))
    specials: dict[str, Any] = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": end,
        "unk_token": unknown,
        "pad_token": end,
    }
    specials["model_input_names"] = ["input_ids", "attention_mask"]
    generation = {"eos_token_id": stored.end, "pad_token_id": stored.end, "decoder_start_token_id": start}
    config = msgspec.json.decode(network.config.to_json_string())
    if network.get_output_embeddings().weight is not network.get_input_embeddings().weight:
        config["tie_word_embeddings"] = False  # transformers says true of every T5
    return {
        "config.json": json_document(config),
        "generation_config.json": msgspec.json.encode(
            generation | {"max_new_tokens": tokenizer.config.max_target_tokens}
        ),
        "tokenizer.json": stored.definition.encode(),
        "tokenizer_config.json": msgspec.json.encode(specials),
    }
