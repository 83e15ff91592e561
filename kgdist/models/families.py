"""The one place that knows every family. Each is imported when it is used, so asking about them needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgdist.config import BY_WORDS, CROSS_ENCODER, Config, ModelConfig
from kgdist.data.dataset import Vocabulary
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.extras import require_extra

if TYPE_CHECKING:
    from torch import Tensor

    from kgdist.models.protocol import Model

PAPERS = "memory"
DESCRIPTIONS = {
    PAPERS: "The paper's small network",
    "copying": "A small network that can copy words and numbers from its facts",
    "pretrained": "A pretrained language model",
}
_PAPERS_MODEL = {"copy": False, "backbone": "", "lora_rank": 0}
# The systems of an experiment that are named after a family, each with the model keys that choose it.
FAMILY_SYSTEMS: dict[str, dict[str, Any]] = {"copy": _PAPERS_MODEL | {"copy": True}, "pretrained": {"copy": False}}


def family_name(config: ModelConfig) -> str:
    if config.backbone and config.copy:
        raise KgdistError("model.copy and model.backbone choose different models; set one of them")
    if config.lora_rank and not config.backbone:
        raise KgdistError("model.lora_rank adapts a pretrained model, so it needs model.backbone")
    if config.judges and (config.lora_rank or not config.backbone):
        raise KgdistError("a checker needs a cross-encoder as model.backbone, and no model.lora_rank")
    return "pretrained" if config.backbone else "copying" if config.copy else PAPERS


def is_recurrent(config: ModelConfig) -> bool:
    return family_name(config) != "pretrained"


def family_settings(system: str, recipe_model: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that choose a system's family: the paper's, unless its name or its recipe says otherwise."""
    chosen = {key: value for key, value in recipe_model.items() if key in _PAPERS_MODEL and system != "reverse"}
    model = FAMILY_SYSTEMS.get(system) or _PAPERS_MODEL | chosen
    return {"model": model} | ({"train.activation_checkpointing": False} if model.get("backbone") == "" else {})


def needs_recipe(system: str, config: ModelConfig) -> bool:
    """Whether a system must take the built-in recipe of its name, since the config lacks what its family needs."""
    return system == "pretrained" and not config.backbone


def untrained_name(config: ModelConfig) -> str:
    """What `--model` takes for the same model before training, if that can reply."""
    return config.backbone


def usual_check(config: ModelConfig) -> tuple[bool, str]:
    """Whether its replies are checked, and by what. The paper's are not, and only a backbone needs the extra."""
    return family_name(config) != PAPERS, CROSS_ENCODER if config.backbone else BY_WORDS


def size_settings(config: ModelConfig) -> str:
    """Those that fix the shapes of its weights, as a user would set them."""
    sizes = {
        "hidden_size": config.hidden_size,
        "embedding_size": config.vector_size,
        "layers": config.layers,
        "heads": config.heads,
    }
    shown: Mapping[str, object] = {"backbone": config.backbone} if config.backbone else sizes
    return ", ".join(f"model.{key}={value}" for key, value in shown.items())


def _require_transformers() -> None:
    require_extra("pretrained", "model.backbone", "transformers")


def family_vocabulary(config: Config) -> Vocabulary | None:
    """The vocabulary that `prepare` must use, if the model brings its own."""
    if config.model.judges or not config.model.backbone:
        return None
    _require_transformers()
    from kgdist.models.pretrained.hub import load_tokenizer

    return Vocabulary(load_tokenizer(config.model.backbone, config.tokenizer, config.decode.fallback), "")


def build_model(config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool) -> "Model":
    """A new model, to be initialised."""
    if (family := family_name(config)) == "pretrained" and config.judges:
        from kgdist.models.checker.network import CheckerModel

        return CheckerModel(config, tokenizer)
    if family == "pretrained":
        _require_transformers()
        from kgdist.models.pretrained.network import PretrainedModel

        return PretrainedModel.new(config, tokenizer, reads_facts)
    from kgdist.models.recurrent.copying.network import CopyingModel
    from kgdist.models.recurrent.memory.network import MemoryModel

    return (MemoryModel if family == PAPERS else CopyingModel)(config, len(tokenizer), reads_facts)


def stored_model(
    config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool, folder: Path, weights: dict[str, "Tensor"]
) -> "Model":
    """The model of an export. It raises RuntimeError if the weights do not fit."""
    if config.backbone:
        _require_transformers()
        from kgdist.models.pretrained.network import PretrainedModel

        return PretrainedModel.stored(config, tokenizer, reads_facts, folder, weights)
    model = build_model(config, tokenizer, reads_facts)
    model.load_state_dict(weights, assign=True)
    return model
