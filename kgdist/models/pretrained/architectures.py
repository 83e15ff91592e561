"""Which architectures of transformers can be fine-tuned, and what their configs need before they are loaded."""

from pathlib import Path
from typing import Any

import transformers

from kgdist.knowledge.hub import NO_CODE


def read_config(name: str | Path, dropout: float = 0.0) -> Any:
    """`dropout` replaces every rate in it."""
    config = transformers.AutoConfig.from_pretrained(name, **NO_CODE)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
            setattr(config, key, dropout)
    return config


def network_class(config: Any) -> Any:
    kinds: Any = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) not in kinds:
        raise ValueError(f"a {config.model_type} model is neither an encoder-decoder nor a causal language model")
    return kinds[type(config)]
