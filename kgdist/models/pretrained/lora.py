"""LoRA through peft: the backbone stays as it is, and each linear layer learns a change of low rank."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kgdist.extras import require_extra

_SCALE = 2  # alpha over the rank
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def add_adapters(network: Any, rank: int) -> None:
    require_extra("pretrained", "model.lora_rank", "peft")
    import peft

    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # that it has noticed GPT-2's transposed layers
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules="all-linear"), network
        )


def plain_name(name: str) -> str:
    """What a weight is called without adapters."""
    return name.replace(".base_layer.", ".")


def merged(network: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a plain network that computes the same. They need not be those that `network` has now."""
    plain = {name: value for name, value in weights.items() if not name.endswith((_DOWN, _UP))}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        change = _SCALE * weights[layer + _UP] @ weights[layer + _DOWN]
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + (
            change.t() if network.get_submodule(layer).fan_in_fan_out else change
        )
    return plain
