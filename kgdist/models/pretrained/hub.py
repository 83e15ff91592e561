"""transformers' own files: a backbone's tokenizer from the hub or a folder, and what goes beside exported weights."""

from typing import Any

import msgspec
import transformers
from msgspec.structs import replace

from kgdist.config import TokenizerConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer, StoredBackbone
from kgdist.files import json_document
from kgdist.knowledge.hub import NO_CODE, loading
from kgdist.models.pretrained.architectures import read_config


def load_tokenizer(name: str, config: TokenizerConfig) -> BackboneTokenizer:
    with loading("model.backbone", name):
        size = read_config(name).get_text_config(decoder=True).vocab_size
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
