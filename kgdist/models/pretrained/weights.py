"""A backbone's weights: where they come from, which are trained, and what a checkpoint and an export hold of them."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from kgdist.config import ModelConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.models.pretrained import frozen, hub, lora
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.pretrained.loading import load_network, usable
from kgdist.models.pretrained.one_pass import OnePass, require_fixed_order
from kgdist.models.sharding import BackboneModel, whole_shape
from kgdist.models.storage import Lazy


def _as_stored(network: Any, weights: Lazy) -> Lazy:
    """As `save_pretrained` names and splits them, such as stacked experts one by one. One block is held at a time."""
    groups, joins = defaultdict(list), any(isinstance(one, WeightConverter) for one in network._weight_conversions)
    for name in weights:
        block = re.match(r".*?\.\d+\.", name) if joins else None
        groups[block[0] if block else name].append(name)

    def converted(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
        return revert_weight_conversion(network, {name: tensors[name] for name in groups[group]})

    outlines = {group: converted(weights.outlines, group) for group in groups}
    owners = {name: group for group, own in outlines.items() for name in own}
    latest = functools.lru_cache(1)(functools.partial(converted, weights))
    return Lazy({name: outlines[own][name] for name, own in owners.items()}, lambda name: latest(owners[name])[name])


class LoadedModel(BackboneModel):
    fits_fp16 = False

    def __init__(self, config: ModelConfig, tokenizer: BackboneTokenizer, reads_facts: bool, network: Any) -> None:
        super().__init__(config, len(tokenizer), reads_facts)
        self.backbone, self.origin = Backbone(network), network.fingerprint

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
        network = load_network(name, config.dropout, narrow=config.lora_rank > 0 and config.lora_base == "bf16")
        with usable(network):
            return cls(config, tokenizer, reads_facts, network).train()

    @classmethod
    def stored(
        cls, config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool, folder: Path, weights: dict[str, Tensor]
    ) -> Self:
        """From an export alone: neither the hub nor the backbone's folder is asked."""
        assert isinstance(tokenizer, BackboneTokenizer)
        with usable(network := load_network(folder, weights=weights)):
            return cls(config, tokenizer, reads_facts, network)

    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        if self.config.lora_rank:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                lora.add_adapters(self.backbone.network, self.config.lora_rank)

    @property
    def width(self) -> int:
        return whole_shape(self.backbone.network.get_output_embeddings().weight)[1]

    def checkpoint_activations(self) -> None:
        if not self.backbone.network.supports_gradient_checkpointing:
            raise KgdistError(f"train.activation_checkpointing: transformers has none for {self.config.backbone}")
        self.backbone.network.activation_checkpointing_enable({"use_reentrant": False})

    def __call__(self, batch: Any) -> Tensor:
        with frozen.widening_again(self.backbone.network):
            return super().__call__(batch)

    def in_fixed_order(self) -> Any:
        require_fixed_order(self)
        # Other layers than linear ones would keep their gathered matrices for the backward pass.
        others = (layer for layer in self.modules() if not isinstance(layer, nn.Linear))
        if any(frozen.is_matrix(layer, whole_shape(own)) for layer in others for own in layer.parameters(False)):
            self.checkpoint_activations()
        return self if self.backbone.stack and not self.config.dropout else OnePass(self)

    def frozen_weights(self) -> set[str]:
        return {name for name, one in self.weights().items() if self.config.lora_rank and not one.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        """Under transformers' names. Of tied weights, only the first."""
        network = self.backbone.network
        distinct = dict(network.named_parameters()) | dict(network.named_buffers())
        return {lora.plain_name(name): distinct[name] for name in network.state_dict() if name in distinct}

    def exported_weights(self, weights: Mapping[str, Tensor]) -> Lazy:
        return _as_stored(self.backbone.network, lora.merged(self.backbone.network, weights))

    def save_adapter(self, folder: Path, weights: Mapping[str, Tensor], step: int) -> None:
        lora.save_adapter(folder, self.backbone.network, self.config.backbone, weights, step)
