"""Which architectures of transformers can be fine-tuned, and what their configs need before they are loaded."""

from pathlib import Path
from typing import Any

import transformers

from kgdist.knowledge.hub import NO_CODE

_REFUSED = {
    "recurrent_gemma": "keeps the state of a reply inside its layers, where a search cannot follow its hypotheses",
}


def network_class(config: Any) -> Any:
    if config.model_type in _REFUSED:
        raise ValueError(f"a {config.model_type} model {_REFUSED[config.model_type]}")
    kinds: Any = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) not in kinds:
        raise ValueError(f"a {config.model_type} model is neither an encoder-decoder nor a causal language model")
    return kinds[type(config)]


def _set_dropout(config: Any, dropout: float) -> None:
    """LayerDrop is turned off, since ranks that skip different layers cannot add up their gradients."""
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _set_dropout(value, dropout)
        elif isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
            setattr(config, key, dropout)
        elif key.endswith("layerdrop"):
            setattr(config, key, 0.0)


def _start_token(config: Any) -> int:
    """For a config that names none, the one that transformers trains with: mBART starts with its last label."""
    own = (
        config.eos_token_id
        if config.model_type == "mbart"
        else getattr(config.get_text_config(decoder=True), "bos_token_id", None)
    )
    if own is None:
        raise ValueError(f"this {config.model_type} model has no decoder_start_token_id in its config.json")
    return own


def read_config(name: str | Path, dropout: float = 0.0) -> Any:
    """That of the text model alone, where transformers can load it alone. `dropout` replaces every rate in it."""
    config = transformers.AutoConfig.from_pretrained(name, **NO_CODE)
    if network_class(config).config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = _start_token(config)
    _set_dropout(config, dropout)
    return config
