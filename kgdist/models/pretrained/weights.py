"""A backbone's weights: where they come from, which are trained, and what a checkpoint and an export hold of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kgdist.config import ModelConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.knowledge.hub import SAFE_WEIGHTS, loading
from kgdist.models.pretrained import hub, lora
from kgdist.models.pretrained.architectures import network_class, read_config
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.protocol import Model


def load_network(name: str | Path, dropout: float = 0.0, weights: dict[str, Any] | None = None) -> Any:
    """With `weights`, only the config is read. `dropout` replaces every rate in that."""
    with loading("model.backbone", name):
        config = read_config(name, dropout)
        network, report = network_class(config).from_pretrained(
            None if weights else name, config=config, state_dict=weights, output_loading_info=True, **SAFE_WEIGHTS
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    return network


class LoadedModel(Model):
    fits_fp16 = False

    def __init__(self, config: ModelConfig, tokenizer: BackboneTokenizer, reads_facts: bool, network: Any) -> None:
        super().__init__(config, len(tokenizer), reads_facts)
        self.backbone = Backbone(network)

    @classmethod
    def new(cls, config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool) -> Self:
        name = config.backbone
        if not (
            isinstance(tokenizer, BackboneTokenizer)
            and tokenizer.has_ids_of(hub.load_tokenizer(name, tokenizer.config))
        ):
            raise KgdistError(
                f"the data was not prepared with the tokenizer of {name}; "
                f"give `prepare` --config pretrained --set model.backbone={name}"
            )
        return cls(config, tokenizer, reads_facts, load_network(name, config.dropout)).train()

    @classmethod
    def stored(
        cls, config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool, folder: Path, weights: dict[str, Tensor]
    ) -> Self:
        """From an export alone: neither the hub nor the backbone's folder is asked."""
        assert isinstance(tokenizer, BackboneTokenizer)
        return cls(config, tokenizer, reads_facts, load_network(folder, weights=weights))

    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        if self.config.lora_rank:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                lora.add_adapters(self.backbone.network, self.config.lora_rank)

    @property
    def width(self) -> int:
        return self.backbone.output_layer[0].shape[1]

    def checkpoint_activations(self) -> None:
        if not self.backbone.network.supports_gradient_checkpointing:
            raise KgdistError(f"train.activation_checkpointing: transformers has none for {self.config.backbone}")
        self.backbone.network.gradient_checkpointing_enable({"use_reentrant": False})

    def weights(self) -> dict[str, Tensor]:
        """Under transformers' names. Of tied weights, only the first."""
        network = self.backbone.network
        distinct = dict(network.named_parameters()) | dict(network.named_buffers())
        return {lora.plain_name(name): value for name, value in network.state_dict().items() if name in distinct}

    def exported_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return lora.merged(self.backbone.network, weights)
