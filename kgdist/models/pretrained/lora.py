"""LoRA through peft: the backbone stays as it is, and each linear layer learns a change of low rank."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kgdist import files
from kgdist.extras import require_extra
from kgdist.models.pretrained.frozen import LINEAR
from kgdist.models.storage import Lazy, lazy, outline, save_tensors

_SCALE = 2  # alpha over the rank
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
# Their mixers may hand these layers' weights to a fused kernel, which would pass an adapter by.
_MAMBAS, _FUSED = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"), ("out_proj", "dt_proj")


def add_adapters(network: Any, rank: int) -> None:
    """Stacked experts and their routers are not linear layers, and stay as they are."""
    require_extra("pretrained", "model.lora_rank", "peft")
    import peft

    fused, head = _FUSED if network.config.model_type in _MAMBAS else (), network.get_output_embeddings()
    layers = [name for name, layer in network.named_modules() if isinstance(layer, LINEAR) and layer is not head]
    config = peft.LoraConfig(
        r=rank, lora_alpha=_SCALE * rank, target_modules=[name for name in layers if not name.endswith(fused)]
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of GPT-2's transposed layers
        peft.inject_adapter_in_model(config, network)


def plain_name(name: str) -> str:
    """What a weight is called without adapters."""
    return name.replace(".base_layer.", ".")


def _adapted(weights: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]


def merged(network: Any, weights: Mapping[str, Tensor]) -> Lazy:
    """The weights of a plain network that computes the same. They need not be those that `network` has now."""
    layers, given = {f"{layer}.weight": layer for layer in _adapted(weights)}, lazy(weights)
    outlines = {
        name: outline(one.shape, torch.float32 if one.is_floating_point() else one.dtype)
        for name, one in given.outlines.items()
        if not name.endswith((_DOWN, _UP))
    }

    def make(name: str) -> Tensor:
        plain = given[name].cpu().to(outlines[name].dtype)
        if not (layer := layers.get(name)):
            return plain
        change = _SCALE * given[layer + _UP].cpu() @ given[layer + _DOWN].cpu()
        return plain + (change.t() if network.get_submodule(layer).fan_in_fan_out else change)

    return Lazy(outlines, make)


def save_adapter(folder: Path, network: Any, backbone: str, weights: Mapping[str, Tensor], step: int) -> None:
    """A folder for peft's `from_pretrained`. Within a run only the weights change."""
    layers = _adapted(weights)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": str(Path(backbone).resolve()) if Path(backbone).is_dir() else backbone,
        "r": (rank := network.peft_config["default"].r),
        "lora_alpha": _SCALE * rank,
        "target_modules": layers,
        "fan_in_fan_out": network.get_submodule(layers[0]).fan_in_fan_out,
        "bias": "none",
    }
    names = (layer + half for layer in layers for half in (_DOWN, _UP))
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": weights[name].cpu().clone() for name in names}
    with contextlib.nullcontext(folder) if folder.exists() else files.staged(folder) as place:
        files.write_json(place / "adapter_config.json", config)
        save_tensors(place / "adapter_model.safetensors", tensors, {"step": step})
